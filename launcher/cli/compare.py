"""`launch compare` and `launch report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.jobs import find
from launcher.cli.options import JobArguments, JsonOption, ProfileOption, RegionOption
from launcher.cli.terminal import show, show_json, table


def compare(
    jobs: JobArguments, region: RegionOption = None, profile: ProfileOption = None, as_json: JsonOption = False
) -> None:
    """Show how jobs differ, beside their metrics, time and cost."""
    from dataclasses import asdict

    from launcher.analysis.comparison import comparison, differences

    found = [find(name, region, profile).job for name in jobs]
    statuses, differing = [job.status() for job in found], differences(found)
    if as_json:
        show_json({"jobs": list(map(asdict, statuses)), "differences": differing})
        return
    settings, results = comparison(statuses, differing)
    blank = [[""] * (len(found) + 1)] * bool(settings)
    show(table([["", *(job.name for job in found)], *settings, *blank, *results]))


def report(
    jobs: JobArguments,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
    region: RegionOption = None,
    profile: ProfileOption = None,
) -> None:
    """Write one self-contained HTML page of curves and attempts."""
    from launcher.analysis.report import page

    html = page([find(name, region, profile).job for name in jobs])
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(html, encoding="utf-8", errors="replace")
    show(str(output))
