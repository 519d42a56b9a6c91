"""The list of commands."""

from __future__ import annotations

import typer

app = typer.Typer(
    help="Run a PyTorch training job on this machine or on Amazon SageMaker, from one YAML file.",
    no_args_is_help=True,
    # Plain help: loading Rich would double the time that --help takes.
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback()
def _launch() -> None:
    pass


# One line for each command, in the order of --help.
