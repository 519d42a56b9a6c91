"""Reads what a job did from its log and its record: curves, attempts, and how it differs from others."""

from __future__ import annotations

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from launcher.analysis.curves import Curve, Curves
from launcher.analysis.timeline import TIMELINE_EVENTS, TimedEvent
from launcher.contract.events import AttemptEvent, LoopEvent, ProgressEvent, parse_event
from launcher.errors import NoSuchJob, UsageError
from launcher.jobs.job import Job
from launcher.jobs.metrics import RECENT_LINES
from launcher.spec.explain import did_you_mean
from launcher.spec.origins import KeyPath, dotted

log = logging.getLogger(__name__)

# Places on the submitter's disk. The bundle's hash and the entrypoint's name say what they held.
_LOCAL_PATHS = ("entrypoint", "source", "include", "requirements")


@dataclass(frozen=True)
class RunHistory:
    curves: dict[str, Curve]  # of the job, and of those that it continues
    events: list[TimedEvent]  # of the job alone


def read_history(job: Job, names: Sequence[str] = ()) -> RunHistory:
    curves = Curves()
    events: list[TimedEvent] = []
    for each in reversed(list(_with_ancestors(job))):
        curves.start_job(each._metric_regexes())
        events = []
        # Only launch's own supervisor announces its attempts, but the platform does for every job.
        starts = [phase.started for phase in each._describe().phases if phase.name in ("Downloading", "Training")]
        for line in each._log():
            while starts and line.time >= starts[0]:
                del starts[0]
                curves.start_attempt()
            event = parse_event(line.text)
            if event is None:
                curves.add(line)
            elif isinstance(event, TIMELINE_EVENTS):
                if isinstance(event, AttemptEvent):
                    curves.start_attempt()
                elif isinstance(event, ProgressEvent) and events and isinstance(events[-1][1], ProgressEvent):
                    events.pop()
                events.append((line.time, event))
    found = dict(sorted(curves.by_name.items()))
    for name in names:
        if name not in found:
            raise UsageError(
                f"{job.name} has no metric {name}. It has: {', '.join(found) or 'none'}.{did_you_mean(name, found)}"
            )
    return RunHistory({name: found[name] for name in names} or found, events)


def _with_ancestors(job: Job) -> Iterator[Job]:
    while True:
        yield job
        record = job._record()
        if not record or not record.parent:
            return
        try:
            job = job._sibling(record.parent)
            job._describe()
        except NoSuchJob:
            log.warning("%s, which this job continues, is gone, and its metrics with it.", record.parent)
            return


def latest_progress(job: Job) -> LoopEvent | ProgressEvent | None:
    """The runtime's last word on throughput, unless the job has been restarted since."""
    events = (parse_event(line.text) for line in islice(job._log_backwards(), RECENT_LINES))
    latest = next((event for event in events if isinstance(event, ProgressEvent | LoopEvent | AttemptEvent)), None)
    return None if isinstance(latest, AttemptEvent) else latest


def differences(jobs: Sequence[Job]) -> dict[str, list[Any]]:
    """Each setting that is not the same in all the jobs, with its value in each."""
    settings = [_settings(job) for job in jobs]
    rows = {key: [each.get(key) for each in settings] for job in settings for key in job}
    return {key: values for key, values in rows.items() if len(set(map(json.dumps, values))) > 1}


def _settings(job: Job) -> dict[str, Any]:
    record = job._record()
    if record is None:
        return dict(_flat(job._foreign_settings(), ()))
    code = record.code
    revision = code.git_revision and code.git_revision[:12] + " (with changes)" * code.git_dirty
    spec = {key: value for key, value in record.spec.items() if key not in _LOCAL_PATHS}
    packed = {"entrypoint": code.entrypoint, "requirements": code.requirements, "revision": revision}
    return dict(_flat(spec, ())) | packed | {"bundle": code.sha256[:12], "image": record.image}


def _flat(values: Mapping[str, Any], path: KeyPath) -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict) and (value or (*path, key) != ("spot",)):
            yield from _flat(value, (*path, key))
        else:
            yield dotted((*path, key)), True if value == {} else value
