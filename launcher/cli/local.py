"""`launch local`, and what every command that runs a job here needs."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.options import JsonOption, ProfileOption, RegionOption, SetOption, job_names
from launcher.errors import Exit, UsageError


class EngineName(StrEnum):
    auto = "auto"
    docker = "docker"
    process = "process"


EngineOption = Annotated[EngineName, typer.Option("--engine", help="`auto` takes Docker where an engine answers.")]
ExactImageOption = Annotated[bool, typer.Option("--exact-image", help="Run the image that SageMaker would run.")]


def local(
    spec: Annotated[
        Path | None, typer.Argument(metavar="SPEC", help="The job's YAML file.", show_default=False)
    ] = None,
    engine: EngineOption = EngineName.auto,
    exact_image: ExactImageOption = False,
    from_job: Annotated[
        str | None,
        typer.Option(
            "--from-job", metavar="JOB", help="Run the code and spec of this job, not a SPEC.", autocompletion=job_names
        ),
    ] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
    region: RegionOption = None,
    profile: ProfileOption = None,
) -> None:
    """Run a job on this machine. Ctrl-C lets it save and stop; a second one kills it."""
    from functools import partial

    from launcher.aws.account import Account
    from launcher.backends.local.runner import rerun_local, run_local
    from launcher.cli import render
    from launcher.workflows.find import find_job
    from launcher.workflows.prepare import load

    account = Account(region, profile)
    if spec and not from_job:
        run = partial(run_local, load(spec, overrides or (), local=True))
    elif from_job and not spec:
        run = partial(rerun_local, find_job(from_job, account), overrides or ())
    else:
        raise UsageError("give either a SPEC or --from-job JOB.")
    with stopping_on_signals():
        show = partial(render.log_line, to_stderr=as_json)
        job = run(engine=engine.value, exact_image=exact_image, on_line=show, account=account)
    render.finish(job, job.status(), as_json)


@contextmanager
def stopping_on_signals(also: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Ctrl-C, SIGTERM or a hang-up stops the local jobs inside the block. A further Ctrl-C or SIGTERM kills them."""
    from launcher.backends.local.cluster import stop_running

    asked = False

    def stop(number: int, _: object) -> None:
        nonlocal asked
        # One closed terminal may send two hang-ups: the shell's and the kernel's.
        kill, asked = asked and number != signal.SIGHUP, True
        also()
        if not stop_running(kill=kill):
            raise KeyboardInterrupt
        notice = b"\nKilling the job.\n" if kill else b"\nStopping: the job may save first. Ctrl-C again kills it.\n"
        # Not print, which the signal may have interrupted. The same Ctrl-C may have ended a reader such as `tee`.
        with suppress(OSError):
            os.write(2, notice)

    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    numbers = [signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])]
    before = {number: signal.signal(number, stop) for number in numbers}
    try:
        yield
    except KeyboardInterrupt:
        raise typer.Exit(Exit.STOPPED) from None
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
