"""All that a host prints: whole, labelled lines with no secret in them."""

from __future__ import annotations

import codecs
import contextlib
import json
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable
from urllib.parse import quote, unquote

from launcher.contract.events import Event, format_event
from launcher.contract.lines import SUPERVISOR_LABEL

MASK = "***"
# Masking anything shorter would garble ordinary numbers and words, and give the value away by doing so.
_SHORTEST_SECRET = 4
_URL_CREDENTIALS = re.compile(r"://([^/@\s]+)@")

_REDRAW_SECONDS = 10.0
_LONGEST_LINE = 60_000  # characters: at four bytes each, still one CloudWatch event
_TORCH_LABEL = re.compile(r"^\[rank\d+\]: ?")  # would repeat ours
_CURSOR_UP = "\x1b[A"
_LINE_END = re.compile(r"(\r?\n|\r(?!\Z))")


class Console:
    def __init__(self) -> None:
        self._secrets: list[str] = []

    def hide(self, secret: str) -> None:
        """Masks a value from now on, with the parts and spellings of it that tools print."""
        parts = {secret, *(line.strip() for line in secret.splitlines())}
        for credentials in _URL_CREDENTIALS.findall(secret):
            password = credentials.partition(":")[2] or credentials
            parts |= {password, unquote(password)}
        with contextlib.suppress(ValueError, AttributeError):
            parts |= {value for value in json.loads(secret).values() if isinstance(value, str)}
        forms = {
            form
            for part in parts
            if len(part) >= _SHORTEST_SECRET
            for form in (part, json.dumps(part)[1:-1], repr(part)[1:-1], quote(part, safe=""))
        }
        self._secrets = sorted({*self._secrets, *forms}, key=len, reverse=True)

    def mask(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, MASK)
        return text

    def say(self, text: str) -> None:
        self.write(SUPERVISOR_LABEL, self.mask(text).splitlines())

    def warn(self, text: str) -> None:
        self.say(f"warning: {text}")

    def event(self, event: Event) -> None:
        self.write(SUPERVISOR_LABEL, [format_event(event)])

    def write(self, label: str, masked_lines: Iterable[str]) -> None:
        try:
            sys.stdout.buffer.write("".join(f"{label}{line}\n" for line in masked_lines).encode(errors="replace"))
            sys.stdout.buffer.flush()
        except OSError:
            # When the reader has gone the ranks must still be stopped in good order. And what stays in the buffer would
            # fail again at exit, which Python turns into exit code 120.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class Stream:
    """Turns the bytes of one pipe into lines. With no label they are only remembered."""

    def __init__(self, console: Console, label: str | None, hides: Callable[[str], bool] = lambda line: False) -> None:
        self.recent: deque[str] = deque(maxlen=60)
        self.fed = False  # since the watchdog last looked
        self._console = console
        self._label, self._hides = label, hides
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._partial = ""
        self._unshown_redraw = ""
        self._next_redraw = 0.0

    def feed(self, data: bytes) -> None:
        self.fed = True
        *pieces, self._partial = _LINE_END.split(self._console.mask(self._partial + self._decoder.decode(data)))
        lines = []
        for text, end in zip(pieces[::2], pieces[1::2], strict=True):
            # Nested progress bars end each redraw with a move up and a new line.
            if end == "\r" or text.endswith(_CURSOR_UP):
                lines += self._redraw(text.replace(_CURSOR_UP, ""))
            else:
                lines.append(text or self._unshown_redraw)
                self._unshown_redraw = ""
        # What stays behind may be the start of a secret whose end has yet to come.
        while len(self._partial) > 2 * _LONGEST_LINE:
            lines.append(self._partial[:_LONGEST_LINE])
            self._partial = self._partial[_LONGEST_LINE:]
        self._emit(lines)

    def flush(self) -> None:
        last = self._partial.rstrip("\r") or self._unshown_redraw
        self._partial = self._unshown_redraw = ""
        self._emit([last] if last else [])

    def _redraw(self, text: str) -> list[str]:
        if not text.strip():
            return []
        if time.monotonic() < self._next_redraw:
            self._unshown_redraw = text
            return []
        self._next_redraw = time.monotonic() + _REDRAW_SECONDS
        self._unshown_redraw = ""
        return [text]

    def _emit(self, lines: list[str]) -> None:
        lines = [_TORCH_LABEL.sub("", line) for line in lines if not self._hides(line)]
        lines = [line[at : at + _LONGEST_LINE] for line in lines for at in range(0, len(line) or 1, _LONGEST_LINE)]
        self.recent.extend(lines)
        if lines and self._label is not None:
            self._console.write(self._label, lines)
