"""`launch metrics`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.jobs import find
from launcher.cli.options import JobArgument, JsonOption, ProfileOption, RegionOption
from launcher.cli.terminal import say, show, while_read
from launcher.errors import UsageError


def metrics(
    job: JobArgument,
    names: Annotated[
        list[str] | None, typer.Option("--metric", metavar="NAME", help="Only this one. Repeatable.")
    ] = None,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print every point as CSV.")] = False,
    tensorboard: Annotated[
        Path | None, typer.Option("--tensorboard", metavar="DIR", help="Write an event file there.")
    ] = None,
    region: RegionOption = None,
    profile: ProfileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Plot a job's metrics, or export them."""
    from launcher.analysis import export
    from launcher.analysis.history import read_history
    from launcher.cli.plot import plot

    if as_csv and as_json:
        raise UsageError("--csv and --json exclude each other.")
    found = find(job, region, profile).latest()
    curves = read_history(found, names or ()).curves
    if not curves:
        say(f"{found.name} has logged no metrics. Call job.log, or give regexes under `metrics` in the spec.")
    if tensorboard and curves:
        export.write_tensorboard(curves, tensorboard / found.name)
        say(f"Wrote {tensorboard / found.name}.")
    with while_read(sys.stdout):
        if as_csv:
            export.write_csv(curves, sys.stdout)
        elif as_json:
            export.write_json(found.name, curves, sys.stdout)
        elif curves and not tensorboard:
            show("\n\n".join(plot(name, curve) for name, curve in curves.items()))
        sys.stdout.flush()
