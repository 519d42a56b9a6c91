"""Draws a curve in Braille dots, two across and four down in each character."""

import shutil
from itertools import pairwise

from launcher.analysis.points import Curve

_ROWS = 7
_DOTS = ((0x01, 0x08), (0x02, 0x10), (0x04, 0x20), (0x40, 0x80))
_LABEL = 10


def plot(name: str, curve: Curve) -> str:
    columns = max(10, min(shutil.get_terminal_size().columns, 100) - _LABEL - 3)
    points, last = curve.thinned(4 * columns), curve[-1]
    title = f"{name}: {last.value:.6g} at step {last.step:,} ({len(curve):,} point{'s' * (len(curve) != 1)})"
    if len(points) < 2:
        return title
    low, high = min(point.value for point in points), max(point.value for point in points)
    first, end = min(point.step for point in points), max(point.step for point in points)
    spots = [
        (
            (point.step - first) / (end - first or 1) * (2 * columns - 1),
            (high / 2 - point.value / 2) / (high / 2 - low / 2 or 1) * (4 * _ROWS - 1),
        )
        for point in points
    ]
    cells = [[0] * columns for _ in range(_ROWS)]
    for (x0, y0), (x1, y1) in pairwise(spots):
        length = max(1, round(max(abs(x1 - x0), abs(y1 - y0))))
        for share in (index / length for index in range(length + 1)):
            x, y = round(x0 + share * (x1 - x0)), round(y0 + share * (y1 - y0))
            cells[y // 4][x // 2] |= _DOTS[y % 4][x % 2]
    labels = [f"{high:.4g}", *[""] * (_ROWS - 2), f"{low:.4g}"]
    rows = ["".join(chr(0x2800 + cell) if cell else " " for cell in row).rstrip() for row in cells]
    axis = f"{'':{_LABEL + 2}}{first:<{columns // 2},}{end:>{columns - columns // 2},}"
    return "\n".join([title, *(f"{label:>{_LABEL}} │{row}" for label, row in zip(labels, rows, strict=True)), axis])
