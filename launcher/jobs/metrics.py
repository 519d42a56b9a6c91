"""Finds metrics in log lines."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from launcher.contract.events import AttemptEvent, LoopEvent, parse_event
from launcher.contract.lines import parse_metrics
from launcher.jobs.logs import LogLine

# `status` must stay quick on a log of any length.
RECENT_LINES = 10_000


class MetricReader:
    """Reads `job.log`'s lines and the spec's regexes."""

    def __init__(self, regexes: Mapping[str, str]) -> None:
        self._patterns = {name: re.compile(regex) for name, regex in regexes.items()}

    def read(self, text: str) -> tuple[int | None, dict[str, float]]:
        """The line's step, where it has one, and its values."""
        step, values = parse_metrics(text) or (None, {})
        for name, pattern in self._patterns.items():
            for match in pattern.finditer(text):
                with suppress(ValueError):
                    values[name] = float((match[1] or "").rstrip(",;"))
        return step, values


def last_values(newest_first: Iterable[LogLine], regexes: Mapping[str, str]) -> dict[str, float]:
    reader = MetricReader(regexes)
    last: dict[str, float] = {}
    # What a script logs before its loop resumes is about the initial weights, so any value from training outranks it.
    prelude: dict[str, float] = {}
    in_prelude = False
    for line in newest_first:
        event = parse_event(line.text)
        if isinstance(event, AttemptEvent):
            in_prelude = False
        elif isinstance(event, LoopEvent) and event.resumed:
            in_prelude = True
        elif in_prelude:
            prelude = reader.read(line.text)[1] | prelude
        else:
            last = reader.read(line.text)[1] | last
    return dict(sorted((prelude | last).items()))
