"""The functions that `launcher` offers. They take only plain values, so the layers below stay free to change."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from launcher.aws.account import Account
from launcher.backends.local import runner as local
from launcher.backends.sagemaker import submit as submission
from launcher.jobs.job import Job
from launcher.workflows import find
from launcher.workflows.prepare import load


def submit(
    spec: str | Path,
    overrides: Sequence[str] = (),
    *,
    idempotency_key: str | None = None,
    region: str | None = None,
    profile: str | None = None,
) -> Job:
    """Sends the job to SageMaker and returns at once. `overrides` are `--set`'s `key=value` texts."""
    return submission.submit(load(spec, overrides), account=Account(region, profile), idempotency_key=idempotency_key)


def run_local(spec: str | Path, overrides: Sequence[str] = (), *, engine: str = "auto") -> Job:
    """Runs the job on this machine, and blocks until it has ended, well or not."""
    return local.run_local(load(spec, overrides, local=True), engine=engine)


def find_job(name: str, *, region: str | None = None, profile: str | None = None) -> Job:
    """The job with this name or unique prefix, or your own `last`."""
    return find.find_job(name, Account(region, profile))
