"""Rehearses interruptions: runs a job twice, disturbs the second run, and compares the weights."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import zip_longest
from typing import Literal

from launcher.backends.local.backend import LocalBackend
from launcher.backends.local.hardware import threads_for
from launcher.backends.local.runner import Runner
from launcher.errors import Exit, LaunchError
from launcher.jobs.job import TrainingJob
from launcher.jobs.status import TIME_LIMITS
from launcher.plan.model import Plan
from launcher.plan.names import job_name
from launcher.spec.load import respec
from launcher.spec.model import JobSpec
from launcher.spec.values import parse_interval
from launcher.workflows.drill.faults import Fault, Observer, Seen, StepFaults, TimedFaults
from launcher.workflows.drill.weights import Comparison, compare_models
from launcher.workflows.lookups import looked_up
from launcher.workflows.prepare import prepare

logger = logging.getLogger(__name__)

Verdict = Literal["identical", "close", "diverged", "restarted"]

TOLERANCE = 1e-5
_SAVES_IN_A_DRILL = 10


class DrillStopped(LaunchError):
    exit_code = Exit.STOPPED


@dataclass(frozen=True)
class DrillAttempt:
    """Steps count finished optimizer steps, and are None for a script that does not use `job.loop`."""

    hosts: int
    fault: Fault | None  # what ended it; None for the last
    first_step: int | None
    last_step: int | None
    steps_lost: int | None


@dataclass(frozen=True)
class DrillResult:
    verdict: Verdict
    reason: str
    max_weight_difference: float | None
    attempts: list[DrillAttempt]
    undisturbed_job: str
    disturbed_job: str

    @property
    def passed(self) -> bool:
        return self.verdict in ("identical", "close")


def run_drill(backend: LocalBackend, spec: JobSpec, hosts: Sequence[int] = ()) -> DrillResult:
    """Blocks for two runs. Raises LaunchError where they show nothing, rather than pass a job that was not tested."""
    counts = list(hosts) or [spec.resources.instance_count]
    widest = respec(spec, [_with_hosts(max(counts))]) if hosts else spec
    bundle = prepare(widest)
    bundle.archive()
    runner = backend.runner(looked_up(widest, backend), bundle.code)
    # Planning each count finds a batch that does not divide before anything has run.
    threads = threads_for(max(runner.plan([_with_hosts(count)]).world_size or 1 for count in set(counts)))

    def run(label: str, observer: Observer, overrides: Sequence[str] = ()) -> TrainingJob:
        plan = runner.plan([_with_hosts(counts[0]), *overrides], name=job_name(f"{spec.name[:30]}-{label}"))
        return _run(runner, plan, threads, observer)

    watching = Observer(counts[:1])
    undisturbed = run("undisturbed", watching)
    _check_baseline(undisturbed)
    seen = watching.attempts[-1]
    if seen.last_step and seen.total_steps:
        steps = min(seen.last_step, seen.total_steps)
        faults: Observer = StepFaults(counts, steps)
        disturbed = run("disturbed", faults, _saving_often(spec, steps))
    else:
        faults = TimedFaults(counts, seen)
        disturbed = run("disturbed", faults)

    if not any(each.landed for each in faults.attempts):
        ending = disturbed.describe().failure_reason or "Give it more steps, or have it save more often."
        raise LaunchError(f"the drill shows nothing: {disturbed.name} ended before any fault had landed. {ending}")
    if reason := disturbed.describe().failure_reason:
        verdict: Verdict = "diverged"
        reason, difference = f"The job failed after an interruption: {reason.splitlines()[0]}", None
    else:
        comparison = compare_models(undisturbed, disturbed, runner.image)
        verdict, reason = _judge(comparison, faults.why_restarted(), changed_hosts=len(set(counts)) > 1)
        difference = comparison.difference if comparison.tensors and math.isfinite(comparison.difference) else None
    return DrillResult(verdict, reason, difference, _attempts(faults.attempts), undisturbed.name, disturbed.name)


def _with_hosts(count: int) -> str:
    return f"resources.instance_count={count}"


def _run(runner: Runner, plan: Plan, threads: int, observer: Observer) -> TrainingJob:
    with closing(observer):
        job = runner.run(plan, threads=threads, on_line=observer.note, disturbance=observer)
    status = job.describe()
    if status.status == "Stopped":
        how = f"reached {TIME_LIMITS[status.phase]}" if status.phase in TIME_LIMITS else "was stopped"
        raise DrillStopped(f"the drill did not finish: {job.name} {how}.")
    return job


def _check_baseline(job: TrainingJob) -> None:
    if reason := job.describe().failure_reason:
        raise LaunchError(f"the job fails even undisturbed: {reason}\n\nSee what to change: launch why {job.name}")


def _saving_often(spec: JobSpec, steps: int) -> list[str]:
    wanted = max(1, steps // _SAVES_IN_A_DRILL)
    if (parse_interval(spec.checkpoints.every)[0] or math.inf) <= wanted:
        return []
    logger.info(
        "The disturbed run saves every %d of its %d steps, not every %s.", wanted, steps, spec.checkpoints.every
    )
    return [f"checkpoints.every={wanted} steps"]


def _judge(found: Comparison, why_restarted: str | None, *, changed_hosts: bool) -> tuple[Verdict, str]:
    if why_restarted:
        return "restarted", (
            f"The script does not resume: {why_restarted}. On spot capacity every interruption would cost all the work "
            "so far. Use job.loop with state=, or save to ${checkpoint_dir} and load from there at the start."
        )
    unread = f" Not read, because that would unpickle code: {', '.join(found.unread)}." if found.unread else ""
    if not found.tensors:
        raise LaunchError(
            f"the drill shows nothing: the model folders hold no tensors to compare.{unread} Have the script write a "
            "state dict, safetensors or NumPy file to SM_MODEL_DIR."
        )
    if not found.difference:
        return "identical", f"All {found.tensors} tensors equal those of the undisturbed run.{unread}"
    if found.scaled <= TOLERANCE:
        return (
            "close",
            f"The {found.tensors} tensors differ by at most {found.difference:.2g}, which is rounding.{unread}",
        )
    what = f"differ by up to {found.difference:.2g}" if math.isfinite(found.difference) else "do not correspond"
    shape = " On another host count, also check the batch and batch norm." if changed_hosts else ""
    return "diverged", (
        f"The weights {what}, most in {found.worst}. Check that the checkpoint holds the optimizer and the scheduler, "
        f"and that all randomness is seeded.{shape}"
    )


def _attempts(seen: list[Seen]) -> list[DrillAttempt]:
    def lost(this: Seen, following: Seen | None) -> int | None:
        if this.last_step is None or (following and following.first_step is None):
            return None
        return max(0, this.last_step - (following.first_step or 0)) if following else 0

    return [
        DrillAttempt(this.hosts, this.landed, this.first_step, this.last_step, lost(this, following))
        for this, following in zip_longest(seen, seen[1:])
    ]
