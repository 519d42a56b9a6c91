"""The commands that look at a job, or stop one."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from launcher.cli.options import JobArgument, JsonOption, ProfileOption, RegionOption
from launcher.cli.terminal import say, show, show_json, table
from launcher.units import format_size

if TYPE_CHECKING:
    from launcher.jobs.run import Run


class StatusName(StrEnum):
    IN_PROGRESS = "InProgress"
    STOPPING = "Stopping"
    COMPLETED = "Completed"
    FAILED = "Failed"
    STOPPED = "Stopped"


def find(name: str, region: str | None, profile: str | None) -> Run:
    from launcher.aws.account import Account
    from launcher.workflows.find import find_run

    return find_run(name, Account(region, profile))


def status(
    job: JobArgument,
    watch: Annotated[bool, typer.Option("--watch", help="Show progress until the job ends.")] = False,
    region: RegionOption = None,
    profile: ProfileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a job's state, metrics, last checkpoint and cost. Also shows where its time goes."""
    from launcher.analysis.time_spent import time_spent_by
    from launcher.cli import render

    run = find(job, region, profile)
    if watch:
        from launcher.cli.watch import watch_job

        for each in run.jobs(patient=True):
            watch_job(each)
    latest = run.latest()
    now = latest.status(quick=True)
    render.status(now, as_json, None if as_json else time_spent_by(latest, now))


def list_jobs(
    local: Annotated[bool, typer.Option("--local", help="Only this machine's jobs.")] = False,
    state: Annotated[
        StatusName | None, typer.Option("--status", case_sensitive=False, help="Only jobs in this state.")
    ] = None,
    limit: Annotated[int, typer.Option("--limit", min=1, help="How many to show.")] = 20,
    region: RegionOption = None,
    profile: ProfileOption = None,
    as_json: JsonOption = False,
) -> None:
    """List local and SageMaker jobs, newest first."""
    from launcher.aws.account import Account
    from launcher.cli import render
    from launcher.workflows import find as finding

    jobs = finding.list_jobs(Account(region, profile), local_only=local, status=state and state.value, limit=limit)
    if as_json:
        keys = ("name", "backend", "status", "phase", "created", "ended")
        show_json([{key: getattr(job, key) for key in keys} for job in jobs])
    elif jobs:
        rows = [(job.name, job.backend, job.summary, render.ago(job.created)) for job in jobs]
        show(table([("JOB", "WHERE", "STATUS", "STARTED"), *rows]))
    else:
        say("No jobs.")


def wait(
    job: JobArgument, region: RegionOption = None, profile: ProfileOption = None, as_json: JsonOption = False
) -> None:
    """Wait for a job, trying its fallbacks, and exit with its code."""
    from launcher.cli import render

    render.finish(find(job, region, profile).wait(render.phase), as_json)


def stop(
    job: JobArgument, region: RegionOption = None, profile: ProfileOption = None, as_json: JsonOption = False
) -> None:
    """Ask a job to save and stop."""
    from launcher.cli import render

    render.status(find(job, region, profile).stop().status(quick=True), as_json)


def fetch(
    job: JobArgument,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="DIR", help="Default: the job's name.")
    ] = None,
    checkpoint: Annotated[
        str | None,
        typer.Option(
            "--checkpoint",
            metavar="STEP",
            help="Write the weights of this step, or of `last`, into DIR/checkpoint instead. The job may still run.",
        ),
    ] = None,
    region: RegionOption = None,
    profile: ProfileOption = None,
    as_json: JsonOption = False,
) -> None:
    """Put a job's artifacts into DIR/model and DIR/output."""
    run = find(job, region, profile)
    if checkpoint is not None:
        # The jobs of a run share their checkpoints.
        fetched, step = run.job.fetch_checkpoint(output or run.job.name, checkpoint)
        if as_json:
            show_json({"checkpoint": str(fetched), "checkpoint_step": step})
        else:
            say(f"Fetched and verified the checkpoint at step {step}.")
            show(str(fetched))
        return
    folders = run.latest(certain=True).fetch(output or run.job.name)
    if as_json:
        show_json({folder.name: str(folder) for folder in folders})
    else:
        show("\n".join(map(str, folders)))


def checkpoints(
    job: JobArgument, region: RegionOption = None, profile: ProfileOption = None, as_json: JsonOption = False
) -> None:
    """List the checkpoints that are safely stored."""
    from launcher.cli import render

    found = find(job, region, profile).job
    stored = found.checkpoints()
    if as_json:
        rows = [{key: getattr(each, key) for key in ("step", "time", "size", "milestone")} for each in stored]
        show_json({"name": found.name, "checkpoint_step": stored[-1].step if stored else None, "checkpoints": rows})
    elif stored:
        cells = [
            (each.step, render.ago(each.time), format_size(each.size), "milestone" * each.milestone) for each in stored
        ]
        show(table([("STEP", "SAVED", "SIZE", ""), *cells]))
    else:
        show(f"{found.name} has no stored checkpoint from launch's runtime.")
