"""Runs a spec once for each point of a grid.

A sweep keeps no state. Each trial's job is named by a hash of its code and settings, so running the same sweep
again finds the jobs that exist and starts only the others.
"""

from __future__ import annotations

import hashlib
import json
import logging
import math
import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from launcher.aws.account import Account
from launcher.aws.prices import hourly_prices
from launcher.client.prepare import load, offline_plan, prepare
from launcher.errors import LaunchError, SpecError, UsageError
from launcher.jobs.job import Job
from launcher.jobs.status import Status
from launcher.plan.choices import clusters
from launcher.plan.names import job_name
from launcher.spec.explain import did_you_mean
from launcher.spec.load import respec
from launcher.spec.model import JobSpec

log = logging.getLogger(__name__)

MAX_TRIALS = 256
_AXIS = re.compile(r"""((?:"[^"]*"|'[^']*'|[^=])+)=(.+)""", re.DOTALL)
_TOKEN = re.compile(r""""[^"]*"|(?<![^,\[{ ])'[^']*'|.""", re.DOTALL)
_LOWER_IS_BETTER = re.compile(r"loss|err|perplexity|\b(ppl|[wc]er|r?mse|mae)\b", re.IGNORECASE)
_PLACES = {"entrypoint", "source", "include", "requirements"}


@dataclass(frozen=True)
class Trial:
    settings: dict[str, str]  # its point of the grid, as typed
    spec: JobSpec
    key: str
    worst_case: float | None
    status: Status | None = None
    error: LaunchError | None = None

    @property
    def name(self) -> str:
        return job_name(self.spec.name, self.key)


def parse_grid(axes: Sequence[str]) -> list[dict[str, str]]:
    values: dict[str, list[str]] = {}
    for text in axes:
        axis = _AXIS.fullmatch(text)
        if not axis or "" in (items := _split(axis[2])):
            raise UsageError(f"--grid: {text!r} is not KEY=V1,V2, as in scaling.base_lr=0.1,0.3.")
        if axis[1] in values:
            raise UsageError(f"--grid: {axis[1]} is given twice. List all its values in one --grid.")
        values[axis[1]] = list(dict.fromkeys(items))
    if (count := math.prod(map(len, values.values()))) > MAX_TRIALS:
        raise UsageError(f"--grid: that makes {count:,} jobs, and a sweep takes at most {MAX_TRIALS}.")
    return [dict(zip(values, point, strict=True)) for point in product(*values.values())]


def _split(text: str) -> list[str]:
    """At commas outside brackets, braces and quotes."""
    items, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and depth == 0:
            items.append("")
        else:
            items[-1] += token
    return [item.strip() for item in items]


def plan_trials(
    path: Path, axes: Sequence[str], overrides: Sequence[str], account: Account, *, local: bool
) -> list[Trial]:
    """Checks every trial before any starts."""
    points = parse_grid(axes)
    specs, problems = [], []
    for point in points:
        try:
            specs.append(load(path, [*overrides, *(f"{key}={value}" for key, value in point.items())], local=local))
        except SpecError as error:
            problems += error.problems
    if problems:
        raise SpecError(problems)

    account = account.for_spec(specs[0])
    region = None if local else account.region
    if not local:
        hourly_prices(account, {cluster.instance_type for spec in specs for cluster in clusters(spec)})
    codes, trials = {}, {}
    for point, spec in zip(points, specs, strict=True):
        places = json.dumps([spec.model_dump(include=_PLACES), spec.uses_toolkit])
        if places not in codes:
            codes[places] = prepare(spec).code
        settings = json.dumps([codes[places].sha256, codes[places].entrypoint, spec.model_dump(exclude=_PLACES)])
        key = hashlib.sha256(settings.encode()).hexdigest()
        worst_case = offline_plan(spec, codes[places], region=region).cost.worst_case
        trials[key] = Trial(point, _with_own_prefix(spec, key), key, worst_case)
    return list(trials.values())


def _with_own_prefix(spec: JobSpec, key: str) -> JobSpec:
    """A checkpoint prefix belongs to one run."""
    uri = spec.checkpoints.uri
    return respec(spec, [f"checkpoints.uri={uri.rstrip('/')}/{job_name(spec.name, key)}/"]) if uri else spec


def run_trials(
    trials: Sequence[Trial], run: Callable[[Trial], Job], parallel: int, stop: threading.Event
) -> list[Trial]:
    """In order, so that a repeated sweep meets its running jobs before it starts new ones, and the cap holds."""
    results = list(trials)
    waiting, turn = iter(enumerate(trials)), threading.Lock()

    def work() -> None:
        while not stop.is_set():
            with turn:
                index, trial = next(waiting, (0, None))
            if trial is None:
                return
            try:
                status = run(trial).status()
                results[index] = replace(trial, status=status)
                log.info("%s: %s", status.name, status.status)
            except LaunchError as error:
                results[index] = replace(trial, error=error)
                # Its job may still run, so starting another could break the cap.
                stop.set()

    # Daemons, so that Ctrl-C can leave jobs on SageMaker running.
    workers = [threading.Thread(target=work, daemon=True) for _ in range(min(parallel, len(trials)))]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return results


def on_sagemaker(account: Account) -> Callable[[Trial], Job]:
    from launcher.client.fallback import follow_run
    from launcher.client.submit import submit

    # One at a time: the first uploads the bundle for all, and CreateTrainingJob has a rate limit.
    submitting = threading.Lock()

    def run(trial: Trial) -> Job:
        with submitting:
            job = submit(trial.spec, account=account, idempotency_key=trial.key)
        return follow_run(job)

    return run


def on_this_machine(engine: str, account: Account) -> Callable[[Trial], Job]:
    from launcher.client.local import resume_local, run_local
    from launcher.local.job import LocalJob, local_names
    from launcher.plan.names import without_suffix

    def run(trial: Trial) -> Job:
        namesakes = (LocalJob(name) for name in local_names() if without_suffix(name) == without_suffix(trial.name))
        earlier = [job for job in namesakes if job._record().run == trial.name]
        if not earlier:
            return run_local(trial.spec, engine=engine, account=account, name=trial.name)
        job = max(earlier, key=lambda each: each._describe().created or 0)
        job.wait()
        return resume_local(job, account=account) if job._was_cut_short() else job

    return run


def ranked(trials: Sequence[Trial], metric: str | None, maximize: bool | None) -> tuple[str | None, list[Trial]]:
    """Best first, and those that did not complete last. Without a metric: one that is no loss, or else a loss."""
    seen = sorted({name for trial in trials if trial.status for name in trial.status.metrics})
    if metric and metric not in seen:
        log.warning(
            "no job logged %s. They logged: %s.%s", metric, ", ".join(seen) or "nothing", did_you_mean(metric, seen)
        )
    usual = [
        name for pattern in (r"acc|top1|score|f1|(^|_)m?ap$", "loss", "") for name in seen if re.search(pattern, name)
    ]
    metric = metric or next(iter(usual), None)
    sign = -1 if (not _LOWER_IS_BETTER.search(metric or "") if maximize is None else maximize) else 1

    def place(trial: Trial) -> tuple[bool, float]:
        value = trial.status.metrics.get(metric or "", math.nan) if trial.status else math.nan
        return not trial.status or trial.status.status != "Completed", sign * value if math.isfinite(
            value
        ) else math.inf

    return metric, sorted(trials, key=place)
