"""Makes a spec's paths absolute, and checks that they are there."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from launcher.errors import Problem
from launcher.spec.explain import did_you_mean
from launcher.spec.model import JobSpec
from launcher.spec.origins import KeyPath


def is_wheel_path(requirement: str) -> bool:
    return requirement.endswith(".whl") and "://" not in requirement


class _Finder:
    def __init__(self, spec: JobSpec) -> None:
        self._spec = spec
        self.problems: list[Problem] = []

    def find(self, key: KeyPath, text: str, kind: str = "file or folder") -> str:
        folders = self._spec.origins.of(key).folders
        if not folders:
            # From a job record: it was checked where the job was submitted, and need not exist here.
            return text
        # A typed backslash separates folders wherever the spec was written.
        written = os.path.expanduser(text.replace("\\", "/"))
        candidates = [os.path.abspath(folder / written) for folder in folders]
        path = next(filter(os.path.exists, candidates), candidates[0])
        is_right = {"file": os.path.isfile, "folder": os.path.isdir}.get(kind, os.path.exists)
        if not text or not is_right(path):
            parent, name = os.path.split(path)
            advice = (
                did_you_mean(name, set(os.listdir(parent)) - {name})
                if os.access(parent, os.R_OK | os.X_OK) and os.path.isdir(parent)
                else ""
            )
            self.problems.append(self._spec.problem(key, f"no such {kind}: {path if text else repr(text)}.{advice}"))
        return path

    def wheels(self, key: KeyPath, pattern: str) -> list[str]:
        if "*" in pattern:
            for folder in self._spec.origins.of(key).folders:
                wanted = Path(os.path.abspath(folder / pattern))
                if matches := sorted(wanted.parent.glob(wanted.name)):
                    return list(map(str, matches))
        return [self.find(key, pattern, "file")]


def with_absolute_paths(spec: JobSpec) -> tuple[JobSpec, list[Problem]]:
    finder = _Finder(spec)
    entrypoint = finder.find(("entrypoint",), spec.entrypoint, "file")
    source = finder.find(("source",), spec.source, "folder") if spec.source else os.path.dirname(entrypoint)
    if not entrypoint.endswith((".py", ".sh")):
        finder.problems.append(spec.problem("entrypoint", "must be a .py or a .sh file. Its arguments go under args."))
    elif not finder.problems and not Path(entrypoint).is_relative_to(source):
        finder.problems.append(spec.problem("entrypoint", f"is outside source ({source}), so it would not ship."))

    changes: dict[str, Any] = {"entrypoint": entrypoint, "source": source}
    changes["include"] = [finder.find(("include", index), path) for index, path in enumerate(spec.include)]
    if isinstance(spec.requirements, str):
        changes["requirements"] = finder.find(("requirements",), spec.requirements, "file")
    elif spec.requirements:
        changes["requirements"] = [
            found
            for index, each in enumerate(spec.requirements)
            for found in (finder.wheels(("requirements", index), each) if is_wheel_path(each) else [each])
        ]
    if spec.image.dockerfile:
        dockerfile = finder.find(("image", "dockerfile"), spec.image.dockerfile, "file")
        changes["image"] = spec.image.model_copy(update={"dockerfile": dockerfile})
    changes["inputs"] = {
        name: each.model_copy(update={"uri": finder.find(_uri_key(spec, name), each.uri)})
        if each.uri and each.is_local
        else each
        for name, each in spec.inputs.items()
    }
    return spec.model_copy(update=changes), finder.problems


def _uri_key(spec: JobSpec, channel: str) -> KeyPath:
    spelt_out = ("inputs", channel, "uri")
    return spelt_out if spelt_out in spec.origins.known else spelt_out[:2]
