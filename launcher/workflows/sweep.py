"""Runs a spec once for each point of a search space.

A sweep keeps no state. Each trial's job is named by a hash of its code and settings, so running the same sweep
again finds the jobs that exist and starts only the others.
"""

import hashlib
import json
import logging
import threading
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

from launcher.aws.account import Account
from launcher.aws.errors import AwsError
from launcher.backends.sagemaker.backend import SageMakerBackend
from launcher.backends.sagemaker.prices import hourly_prices
from launcher.contract.placeholders import map_leaves, names_in
from launcher.contract.record import Code
from launcher.errors import LaunchError, SpecError
from launcher.jobs.backend import Backend
from launcher.jobs.job import TrainingJob
from launcher.jobs.metrics import last_values
from launcher.jobs.run import Run, lineage
from launcher.jobs.status import Status
from launcher.packaging.bundle import Bundle, pack
from launcher.packaging.review import review
from launcher.plan.choices import clusters
from launcher.plan.names import job_name, without_suffix
from launcher.spec.bases import file_layers
from launcher.spec.code import CODE_KEYS
from launcher.spec.explain import did_you_mean
from launcher.spec.layers import merge
from launcher.spec.load import respec
from launcher.spec.model import JobSpec
from launcher.spec.origins import KeyPath
from launcher.spec.substitute import ARTIFACT_OF_JOB
from launcher.workflows.lookups import EarlierJobs, looked_up
from launcher.workflows.prepare import load, offline_plan
from launcher.workflows.search_space import Point, SearchSpace

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    settings: Point
    spec: JobSpec
    bundle: Bundle
    key: str
    worst_case: float | None
    status: Status | None = None
    error: Exception | None = None

    @property
    def name(self) -> str:
        return job_name(self.spec.name, self.key)


def plan_trials(
    path: Path, space: SearchSpace, overrides: Sequence[str], account: Account, *, local: bool
) -> list[Trial]:
    """Checks every trial before any starts."""
    points = space.points()
    specs, problems = [], []
    for point in points:
        try:
            specs.append(load(path, [*overrides, *(f"{key}={value}" for key, value in point.items())], local=local))
        except SpecError as error:
            problems += [
                replace(each, where=space.flag_of(each.key)) if each.where == "--set" and each.key in point else each
                for each in error.problems
            ]
    if problems:
        raise SpecError(problems)

    account = account.for_spec(specs[0])
    region = None if local else account.region
    if not local:
        hourly_prices(account, {cluster.instance_type for spec in specs for cluster in clusters(spec)})
    bundles, trials, warnings = {}, {}, _likely_slips(path, space, points[0])
    for point, spec in zip(points, specs, strict=True):
        places = json.dumps([spec.model_dump(include=set(CODE_KEYS)), spec.uses_toolkit, spec.framework])
        if places not in bundles:
            bundles[places] = pack(spec)
        bundle = bundles[places]
        findings = review(spec, bundle)
        if findings.problems:
            raise SpecError(findings.problems)
        warnings += [_under_its_flag(each, space, point) for each in findings.warnings]
        settings = json.dumps([_identity(bundle.code), spec.model_dump(exclude=set(CODE_KEYS))])
        key = hashlib.sha256(settings.encode()).hexdigest()
        worst_case = offline_plan(spec, bundle.code, region=region).cost.worst_case
        trials[key] = Trial(point, _with_own_prefix(spec, key), bundle, key, worst_case)
    for warning in dict.fromkeys(warnings):
        log.warning("%s", warning)
    return list(trials.values())


def _under_its_flag(warning: str, space: SearchSpace, point: Point) -> str:
    """A point reaches the spec as `--set` does, which the user did not type."""
    key = next((key for key in point if warning.startswith(f"--set: {key}: ")), None)
    return warning.replace("--set", space.flag_of(key), 1) if key else warning


def _identity(code: Code) -> list[object]:
    """What tells one code from another, wherever it lies on this machine."""
    return [code.sha256, code.entrypoint, code.module, code.requirements, code.project and asdict(code.project)]


def _likely_slips(path: Path, space: SearchSpace, keys: Iterable[str]) -> list[str]:
    """A script that reads SM_HPS ignores a misspelt name, and every job of the sweep would be the same."""
    known = merge(file_layers(path)).values.get("hyperparameters")
    if not isinstance(known, dict):
        return []
    names = {key: key.partition(".")[2].strip("\"'") for key in keys if key.startswith("hyperparameters.")}
    return [
        f"{space.flag_of(key)}: the spec has no hyperparameter {name}.{meant}"
        for key, name in names.items()
        if name not in known and name.partition(".")[0] not in known and (meant := did_you_mean(name, known))
    ]


