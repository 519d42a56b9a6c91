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


def last_values(
    newest_first: Iterable[LogLine], regexes: Mapping[str, str], reported: Mapping[str, float] | None = None
) -> dict[str, float]:
    """The log's, over those that the platform has `reported`, which are from the same lines.

    What a script logs before its loop resumes is about the initial weights, and so is never a result.
    """
    reader = MetricReader(regexes)
    trained: dict[str, float] = {}
    unlooped: dict[str, float] = {}  # from attempts that began no loop, perhaps because they ended before it
    attempt: dict[str, float] = {}
    untrained: set[str] = set()
    in_prelude = looped = False
    for line in newest_first:
        event = parse_event(line.text)
        if isinstance(event, AttemptEvent):
            unlooped, attempt = attempt | unlooped, {}
            in_prelude = looped = False
        elif isinstance(event, LoopEvent):
            trained, attempt = attempt | trained, {}
            in_prelude, looped = in_prelude or event.resumed, True
        elif values := reader.read(line.text)[1]:
            if in_prelude:
                untrained.update(values)
            elif looped:
                trained = values | trained
            else:
                attempt = values | attempt
    others = {**(reported or {}), **attempt, **unlooped}
    return dict(sorted(({name: others[name] for name in others.keys() - untrained} | trained).items()))
