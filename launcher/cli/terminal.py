"""Writes to the terminal. Text from specs and jobs is never read as markup or as escapes."""

import json
import logging
import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TextIO


def _plain(text: str) -> str:
    from launcher.jobs.logs import harmless

    return harmless(text)


@contextmanager
def while_read(stream: TextIO) -> Iterator[None]:
    """Leaves the block once a reader such as `head` has what it wanted. The command keeps its own exit code."""
    try:
        yield
    except BrokenPipeError:
        # Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def show(text: str = "") -> None:
    """A command's result, on stdout."""
    with while_read(sys.stdout):
        print(_plain(text), flush=True)


def say(text: str) -> None:
    """Progress, a warning or an error, on stderr."""
    with while_read(sys.stderr):
        print(_plain(text), file=sys.stderr, flush=True)


def show_json(document: Any) -> None:
    with while_read(sys.stdout):
        print(json.dumps(_finite(document), indent=2), flush=True)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def table(rows: Iterable[Sequence[object]]) -> str:
    """Aligned columns that are never cut or wrapped, so that a job's name can be copied or piped."""
    from rich.cells import cell_len

    cells = [["-" if cell is None else _plain(str(cell)).replace("\n", " ") for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = ([cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)] for row in cells)
    return "\n".join("  ".join(row).rstrip() for row in padded)


class NoticeHandler(logging.Handler):
    """Shows what the layers below log under `launcher`: info as it is, and warnings marked."""

    def emit(self, record: logging.LogRecord) -> None:
        # A terminal that has gone must not keep a local job from saving.
        with suppress(OSError):
            say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())
