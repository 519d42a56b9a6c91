"""Value types that parse their own shorthand and declare it in the schema."""

from __future__ import annotations

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d+(?:\.\d+)?) ?(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?) ?"
_STEPS = re.compile(r"(\d+) ?steps?")


def parse_duration(value: Any) -> Any:
    """Seconds from `90s`, `30m`, `1h30m` or `2d`. A number is already seconds."""
    if not isinstance(value, str):
        return value
    if not re.fullmatch(f"(?:{_PART})+", value.strip()):
        raise ValueError(f"{value!r} is not a duration. Write one like 90s, 30m, 1h30m or 2d.")
    return sum(float(number) * _UNITS[unit[0]] for number, unit in re.findall(_PART, value))


def format_duration(seconds: float) -> str:
    """The two largest units, in the form that `parse_duration` reads."""
    if seconds < 60:
        return f"{seconds:.2g}s"
    parts, rest = [], round(seconds)
    for unit, size in _UNITS.items():
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append(f"{count}{unit}" if count else "")
    return "".join(parts[:2])


def parse_interval(text: str) -> tuple[int | None, float | None]:
    """(steps, None) from `200 steps`, or (None, seconds) from a duration."""
    steps = _STEPS.fullmatch(text.strip())
    return (int(steps[1]), None) if steps else (None, parse_duration(text))


def _check_interval(value: Any) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool):
        raise ValueError(f'{value} could be steps or seconds. Write "{value} steps" or {value}s.')
    if isinstance(value, str):
        try:
            steps, seconds = parse_interval(value)
        except ValueError:
            raise ValueError(f'{value!r} is neither a duration like 5m nor a count like "200 steps".') from None
        if not (steps or seconds):
            raise ValueError("must be more than zero.")
    return value


def _check_regex(pattern: str) -> str:
    try:
        groups = re.compile(pattern).groups
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}.") from None
    if not groups:
        raise ValueError(r"needs a group round the number, as in 'loss=(\S+)'.")
    return pattern


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", name):
        raise ValueError("a variable's name takes letters, digits and underscores, and starts with no digit.")
    return name


Duration = Annotated[
    float, Field(gt=0, allow_inf_nan=False), BeforeValidator(parse_duration, json_schema_input_type=str | float)
]
Interval = Annotated[str, BeforeValidator(_check_interval)]
MetricRegex = Annotated[str, AfterValidator(_check_regex)]
VariableName = Annotated[str, AfterValidator(_check_variable)]
Count = Annotated[int, Field(gt=0)]
Amount = Annotated[float, Field(gt=0, allow_inf_nan=False)]
# The loader hands these over as they were typed, so 2.10 and 007 survive; editors see them as any scalar.
Text = Annotated[str, BeforeValidator(lambda value: value, json_schema_input_type=str | float | bool)]
