"""Filters a job's log, and makes its lines safe to show."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from launcher.contract.events import EVENT_MARK
from launcher.contract.lines import rank_label, split_label
from launcher.errors import REGEX_ERRORS, UsageError

# CloudWatch's agent writes a control character as # and its octal code.
_RETURN = re.compile(r"\r|#015")
_ESCAPE = re.compile(r"(?:\x1b|#033)(?:\[[0-?]*[ -/]*[@-~]|[\]PX^_][^\x07\x1b]*(?:\x07|\x1b\\)?)")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class LogLine(NamedTuple):
    time: float  # seconds since the epoch
    host: str
    text: str  # with its rank label, without its line end


def harmless(text: str) -> str:
    """Text that cannot move the cursor, retitle the window or write the clipboard."""
    return _CONTROL.sub("", _ESCAPE.sub("", text))


def readable(line: LogLine) -> LogLine | None:
    """A line as a person should see it; None for one that only the client reads."""
    text, mark, _ = line.text.partition(EVENT_MARK)
    if mark:
        rank, body = split_label(text)
        # An event from another thread can come before the end of a script's line. A progress bar is drawn again anyway.
        if rank is None or not body.strip() or _RETURN.search(body):
            return None
        line = line._replace(text=text)
    if text.isprintable() and "#0" not in text:
        return line
    rank, body = split_label(text)
    # A progress bar redraws itself after each carriage return, so its last state says it all.
    last = next((state for state in map(harmless, reversed(_RETURN.split(body))) if state.strip()), "")
    return line._replace(text=last if rank is None else rank_label(rank) + last)


class Log(ABC):
    """That of a job, or of a whole run."""

    @abstractmethod
    def lines(self, *, follow: bool = False, since: float | None = None, host: str | None = None) -> Iterator[LogLine]:
        """Every line once, untouched, in time order, in bounded memory. `since` is inclusive."""

    @abstractmethod
    def lines_backwards(self, *, host: str | None = None) -> Iterator[LogLine]:
        """Newest first, reading no more than is asked of it."""

    def logs(
        self,
        *,
        follow: bool = False,
        tail: int | None = None,
        since: float | None = None,
        host: str | None = None,
        rank: int | None = None,
        grep: str | None = None,
        raw: bool = False,
    ) -> Iterator[LogLine]:
        """The lines that `launch logs` shows."""
        try:
            pattern = re.compile(grep) if grep else None
        except REGEX_ERRORS as error:
            raise UsageError(f"--grep: not a regular expression: {error}.") from None

        def wanted(lines: Iterable[LogLine]) -> Iterator[LogLine]:
            if rank is not None:
                label = rank_label(rank)
                lines = (line for line in lines if line.text.startswith(label))
            if not raw:
                lines = filter(None, map(readable, lines))
            return (line for line in lines if pattern.search(line.text)) if pattern else iter(lines)

        if tail is None:
            yield from wanted(self.lines(follow=follow, since=since, host=host))
            return

        backwards = wanted(takewhile(lambda line: line.time >= (since or 0), self.lines_backwards(host=host)))
        passed: list[LogLine] = []
        for line in backwards:
            # Lines that share the newest timestamp come again when following from it, so all of them must be known.
            if len(passed) >= tail and passed and not (follow and line.time == passed[0].time):
                break
            passed.append(line)
        yield from reversed(passed[:tail])
        if follow:
            since = passed[0].time if passed else since
            seen = Counter(line for line in passed if line.time == since)
            for line in wanted(self.lines(follow=True, since=since, host=host)):
                if line.time == since and seen[line] > 0:
                    seen[line] -= 1
                else:
                    yield line
