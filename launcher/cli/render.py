"""Plans, statuses and log lines as a person reads them."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, NoReturn

import typer

from launcher.cli.terminal import say, show, show_json, table
from launcher.contract.scaling import idle_share
from launcher.jobs.status import TIME_LIMITS, Status
from launcher.units import dollars, format_duration

if TYPE_CHECKING:
    from launcher.jobs.job import TrainingJob
    from launcher.jobs.logs import LogLine
    from launcher.packaging.bundle import Bundle
    from launcher.plan.model import Plan

_SHOWN_FILES = 40


def size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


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
    saving = f", {job.spot_saving:.0%} saved by spot" if job.spot_saving else ""
    rows = {
        "job": job.name,
        "status": job.summary,
        "cluster": cluster(job),
        "started": ago(job.created),
        "ran for": job.training_seconds and format_duration(job.training_seconds),
        **(more or {}),
        "interruptions": job.interruptions,
        "checkpoint": job.checkpoint_step is not None and f"step {job.checkpoint_step}, {ago(job.checkpoint_time)}",
        "metrics": metric_values(job.metrics),
        "cost": job.is_billed and job.training_seconds and dollars(job.cost) + saving,
    }
    return facts(rows) + (f"\n\n{job.failure_reason}" if job.failure_reason else "")


def status(job: Status, as_json: bool) -> None:
    if as_json:
        show_json(asdict(job))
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
        say(f"\nGet the model: launch fetch {job.name} -o DIR")
    elif ended.status == "Failed":
        say(f"\nSee what to change: launch why {job.name}")
    elif ended.has_ended:
        limit = f"It reached {TIME_LIMITS[ended.phase]} ({ended.phase}). " if ended.phase in TIME_LIMITS else ""
        say(f"\n{limit}Continue it: launch resume {job.name}")
    raise typer.Exit(ended.exit_code)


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


def plan_document(made: Plan, bundle: Bundle) -> dict[str, Any]:
    return {
        "name": made.name,
        "hosts": made.hosts,
        "world_size": made.world_size,
        "scaling": asdict(made.scaling),
        "cost": asdict(made.cost),
        "bundle": made.record.code.sha256,
        "files": [file.name for file in bundle.own_files],
        "warnings": made.warnings,
        "request": made.request,
    }


def plan(made: Plan, bundle: Bundle, as_json: bool) -> None:
    if as_json:
        show_json(plan_document(made, bundle))
        return
    show(facts(_plan_rows(made)))
    files = bundle.own_files
    total = size(sum(file.size for file in files))
    show(f"\n{len(files):,} file{'s' * (len(files) != 1)}, {total}, and launch's runtime:")
    largest = sorted(sorted(files, key=lambda file: -file.size)[:_SHOWN_FILES])
    show(table((f"  {file.name}", size(file.size)) for file in largest))
    if len(files) > _SHOWN_FILES:
        show(f"  and {len(files) - _SHOWN_FILES:,} smaller ones; --json lists all")


def _plan_rows(made: Plan) -> dict[str, object]:
    scaling, settings, resources = made.scaling, made.record.settings, made.request["ResourceConfig"]
    is_local = made.record_uri.startswith("file://")
    capacity = resources.get("InstancePreferences") or [resources]
    hosts = ", else ".join(f"{each['InstanceCount']} x {each['InstanceType']}" for each in capacity)
    fallbacks = len(made.record.spec["resources"]["fallback"]) + 1 - len(capacity)
    idle = idle_share(scaling, made.world_size) if made.world_size else 0
    batch = f"{scaling.global_batch or '?'} global, {scaling.device_batch or '?'} per micro-batch"
    checkpoints = settings.checkpoints
    every = (
        f"{checkpoints.every_steps} steps"
        if checkpoints.every_steps
        else format_duration(checkpoints.every_seconds or 0)
    )
    limit = format_duration(made.request["StoppingCondition"]["MaxRuntimeInSeconds"])
    cost = f"{dollars(made.cost.hourly)} an hour on demand, at most {dollars(made.cost.worst_case)}"
    return {
        "job": made.name,
        "hosts": f"{made.hosts} on this machine" if is_local else hosts + ", spot" * settings.spot,
        "fallback": fallbacks and f"{fallbacks} more, tried by `submit --wait` or `launch wait`",
        "world size": f"{made.world_size} ({made.hosts} x {made.processes_per_host} processes)"
        if made.world_size
        else "unknown",
        "batch": (scaling.global_batch or scaling.device_batch)
        and f"{batch}, accumulation {scaling.accumulation}" + (f", {idle:.0%} idle" if idle else ""),
        "learning rate": scaling.lr and f"{scaling.lr:g}",
        "image": not is_local and made.record.image,
        "checkpoints": f"{checkpoints.uri} ({checkpoints.sync}, every {every})",
        "time limit": limit,
        "cost": not is_local
        and (
            cost
            if made.cost.hourly
            else "unknown (`launch doctor SPEC` looks prices up; or set resources.hourly_price)"
        ),
    }
