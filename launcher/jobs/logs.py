"""Filters a job's log, and makes its lines safe to show."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

from launcher.contract.events import EVENT_MARK
from launcher.contract.lines import rank_label, split_label
from launcher.errors import UsageError

if TYPE_CHECKING:
    from launcher.jobs.job import Job

# CloudWatch's agent writes a control character as # and its octal code.
_RETURN = re.compile(r"\r|#015")
_ESCAPE = re.compile(r"(?:\x1b|#033)(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class LogLine(NamedTuple):
    time: float  # seconds since the epoch
    host: str
    text: str  # with its rank label, without its line end


@dataclass(frozen=True)
class LogQuery:
    follow: bool = False
    tail: int | None = None
    since: float | None = None
    host: str | None = None
    rank: int | None = None
    grep: str | None = None
    raw: bool = False


def harmless(text: str) -> str:
    """Text that cannot move the cursor, retitle the window or write the clipboard."""
    return _CONTROL.sub("", _ESCAPE.sub("", text))


def readable(line: LogLine) -> LogLine | None:
    """A line as a person should see it; None for one that only the client reads."""
    text = line.text
    if EVENT_MARK in text:
        return None
    if text.isprintable() and "#0" not in text:
        return line
    rank, body = split_label(text)
    # A progress bar redraws itself after each carriage return, so its last state says it all.
    last = next((state for state in map(harmless, reversed(_RETURN.split(body))) if state.strip()), "")
    return line._replace(text=last if rank is None else rank_label(rank) + last)


def select_lines(job: Job, query: LogQuery) -> Iterator[LogLine]:
    try:
        pattern = re.compile(query.grep) if query.grep else None
    except re.error as error:
        raise UsageError(f"--grep: not a regular expression: {error}.") from None

    def wanted(lines: Iterable[LogLine]) -> Iterator[LogLine]:
        if query.rank is not None:
            label = rank_label(query.rank)
            lines = (line for line in lines if line.text.startswith(label))
        if not query.raw:
            lines = filter(None, map(readable, lines))
        return (line for line in lines if pattern.search(line.text)) if pattern else iter(lines)

    if query.tail is None:
        yield from wanted(job._log(follow=query.follow, since=query.since, host=query.host))
        return

    backwards = wanted(takewhile(lambda line: line.time >= (query.since or 0), job._log_backwards(host=query.host)))
    passed: list[LogLine] = []
    for line in backwards:
        # Lines that share the newest timestamp come again when following from it, so all of them must be known.
        if len(passed) >= query.tail and passed and not (query.follow and line.time == passed[0].time):
            break
        passed.append(line)
    yield from reversed(passed[: query.tail])
    if query.follow:
        since = passed[0].time if passed else query.since
        seen = Counter(line for line in passed if line.time == since)
        for line in wanted(job._log(follow=True, since=since, host=query.host)):
            if line.time == since and seen[line] > 0:
                seen[line] -= 1
            else:
                yield line
