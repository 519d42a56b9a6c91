"""Tells which run of an earlier attempt a script's new tracker run stands for.

Nothing is stored between attempts, since a host may be killed before it can store anything. Every attempt runs the
script from its top, so the n-th run that a rank starts is the same one each time, until training begins.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from launcher.contract.layout import SIGNAL_VARIABLE, Layout
from launcher.runtime.job_record import as_this_job, job_record


@dataclass(frozen=True)
class RunSlot:
    run: str  # the name of launch's run
    job: str
    key: str  # the same in all its attempts, and in no other run
    late: bool  # training had begun


def note_training() -> None:
    if _in_a_job():
        _mark("training").touch()


@contextmanager
def next_slot(tracker: str) -> Iterator[RunSlot | None]:
    """None for a further run once training has begun: a resumed attempt skips the steps that started the others."""
    if not _in_a_job():
        yield None
        return
    number, late = _claim(tracker), _mark("training").exists()
    try:
        yield None if late and number else _slot(number, late)
    except BaseException:
        # A script that tries again must get the same slot.
        _mark(f"{tracker}-{number}").unlink()
        raise


def _in_a_job() -> bool:
    return SIGNAL_VARIABLE in os.environ and Layout.current().record.exists()


def _claim(tracker: str) -> int:
    """By files, so that the programs of a shell entrypoint count together."""
    numbers = count()
    while True:
        with suppress(FileExistsError):
            _mark(f"{tracker}-{(number := next(numbers))}").touch(exist_ok=False)
            return number


def _slot(number: int, late: bool) -> RunSlot:
    record = job_record()
    assert record
    record = as_this_job(record)
    facts = json.dumps([record.run, record.settings.checkpoints.uri, record.nonce, _rank(), number])
    return RunSlot(record.run, record.name, hashlib.sha256(facts.encode()).hexdigest()[:24], late)


def _rank() -> str:
    host = os.environ.get("SM_CURRENT_HOST", "algo-1")
    return os.environ.get("RANK", "0" if host == "algo-1" else host)


def _mark(name: str) -> Path:
    return Path(os.environ[SIGNAL_VARIABLE], f"tracker-{_rank()}-{name}")
