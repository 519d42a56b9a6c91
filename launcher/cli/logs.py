"""`launch logs`."""

import sys
import time
from contextlib import suppress
from typing import Annotated

import typer

from launcher.cli.jobs import find
from launcher.cli.options import JobArgument, ProfileOption, RegionOption
from launcher.cli.terminal import say, while_read
from launcher.errors import UsageError


def logs(
    job: JobArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job ends.")] = False,
    tail: Annotated[int | None, typer.Option("--tail", metavar="N", min=0, help="Only the last N lines.")] = None,
    since: Annotated[
        str | None, typer.Option("--since", metavar="T", help="An age such as 10m, or an ISO time.")
    ] = None,
    host: Annotated[str | None, typer.Option("--host", metavar="H", help="One host, such as algo-2.")] = None,
    rank: Annotated[int | None, typer.Option("--rank", metavar="R", min=0, help="One rank.")] = None,
    grep: Annotated[str | None, typer.Option("--grep", metavar="RE", help="Only lines that match.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Keep progress bars, escapes and launch's event lines.")] = False,
    region: RegionOption = None,
    profile: ProfileOption = None,
) -> None:
    """Show a job's log, from all hosts in time order."""
    from launcher.cli import render

    start = _moment(since) if since else None
    host = f"algo-{host}" if host and host.isdigit() else host
    run = find(job, region, profile)
    lines = run.logs(follow=follow, tail=tail, since=start, host=host, rank=rank, grep=grep, raw=raw)
    with while_read(sys.stdout):
        first = next(lines, None)
        if first:
            render.log_line(first)
            render.log_lines(lines, live=follow)
        elif tail != 0:
            narrowed, last = since or host or grep or rank is not None, run.latest()
            ending = " that match." if narrowed else f"; it is {last.describe().summary}."
            say(f"{last.name} has no log lines{ending}")


def _moment(text: str) -> float:
    from datetime import datetime

    from launcher.units import parse_duration

    with suppress(ValueError):
        return time.time() - parse_duration(text)
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text).timestamp()
    raise UsageError(f"--since: {text!r} is neither an age like 10m nor a time like 2026-12-25T09:30Z.")
