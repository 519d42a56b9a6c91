"""`launch local`, and what every command that runs a job here needs."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.jobs import find
from launcher.cli.options import JsonOption, ProfileOption, RegionOption, SetOption, job_names
from launcher.errors import Exit, UsageError

if TYPE_CHECKING:
    from launcher.jobs.backend import Backend
    from launcher.jobs.job import TrainingJob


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
    from launcher.aws.account import Account
    from launcher.backends.local.backend import LocalBackend
    from launcher.workflows.prepare import load
    from launcher.workflows.start import rerun, start

    if spec and not from_job:
        account, begin = Account(region, profile), partial(start, spec=load(spec, overrides or (), local=True))
    elif from_job and not spec:
        earlier = find(from_job, region, profile)
        account, begin = earlier.backend.account, partial(rerun, job=earlier.job, overrides=overrides or ())
    else:
        raise UsageError("give either a SPEC or --from-job JOB.")
    run_in_foreground(LocalBackend(account, engine=engine.value, exact_image=exact_image), begin, as_json)


def run_in_foreground(backend: Backend[Any], start: Callable[[Any], TrainingJob], as_json: bool) -> None:
    """Shows the log of a job that ends with this command, and exits with its code."""
    from launcher.cli import render

    with stopping_on_signals():
        job = start(replace(backend, on_line=partial(render.log_line, to_stderr=as_json)))
    render.finish(job, as_json)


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
