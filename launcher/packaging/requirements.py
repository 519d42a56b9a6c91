"""Finds the local files that a spec's requirements name, and rewrites them for their place in the bundle."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from launcher.contract.record import Project
from launcher.errors import SpecError, UsageError
from launcher.spec.model import JobSpec
from launcher.spec.paths import ProjectFile, is_wheel_path, project_file

_COMMENT = re.compile(r"(^|\s)#.*")
_PATH_OPTION = re.compile(r"(-r|--requirement|-c|--constraint|-f|--find-links|-e|--editable)[ =]*(.+)")
_FILE_URL = re.compile(r"^([\w.-]+\s*@\s*)?file:(//)?")
# What is named, its extras, and a marker or options such as --hash.
_PARTS = re.compile(r"(.*?)(\[[^\]]*\])?(\s*;.*|\s+--.*)?", re.DOTALL)
# conda's `torch=2.9`, and the `<3` that YAML splits off `[torch>=2,<3]`.
_MISWRITTEN = re.compile(r"\w[\w.-]*\s*=[^=]|[<>=!]|~=")
_ARCHIVES = (".whl", ".tar.gz", ".zip")
_OF_OTHER_TOOLS = re.compile(r"(poetry|pdm|pixi|Pipfile)\.lock|Pipfile|setup\.cfg|.*\.(ya?ml|toml)")

# Ships a file or folder, and gives its name in the bundle.
Ship = Callable[[str], str]


@dataclass
class Requirements:
    listed: list[str] = field(default_factory=list)  # from the spec's list
    lines: list[str] = field(default_factory=list)  # for a file: only `pip -r` takes options
    wheels: list[str] = field(default_factory=list)
    project: Project | None = None
    pythons: list[str] = field(default_factory=list)
    installs_source: bool = False  # by a line such as `-e .`


def gather_requirements(spec: JobSpec, ship: Ship) -> Requirements:
    found = Requirements()
    given = spec.requirements
    named = [each for each in map(project_file, [given] if isinstance(given, str) else given or ()) if each]
    if len(named) > 1:
        message = f"names {named[0].path} and {named[1].path}. Keep one, and list another project by its folder."
        raise SpecError([spec.problem("requirements", message)])
    if named:
        _add_project(found, spec, named[0], ship)
    if isinstance(given, str) and named:
        return found
    if not isinstance(given, list):
        file = Path(given or f"{spec.source}/requirements.txt")
        if _OF_OTHER_TOOLS.fullmatch(file.name):
            message = f"pip cannot read {file.name}. Give a pyproject.toml, a uv.lock or an exported requirements file."
            raise SpecError([spec.problem("requirements", message)])
        for folders, line in _file_lines(spec, file, ()) if file.is_file() else ():
            _add(found, spec, folders, line, ship, found.lines)
        return found
    for index, each in enumerate(given):
        if project_file(each):
            continue
        if is_wheel_path(each):
            found.wheels.append(ship(each))
            continue
        for folders, line in _expanded(spec, spec.origins.of(("requirements", index)).folders, each.strip(), ()):
            _add(found, spec, folders, line, ship, found.lines if each.startswith("-") else found.listed)
    return found


def _add_project(found: Requirements, spec: JobSpec, named: ProjectFile, ship: Ship) -> None:
    from launcher.packaging.projects import declared_in

    file = Path(named.path)
    script = Path(spec.source) if spec.runs_module else Path(spec.entrypoint).parent
    try:
        declared = declared_in(file, named.extras, Path(spec.source), script)
    except UsageError as error:
        raise SpecError([spec.problem("requirements", str(error))]) from None
    found.project, found.pythons = declared.project, declared.pythons
    if declared.project:
        ship(
            os.path.normpath(
                f"{spec.source}/{declared.project.folder}/{file.name.replace('uv.lock', 'pyproject.toml')}"
            )
        )
    for line in declared.lines:
        _add(found, spec, [file.parent], line, ship, found.lines)


def _file_lines(spec: JobSpec, file: Path, above: tuple[Path, ...]) -> Iterator[tuple[Sequence[Path], str]]:
    try:
        data = file.read_bytes()
        # PowerShell writes `pip freeze > requirements.txt` as UTF-16.
        text = data.decode(json.detect_encoding(data))
    except (OSError, UnicodeDecodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text. Save it as UTF-8"
        raise SpecError([spec.problem("requirements", f"cannot read {file}: {reason}.")]) from None
    for raw in re.sub(r"\\\r?\n", " ", text).splitlines():
        yield from _expanded(spec, [file.parent], _COMMENT.sub("", raw).strip(), (*above, file.resolve()))


def _expanded(
    spec: JobSpec, folders: Sequence[Path], line: str, above: tuple[Path, ...]
) -> Iterator[tuple[Sequence[Path], str]]:
    """The line, or those of its `-r` file, each with the folders that its paths are relative to."""
    option = _PATH_OPTION.fullmatch(line)
    if option and option[1] in ("-r", "--requirement") and "://" not in _FILE_URL.sub("", option[2]):
        if (inner := Path(_locate(spec, folders, option[2], line)).resolve()) not in above:
            yield from _file_lines(spec, inner, above)
    elif line:
        yield folders, line


def _add(found: Requirements, spec: JobSpec, folders: Sequence[Path], line: str, ship: Ship, plain: list[str]) -> None:
    """A line that names nothing on this machine goes to `plain`."""
    if _MISWRITTEN.match(line):
        advice = "Pin a version with ==, and inside [ ] quote one that has a comma."
        raise SpecError([spec.problem("requirements", f"pip cannot read {line!r}. {advice}")])
    option = _PATH_OPTION.fullmatch(line)
    named, extras, rest = _PARTS.fullmatch(option[2] if option else line).groups("")  # type: ignore[union-attr]
    is_path = option or _FILE_URL.match(named) or named.startswith((".", "/")) or named.endswith(_ARCHIVES)
    if not is_path or "://" in _FILE_URL.sub("", named) or "${" in named:
        plain.append(line)
        return
    name = ship(_locate(spec, folders, named, line))
    found.installs_source |= not name and (not option or option[1] in ("-e", "--editable"))
    # pip alone decides whether a marker holds.
    is_wheel = is_wheel_path(name) and not rest
    if is_wheel:
        found.wheels.append(name)
    if extras or not is_wheel:
        found.lines.append(f"{option[1] + ' ' if option else ''}./{name}{extras}{rest}")


def _locate(spec: JobSpec, folders: Sequence[Path], named: str, line: str) -> str:
    written = unquote(_FILE_URL.sub("", named)) if _FILE_URL.match(named) else named
    candidates = [os.path.abspath(Path(folder, written)) for folder in (*folders, Path(spec.source))]
    path = next(filter(os.path.exists, candidates), None)
    if path is None:
        raise SpecError([spec.problem("requirements", f"{line!r} names {candidates[0]}, which does not exist.")])
    return path
