"""A local job's log: time, host and text, separated by tabs, one line each, in time order."""

import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from launcher.jobs.logs import LogLine

_BLOCK_BYTES = 2**16
_FOLLOW_SECONDS = 0.1


class LogWriter:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._newest = 0.0

    def write(self, host: str, texts: list[bytes]) -> list[LogLine]:
        # Readers rely on the order, even when the clock is set back.
        self._newest = max(self._newest, round(time.time(), 3))
        lines = [LogLine(self._newest, host, text.decode(errors="replace")) for text in texts]
        self._file.write("".join(f"{line.time:.3f}\t{host}\t{line.text}\n" for line in lines).encode())
        self._file.flush()
        return lines


def read_log(path: Path, may_grow: Callable[[], bool]) -> Iterator[LogLine]:
    """Every whole line, waiting for more for as long as `may_grow` says so."""
    with path.open("rb") as file:
        while True:
            # Asked first, so that the last lines of a job that ends meanwhile are not missed.
            growing = may_grow()
            for row in file:
                if not row.endswith(b"\n"):
                    file.seek(-len(row), os.SEEK_CUR)
                    break
                yield _parse(row[:-1])
            if not growing:
                return
            time.sleep(_FOLLOW_SECONDS)


def read_log_backwards(path: Path) -> Iterator[LogLine]:
    rows = _rows_backwards(path)
    next(rows)  # what follows the last line end is empty, or still being written
    return map(_parse, rows)


def _rows_backwards(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        end, head = file.seek(0, os.SEEK_END), b""
        while end:
            start = file.seek(max(0, end - _BLOCK_BYTES))
            head, *rows = (file.read(end - start) + head).split(b"\n")
            yield from reversed(rows)
            end = start
        yield head


def _parse(row: bytes) -> LogLine:
    when, host, text = row.decode().split("\t", 2)
    return LogLine(float(when), host, text)
