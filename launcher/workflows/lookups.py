"""Answers a spec's ${bucket}, ${job:NAME.model} and ${secret:id#key}."""

from dataclasses import replace
from typing import Any

from launcher.errors import NoSuchJob, UsageError
from launcher.jobs.backend import Backend
from launcher.jobs.job import TrainingJob
from launcher.plan.names import base_name, without_suffix
from launcher.spec.model import JobSpec
from launcher.spec.substitute import Lookup, resolve
from launcher.workflows.find import find_run


def looked_up(spec: JobSpec, backend: Backend[Any]) -> JobSpec:
    """The spec as a back end takes it."""
    return resolve(spec, lookup_for(replace(backend, account=backend.account.for_spec(spec))))


def lookup_for(backend: Backend[Any]) -> Lookup:
    def lookup(name: str) -> str:
        kind, _, argument = name.partition(":")
        if kind == "bucket":
            return backend.account.bucket
        if kind == "secret":
            return backend.account.secret(argument)
        return _model_uri(argument.removesuffix(".model"), backend)

    return lookup


def _model_uri(name: str, backend: Backend[Any]) -> str:
    try:
        job = _newest_completed(base_name(name), backend) or find_run(name, backend.account).job
    except NoSuchJob as error:
        raise UsageError(f"${{job:{name}.model}}: {error}") from None
    status = job.describe()
    if status.backend == "local" and backend.name != "local":
        raise UsageError(f"{job.name} ran on this machine. `launch fetch` its model, and give that folder as an input.")
    if status.status != "Completed":
        raise UsageError(f"{job.name} is {status.status}, so it has no finished model.")
    return job.artifact_uri("model")


def _newest_completed(spec_name: str, backend: Backend[Any]) -> TrainingJob | None:
    """A spec's `name` stands for its newest Completed job on the same back end."""
    completed = backend.list_jobs(contains=spec_name, status="Completed")
    return next((backend.find(each.name) for each in completed if without_suffix(each.name) == spec_name), None)
