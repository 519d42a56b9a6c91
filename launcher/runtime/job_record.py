"""The job's record, as a rank reads it."""

from __future__ import annotations

import os
from functools import cache

from launcher.contract.layout import CHECKPOINT_PREFIX_VARIABLE, Layout
from launcher.contract.record import JobRecord


@cache
def job_record() -> JobRecord | None:
    """None outside a job."""
    path = Layout.current().record
    return JobRecord.from_json(path.read_bytes()) if path.exists() else None


def as_this_job(record: JobRecord) -> JobRecord:
    """With the name, the run and the prefix of this very job, where several share the record."""
    return record.for_job(
        os.environ.get("TRAINING_JOB_NAME") or record.name, os.environ.get(CHECKPOINT_PREFIX_VARIABLE)
    )
