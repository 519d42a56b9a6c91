"""Statuses and log lines as a person reads them."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, NoReturn

import typer

from launcher.cli.terminal import say, show, show_json, table
from launcher.errors import LaunchError
from launcher.jobs.progress import no_progress
from launcher.jobs.status import TIME_LIMITS, Status
from launcher.units import dollars, format_duration

if TYPE_CHECKING:
    from launcher.analysis.time_spent import TimeSpent
    from launcher.jobs.job import TrainingJob
    from launcher.jobs.logs import LogLine


def ago(moment: float | None) -> str | None:
    return None if moment is None else f"{format_duration(max(0, round(time.time() - moment)))} ago"


def metric_values(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name}={value:.6g}" for name, value in metrics.items())


def facts(rows: Mapping[str, object]) -> str:
    return table((name, value) for name, value in rows.items() if value)


def cluster(job: Status) -> str | None:
    if job.instance_count is None:
        return None
    kind = job.instance_type if job.is_billed else "local host"
    return f"{job.instance_count} x {kind}" + (", spot" if job.spot else "")


def status_text(job: Status, more: Mapping[str, object] | None = None) -> str:
    # After an interruption some of the billed time went to work that was done again, so the rate is not the saving.
    gain = "below the on-demand rate" if job.interruptions else "saved by spot"
    saving = f", {job.spot_saving:.0%} {gain}" if job.spot_saving else ""
    rows = {
        "job": job.name,
        "status": job.summary,
        "cluster": cluster(job),
        "branch of": job.branched_from and f"{job.branched_from.job}, at step {job.branched_from.step}",
        "code": len(job.code) > 1 and ", then ".join(map(str, job.code)),
        "started": ago(job.created),
        "ran for": job.training_seconds and format_duration(job.training_seconds),
        **(more or {}),
        "interruptions": job.interruptions,
        "restarts": job.restarts and f"{job.restarts}. See each: launch why {job.name}",
        "checkpoint": job.checkpoint_step is not None and f"step {job.checkpoint_step}, {ago(job.checkpoint_time)}",
        "metrics": metric_values(job.metrics),
        "cost": job.is_billed and job.training_seconds and dollars(job.cost) + saving,
    }
    stuck = (verdict := no_progress(job)) and f"{verdict} See what to change: launch why {job.name}"
    return "\n\n".join(filter(None, (facts(rows), job.failure_reason, stuck)))


def status(job: Status, as_json: bool, spent: TimeSpent | None = None) -> None:
    if as_json:
        show_json(asdict(job))
    elif spent:
        rows = {"time": ", ".join(f"{share:.0%} {name}" for name, share in spent.shares.items()), "GPU": spent.gpu}
        show("\n\n".join(filter(None, (status_text(job, rows), spent.advice))))
    else:
        show(status_text(job))


def phase(job: Status) -> None:
    message = job.phases[-1].message if job.phases else ""
    say(f"{job.name}: {job.summary}" + (f". {message}" if message else ""))


def finish(job: TrainingJob, as_json: bool, *, to_stderr: bool = False) -> NoReturn:
    """Shows how a job ended and what to do next, and exits with its code."""
    ended = job.status()
    if as_json:
        show_json(asdict(ended))
    (say if as_json or to_stderr else show)(status_text(ended))
    if ended.status == "Completed":
        say(f"\n{_what_to_fetch(job)}")
    elif ended.status == "Failed":
        say(f"\nSee what to change: launch why {job.name}")
    elif ended.has_ended and not ended.lost_attempts:
        limit = f"It reached {TIME_LIMITS[ended.phase]} ({ended.phase}). " if ended.phase in TIME_LIMITS else ""
        say(f"\n{limit}" + f"Continue it: launch resume {job.name}" * _may_be_resumed(job))
    raise typer.Exit(ended.exit_code)


def _may_be_resumed(job: TrainingJob) -> bool:
    try:
        return job.record is not None
    except LaunchError:
        # A teammate may be able to read it.
        return True


def _what_to_fetch(job: TrainingJob) -> str:
    from launcher.analysis.artifacts import may_hold_files

    command = f"launch fetch {job.name} -o DIR"
    if may_hold_files(job, "model"):
        return f"Get the model: {command}"
    output = f" Get its other output: {command}" if may_hold_files(job, "output") else ""
    return f"The job left no model: no file was saved into SM_MODEL_DIR.{output}"


def log_line(line: LogLine, *, to_stderr: bool = False) -> None:
    log_lines([line], to_stderr=to_stderr)


def log_lines(lines: Iterable[LogLine], *, to_stderr: bool = False, live: bool = True) -> None:
    """Writes the lines as they are, so they must come from `Log.logs` or through `readable`."""
    stream = sys.stderr if to_stderr else sys.stdout
    for line in lines:
        stream.write(f"{line.host} {line.text}\n")
        if live:
            stream.flush()
    stream.flush()