def other_sweeps(trials: Sequence[Trial], account: Account) -> list[str]:
    """The jobs that still run on SageMaker for a sweep of the same name, but of other code or settings."""
    ours = {trial.name for trial in trials}
    base = without_suffix(trials[0].name)
    try:
        backend = SageMakerBackend(account.for_spec(trials[0].spec))
        running = backend.list_jobs(contains=f"{base}-k", status="InProgress")
        others = [
            backend.find(job.name) for job in running if job.name not in ours and without_suffix(job.name) == base
        ]
        # A trial that has fallen back runs under another name.
        return [job.name for job in others if not (job.record and job.record.run in ours)]
    except LaunchError as error:
        log.warning("cannot tell whether an earlier sweep's jobs still run: %s", error)
        return []


def _with_own_prefix(spec: JobSpec, key: str) -> JobSpec:
    """A checkpoint prefix belongs to one run."""
    uri = spec.checkpoints.uri
    return respec(spec, [f"checkpoints.uri={uri.rstrip('/')}/{job_name(spec.name, key)}/"]) if uri else spec


def run_trials(trials: Sequence[Trial], backend: Backend[Any], parallel: int, stop: threading.Event) -> list[Trial]:
    """In order, so that a repeated sweep meets its running jobs before it starts new ones, and the cap holds."""
    for trial in trials:
        # Now, because a sweep takes hours and its owner goes on editing.
        trial.bundle.archive()
    results, earlier = list(trials), EarlierJobs()
    taken: dict[str, dict[str, str]] = {}
    waiting, turn = iter(enumerate(trials)), threading.Lock()
    left = threading.Event()

    def work() -> None:
        while not stop.is_set():
            with turn:
                index, trial = next(waiting, (0, None))
            if trial is None:
                return
            try:
                # A finished trial needs none of what it once looked up, which may be gone by now.
                job = backend.pick_up(trial.spec, trial.key)
                job = job or backend.start(looked_up(trial.spec, backend, earlier), trial.bundle, trial.key)
                with turn:
                    _note_jobs_taken(trial.spec, job, taken)
                job = Run(backend, job).wait()
                trial = replace(trial, status=(status := job.describe()))
                log.info("%s: %s", status.name, status.status)
                trial = replace(trial, status=_outcome(job))
            except Exception as error:
                if left.is_set():
                    # A Python that is ending starts no more threads, which is no fault of the trial's.
                    return
                trial = replace(trial, error=error)
                # Now, because the other jobs may take hours yet.
                log.warning("%s: %s", trial.name, error if isinstance(error, LaunchError | OSError) else repr(error))
                if not trial.status:
                    # Its job may still run, so starting another could break the cap.
                    stop.set()
            results[index] = trial

    # Daemons, so that Ctrl-C can leave jobs on SageMaker running.
    workers = [threading.Thread(target=work, daemon=True) for _ in range(min(parallel, len(trials)))]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            # A Ctrl-C that comes just before a wait, or to another thread, does not end that wait.
            while worker.is_alive():
                worker.join(0.2)
    finally:
        left.set()
    return results


def _note_jobs_taken(spec: JobSpec, job: TrainingJob, taken: dict[str, dict[str, str]]) -> None:
    """A sweep that is run again picks up trials for which a name stood for an earlier job."""
    recorded: dict[KeyPath, str] = {}
    map_leaves(job.record.spec if job.record else {}, recorded.__setitem__)

    def compare(path: KeyPath, text: str) -> None:
        if path in recorded and any(map(ARTIFACT_OF_JOB.fullmatch, names_in(text))):
            answers = taken.setdefault(text, {})
            if answers and recorded[path] not in answers:
                answer, trial = next(iter(answers.items()))
                log.warning(
                    "%s was %s for %s, and is %s for %s, so the ranking compares runs on different data. Write one "
                    "job's full name in its place, which makes a new sweep.",
                    *(text, answer, trial, recorded[path], job.name),
                )
            answers.setdefault(recorded[path], job.name)

    map_leaves(spec.to_dict(), compare)


def _outcome(last: TrainingJob) -> Status:
    """With the metrics and the cost of the whole run: its last job may have done only the last few steps."""
    jobs = lineage(last)
    statuses = [job.priced(job.describe()) for job in jobs]
    metrics = {name: value for status in statuses for name, value in status.metrics.items()}
    try:
        lines = chain.from_iterable(job.lines_backwards() for job in reversed(jobs))
        metrics = last_values(lines, last.metric_regexes(), metrics)
    except AwsError as error:
        if not error.denied:
            raise
        log.warning("%s is ranked by the metrics that SageMaker reports: %s", last.name, error)
    costs = [status.cost for status in statuses if status.billable_seconds]
    cost = sum(filter(None, costs)) if costs and None not in costs else None
    return replace(statuses[-1], metrics=metrics, cost=cost)
