"""Each metric's points over a run, kept on disk so that any number of them fits."""

import math
import re
import struct
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from tempfile import SpooledTemporaryFile
from typing import NamedTuple

from launcher.contract.lines import split_label
from launcher.jobs.logs import LogLine
from launcher.jobs.metrics import MetricReader

_ROW = struct.Struct("ddd")
_ROWS_AT_ONCE = 8192
# Not `sec/step: 2` or `step 0.35`, which are times.
_STEP_IN_TEXT = re.compile(r"(?:(?<![\w/])|global_)step['\"]?[ =:]+(\d{1,15})\b(?!\.\d)", re.IGNORECASE)


class Point(NamedTuple):
    step: int
    time: float
    value: float


class Curve:
    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(max_size=256 * 1024)  # noqa: SIM115 (it lives as long as the curve)
        self._count = 0
        self.last_step = 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Point:
        return _point(*self._rows(index % self._count, 1)[0])

    def __iter__(self) -> Iterator[Point]:
        for start in range(0, self._count, _ROWS_AT_ONCE):
            yield from (_point(*row) for row in self._rows(start, min(_ROWS_AT_ONCE, self._count - start)))

    def _rows(self, start: int, count: int) -> list[tuple[float, float, float]]:
        self._file.seek(start * _ROW.size)
        rows = list(_ROW.iter_unpack(self._file.read(count * _ROW.size)))
        self._file.seek(self._count * _ROW.size)
        return rows

    def append(self, step: int, time: float, value: float) -> None:
        self._file.write(_ROW.pack(step, time, value))
        self._count += 1
        self.last_step = step

    def rewind(self, step: int) -> None:
        """Forgets the points from `step` on, which are about to be done again."""
        self._count = bisect_left(self, step, key=lambda point: point.step)
        self.last_step = self[-1].step if self._count else 0
        self._file.seek(self._count * _ROW.size)

    def thinned(self, most: int) -> list[Point]:
        """At most about that many finite points. Each stretch keeps its lowest and highest, so a spike stays."""
        stretch = max(1, math.ceil(2 * self._count / most)) if self._count > most else 1
        kept = {0, self._count - 1}
        for start in range(0, self._count, stretch):
            end = min(start + stretch, self._count)
            extremes = []
            for offset in range(start, end, _ROWS_AT_ONCE):
                rows = enumerate(self._rows(offset, min(_ROWS_AT_ONCE, end - offset)), offset)
                finite = [(row[2], index) for index, row in rows if math.isfinite(row[2])]
                extremes += [min(finite), max(finite)] if finite else []
            kept |= {min(extremes)[1], max(extremes)[1]} if extremes else set()
        return [point for point in map(self.__getitem__, sorted(kept)) if math.isfinite(point.value)]


def _point(step: float, time: float, value: float) -> Point:
    return Point(int(step), time, value)


class Curves:
    """Fed a run's log in order. A step that is done again after an interruption keeps only its later value."""

    def __init__(self) -> None:
        self.by_name: dict[str, Curve] = {}
        self._reader = MetricReader({})
        # Who prints each metric in this attempt. A script may print it on every rank, and it counts once.
        self._speakers: dict[str, tuple[str, int | None]] = {}
        # For metrics whose printed step starts again with each epoch: what makes it count on.
        self._offsets: dict[str, int] = {}

    def start_job(self, regexes: Mapping[str, str]) -> None:
        self._reader = MetricReader(regexes)
        self.start_attempt()

    def start_attempt(self) -> None:
        self._speakers = {}

    def add(self, line: LogLine) -> None:
        step, values = self._reader.read(line.text)
        if not values:
            return
        said = _STEP_IN_TEXT.search(line.text) if step is None else None
        step = int(said[1]) if said else step
        speaker = (line.host, split_label(line.text)[0])
        for name, value in values.items():
            if name not in self._speakers:
                self._speakers[name] = speaker
                curve = self.by_name.setdefault(name, Curve())
                if step is not None and name not in self._offsets:
                    curve.rewind(step)
            if self._speakers[name] == speaker:
                curve = self.by_name[name]
                place = len(curve) if step is None else step + self._offsets.get(name, 0)
                if said and step is not None and place < curve.last_step:
                    self._offsets[name] = curve.last_step + (step == 0)
                    place = step + self._offsets[name]
                curve.append(place, line.time, value)
