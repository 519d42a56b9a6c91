"""Answers a spec's ${bucket}, ${job:NAME.model} and ${secret:id#key}."""

from __future__ import annotations

from collections.abc import Callable

from launcher.aws.account import Account
from launcher.backends.local.job import LocalJob, local_names
from launcher.errors import NoSuchJob, UsageError
from launcher.jobs.job import Job
from launcher.plan.names import base_name, without_suffix
from launcher.workflows.find import find_job


def lookup_for(account: Account, *, local: bool) -> Callable[[str], str]:
    def lookup(name: str) -> str:
        kind, _, argument = name.partition(":")
        if kind == "bucket":
            return account.bucket
        if kind == "secret":
            return account.secret(argument)
        return _model_uri(argument.removesuffix(".model"), account, local)

    return lookup


def _model_uri(name: str, account: Account, local: bool) -> str:
    try:
        job = _newest_completed(base_name(name), account, local) or find_job(name, account)
    except NoSuchJob as error:
        raise UsageError(f"${{job:{name}.model}}: {error}") from None
    status = job._describe()
    if status.backend == "local" and not local:
        raise UsageError(f"{job.name} ran on this machine. `launch fetch` its model, and give that folder as an input.")
    if status.status != "Completed":
        raise UsageError(f"{job.name} is {status.status}, so it has no finished model.")
    return job._artifact_uri("model")


def _newest_completed(spec_name: str, account: Account, local: bool) -> Job | None:
    """A spec's `name` stands for its newest Completed job on the same back end."""
    if local:
        statuses = [LocalJob(name)._describe() for name in local_names() if without_suffix(name) == spec_name]
        newest = max(
            (each for each in statuses if each.status == "Completed"), key=lambda each: each.created or 0, default=None
        )
        return LocalJob(newest.name) if newest else None
    from launcher.backends.sagemaker.job import SageMakerJob, list_jobs

    completed = list_jobs(account, contains=spec_name, status="Completed")
    return next(
        (SageMakerJob(account, each.name) for each in completed if without_suffix(each.name) == spec_name), None
    )
