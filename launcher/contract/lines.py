"""The log-line formats that a container writes and the client reads back.

    [rank 3] anything that rank printed
    [launch] a line of the supervisor's own
    [rank 0] metrics: step=120 loss=0.25 accuracy=0.93
    [rank 0] @launch/1 an event: see events.py

The log is the one channel that reaches the client from a running job, a failed job and one under network isolation.
Lines have no label under AWS's toolkit, so the readers do not depend on one.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

SUPERVISOR_LABEL = "[launch] "
METRICS_MARK = "metrics: "
# For a step, and any number in an event. TensorBoard takes none larger.
LARGEST_IN_LOG = 2**63

_RANK_LABEL = re.compile(r"\[rank (\d{1,9})\] ")
_METRIC = re.compile(r" ([^\s=]+)=(\S+)")


def rank_label(rank: int) -> str:
    return f"[rank {rank}] "


def split_label(line: str) -> tuple[int | None, str]:
    """The rank that printed a line, if it is labelled with one, and its text."""
    label = _RANK_LABEL.match(line)
    return (int(label[1]), line[label.end() :]) if label else (None, line)


def metric_name(name: str) -> str:
    """A name as it is logged: one word, with no equals sign."""
    return re.sub(r"[\s=]", "_", name)


def format_metrics(step: int | None, metrics: Mapping[str, float]) -> str:
    pairs = [f"{metric_name(name)}={value:.10g}" for name, value in metrics.items()]
    return METRICS_MARK + " ".join(pairs if step is None else [f"step={step}", *pairs])


def parse_metrics(line: str) -> tuple[int | None, dict[str, float]] | None:
    """The step and the values of a `job.log` line; None for any other line."""
    start = line.find(METRICS_MARK)
    if start < 0:
        return None
    try:
        metrics = {name: float(value) for name, value in _METRIC.findall(line, start)}
        step = int(metrics.pop("step")) if "step" in metrics else None
    except (ValueError, OverflowError):
        return None
    return (step, metrics) if metrics and abs(step or 0) < LARGEST_IN_LOG else None


def metric_regex(name: str) -> str:
    """What SageMaker needs to find one of `job.log`'s metrics."""
    return rf"{METRICS_MARK}(?:\S+ )*{re.escape(metric_name(name))}=(\S+)"
