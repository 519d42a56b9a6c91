"""The sources of a spec's values, and how a later one overrides an earlier one."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from glob import glob
from pathlib import Path
from typing import Any

from launcher.errors import Problem, SpecError
from launcher.spec.document import MAX_BYTES, MAX_DEPTH, parse, scalar
from launcher.spec.explain import closest
from launcher.spec.hydra import as_dotted, clashing, overtaken
from launcher.spec.origins import KeyPath, Origin, Origins

_KEY = r""""[^"]+"|'[^']+'|[^.="'\[\]]+"""
_OVERRIDE = re.compile(rf"((?:{_KEY})(?:\.(?:{_KEY}))*)=(.*)", re.DOTALL)
_INPUT_SOURCES = {"uri", "fsx", "efs"}
# In these sections null is a value, and removes nothing.
VALUES_MAY_BE_NULL = ("hyperparameters", "model_parallel")


@dataclass
class Layer:
    values: dict[str, Any]
    origins: Origins
    problems: list[Problem] = field(default_factory=list)

    @property
    def hyperparameters(self) -> dict[str, Any]:
        return section if isinstance(section := self.values.get("hyperparameters"), dict) else {}

    def with_dotted(self, names: Collection[str]) -> Layer:
        """With those hyperparameters' mappings written as dotted keys."""
        if self.hyperparameters.keys().isdisjoint(names):
            return self
        keys = list(as_dotted(self.hyperparameters, names))
        known = {("hyperparameters", key): self.origins.of(("hyperparameters", *path)) for key, path, _ in keys}
        values = self.values | {"hyperparameters": {key: value for key, _, value in keys}}
        return Layer(values, Origins(self.origins.known | known), self.problems)

    def take_local(self) -> Layer:
        """Removes the `local:` section, and gives it as a layer of its own."""
        section = self.values.pop("local", None)
        if not isinstance(section, dict | None):
            self.problems.append(self.origins.problem(("local",), "must be a mapping of keys to override."))
            section = None
        known = {
            path[1:]: replace(origin, section=("local",))
            for path, origin in self.origins.known.items()
            if path[:1] == ("local",)
        }
        return Layer(section or {}, Origins(known))


def file_layer(path: Path) -> Layer:
    if path.suffix == ".py":
        message = f"this is a script, not a spec. `launch init --from {path}` writes a spec for it."
        raise SpecError([Problem(str(path), "", message)])
    try:
        with path.open("rb") as file:
            document = parse(file.read(MAX_BYTES + 1), str(path))
    except OSError as error:
        message = f"cannot read the spec: {error.strerror}.{spec_meant(path)}"
        raise SpecError([Problem(str(path), "", message)]) from None
    if not isinstance(document.value, dict | None):
        message = "a spec is a YAML mapping, with lines such as `entrypoint: train.py`."
        raise SpecError([Problem(f"{path}:1", "", message)])
    folders = (path.absolute().parent,)
    known = {key: Origin(f"{path}:{line}", folders) for key, line in {(): 1, **document.lines}.items()}
    return Layer(document.value or {}, Origins(known), document.problems)


def spec_meant(path: Path) -> str:
    folder = path if os.path.isdir(path) else path.parent
    specs = sorted(glob("*.y*ml", root_dir=folder))
    meant = specs[0] if folder == path and len(specs) == 1 else closest(path.name, specs)
    return f" Did you mean {folder / meant}?" if meant and folder / meant != path else ""


def override_layer(text: str, folders: tuple[Path, ...]) -> Layer:
    """One `--set key=value`. The value is one scalar, unless it opens with a bracket, a brace or a quote."""
    origins = Origins({(): Origin("--set", folders)})
    override = _OVERRIDE.fullmatch(text)
    keys = [key.strip().strip("\"'") for key in re.findall(_KEY, override[1])] if override else []
    if not override or len(keys) > MAX_DEPTH:
        message = (
            f"{text!r} is not KEY=VALUE, as in resources.instance_count=2. A list is set whole, as in args=[a, b]."
        )
        return Layer({}, origins, [Problem("--set", "", message)])
    value: Any = scalar(override[2]) if override[2] else ""
    if override[2].startswith(("[", "{", '"', "'")):
        try:
            value = parse(override[2], "--set").value
        except SpecError as error:
            return Layer({}, origins, [Problem("--set", override[1], error.problems[0].message)])
    for key in reversed(keys):
        value = {key: value}
    return Layer(value, origins)


def merge(layers: Sequence[Layer]) -> Layer:
    merged = Layer({}, Origins())
    styles = [each.values["argument_style"] for each in layers if "argument_style" in each.values]
    for layer in layers:
        if styles[-1:] == ["hydra"]:
            names = clashing(merged.hyperparameters, layer.hyperparameters)
            merged, layer = merged.with_dotted(names), layer.with_dotted(names)
            for key in overtaken(merged.hyperparameters, layer.hyperparameters):
                del merged.hyperparameters[key]
        _merge(merged.values, layer.values, (), layer.origins, merged.origins)
        merged.problems += layer.problems
    return merged


def _merge(base: dict[str, Any], over: dict[str, Any], path: KeyPath, source: Origins, origins: Origins) -> None:
    for key, value in over.items():
        here = (*path, key)
        if path == ("inputs",):
            if isinstance(value, str) and isinstance(base.get(key), dict) and "uri" in base[key]:
                # The shorthand names only the place, so `mode` and `sharded` stay.
                base[key]["uri"] = value
                origins.known.pop((*here, "uri"), None)
                origins.known[here] = source.of(here)
                continue
            _prepare_input(base, key, value)
        if value is None and not (path and path[0] in VALUES_MAY_BE_NULL):
            base.pop(key, None)
            origins.known = {known: at for known, at in origins.known.items() if known[: len(here)] != here}
        elif isinstance(value, dict):
            if not isinstance(base.get(key), dict):
                base[key] = {}
                origins.known[here] = source.of(here)
            _merge(base[key], value, here, source, origins)
        else:
            if key in base:
                origins.known = {known: at for known, at in origins.known.items() if known[: len(here)] != here}
            base[key] = value
            origins.known[here] = source.of(here)
            if isinstance(value, list):
                origins.known |= {known: at for known, at in source.known.items() if known[: len(here)] == here}


def _prepare_input(inputs: dict[str, Any], name: str, override: Any) -> None:
    """A mapping refines the shorthand beneath it, but one kind of source replaces another."""
    if not isinstance(override, dict):
        return
    if isinstance(inputs.get(name), str):
        inputs[name] = {"uri": inputs[name]}
    if isinstance(inputs.get(name), dict) and (_INPUT_SOURCES & override.keys()) - inputs[name].keys():
        del inputs[name]
