"""A failure as hosts exchange and record it, and the choice of the one that caused the rest."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from launcher.runtime.layout import Layout

_TRACEBACK_CHARACTERS = 8192
_MESSAGE_CHARACTERS = 2000
# SageMaker keeps 1,024 characters of the failure file, and the place and the advice must be among them.
_HEADLINE_MESSAGE_CHARACTERS = 500


@dataclass(frozen=True)
class Failure:
    """Its fields are those of the `failure` event."""

    host: str
    message: str
    time: float = field(default_factory=time.time)
    rank: int | None = None
    type: str | None = None
    file: str | None = None
    line: int | None = None
    traceback: str = ""
    signal: str | None = None
    exit_code: int | None = None
    knock_on: bool = False
    kind: str | None = None
    advice: str = ""

    def for_publication(self, mask: Callable[[str], str]) -> Failure:
        """Masked before it is cut, or half a secret could remain."""
        return replace(
            self,
            message=_shorten(mask(self.message), _MESSAGE_CHARACTERS),
            traceback=mask(self.traceback)[-_TRACEBACK_CHARACTERS:],
            advice=mask(self.advice),
        )

    @property
    def headline(self) -> str:
        message = _shorten(" ".join(self.message.split()), _HEADLINE_MESSAGE_CHARACTERS)
        place = f"{self.file}:{self.line}, " if self.file else ""
        who = self.host if self.rank is None else f"rank {self.rank} on {self.host}"
        return f"{': '.join(filter(None, (self.type, message)))} ({place}{who})"

    @property
    def summary(self) -> str:
        return f"{self.headline}\n{self.advice}".strip()


class SetupError(Exception):
    """The ranks cannot be started. The message says why, and what to change."""

    def __init__(self, message: str, *, kind: str | None = None, detail: str = "") -> None:
        super().__init__(message)
        self.kind = kind
        self.detail = detail

    def failure(self, host: str) -> Failure:
        return Failure(host, str(self), kind=self.kind, traceback=self.detail)


def root_cause(failures: Iterable[Failure]) -> Failure:
    """The earliest real error. Failing that, the loss of a host says more than the errors that it caused."""
    return min(failures, key=lambda each: (each.knock_on, each.knock_on and each.rank is not None, each.time))


class FailureFile:
    def __init__(self, layout: Layout) -> None:
        self._path = layout.failure
        self._reserve = layout.output / ".failure-reserve"

    def reserve(self) -> None:
        """Holds some space, so that a full disk can be reported too."""
        with contextlib.suppress(OSError):
            self._path.unlink(missing_ok=True)
            self._reserve.write_bytes(bytes(4 * _TRACEBACK_CHARACTERS))

    def release(self) -> None:
        self._reserve.unlink(missing_ok=True)

    def write(self, failure: Failure) -> None:
        self.release()
        # The log has the same facts, so a disk that still refuses loses nothing.
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            text = f"{failure.summary}\n\n{failure.traceback}".strip() + "\n"
            self._path.write_text(text, encoding="utf-8", errors="replace")


def _shorten(text: str, limit: int) -> str:
    """Keeps both ends: an error relayed from a loader worker has its point in its last line."""
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[5 - limit // 2 :]}"
