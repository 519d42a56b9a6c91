"""Finds the local files that a spec's requirements name, and rewrites them for their place in the bundle."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from launcher.errors import SpecError
from launcher.spec.model import JobSpec
from launcher.spec.paths import is_wheel_path

_COMMENT = re.compile(r"(^|\s)#.*")
_PATH_OPTION = re.compile(r"(-r|--requirement|-c|--constraint|-f|--find-links|-e|--editable)[ =]*(.+)")
_FILE_URL = re.compile(r"^([\w.-]+\s*@\s*)?file:(//)?")

# Ships a file or folder, and gives its name in the bundle.
Ship = Callable[[str], str]


@dataclass
class Requirements:
    listed: list[str] = field(default_factory=list)  # from the spec's list
    lines: list[str] = field(default_factory=list)  # from a file, whose options only `pip -r` takes
    wheels: list[str] = field(default_factory=list)


def gather_requirements(spec: JobSpec, ship: Ship) -> Requirements:
    found = Requirements()
    if isinstance(spec.requirements, list):
        found.wheels = [ship(each) for each in spec.requirements if is_wheel_path(each)]
        found.listed = [each for each in spec.requirements if not is_wheel_path(each)]
        return found
    file = Path(spec.requirements or f"{spec.source}/requirements.txt")
    if file.is_file():
        for folder, line in _lines(spec, file, ()):
            _add(found, spec, folder, line, ship)
    return found


def _lines(spec: JobSpec, file: Path, above: tuple[Path, ...]) -> Iterator[tuple[Path, str]]:
    """Each line with its file's folder, those of `-r` files included."""
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text. Save it as UTF-8"
        raise SpecError([spec.problem("requirements", f"cannot read {file}: {reason}.")]) from None
    for raw in text.replace("\\\n", " ").splitlines():
        line = _COMMENT.sub("", raw).strip()
        option = _PATH_OPTION.fullmatch(line)
        if option and option[1] in ("-r", "--requirement") and "://" not in line:
            if (inner := (file.parent / option[2]).resolve()) not in (*above, file.resolve()):
                yield from _lines(spec, inner, (*above, file.resolve()))
        elif line:
            yield file.parent, line


def _add(found: Requirements, spec: JobSpec, folder: Path, line: str, ship: Ship) -> None:
    option = _PATH_OPTION.fullmatch(line)
    target = _FILE_URL.sub("", option[2] if option else line)
    if "://" in target or not (option or is_wheel_path(target) or target.startswith((".", "/"))):
        found.lines.append(line)
        return
    written, extras = re.fullmatch(r"(.*?)(\[[^\]]*\])?", target).groups("")  # type: ignore[union-attr]
    candidates = [os.path.abspath(Path(base, written)) for base in (folder, spec.source)]
    path = next(filter(os.path.exists, candidates), None)
    if path is None:
        raise SpecError([spec.problem("requirements", f"{line!r} names {candidates[0]}, which does not exist.")])
    if is_wheel_path(path):
        found.wheels.append(ship(path))
    else:
        found.lines.append(f"{option[1] + ' ' if option else ''}./{ship(path)}{extras}")
