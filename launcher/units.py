"""Lengths of time, sizes and sums of money, as specs and messages write them."""

import re

# Beyond any use, and small enough that the product of a few such numbers is still finite.
LARGEST_IN_SPEC = 1e100
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?) ?(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?) ?"


def dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"


def format_size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


def parse_duration(text: str) -> float:
    """Seconds from `90s`, `30m`, `1h30m` or `2d`."""
    if not re.fullmatch(f"(?:{_PART})+", text.strip()):
        raise ValueError(f"{text!r} is not a duration. Write one like 90s, 30m, 1h30m or 2d.")
    seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_PART, text))
    if seconds > LARGEST_IN_SPEC:
        raise ValueError(f"must be at most {LARGEST_IN_SPEC:g} seconds.")
    return seconds


def format_duration(seconds: float) -> str:
    """The two largest units, in the form that `parse_duration` reads."""
    if seconds < 60:
        return f"{seconds:.2g}s"
    parts: list[str] = []
    rest = round(seconds)
    for unit, size in _UNITS.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])
