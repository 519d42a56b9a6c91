"""A file, its `local:` section and `--set` to a JobSpec, with every problem found in one pass."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from launcher.contract.placeholders import map_leaves
from launcher.errors import Problem, SpecError, UsageError
from launcher.spec.bases import default_layers, file_layers
from launcher.spec.code import CODE_KEYS
from launcher.spec.document import Unquoted
from launcher.spec.explain import KEYS_OF_FILES, closest, explain, keys_beside
from launcher.spec.layers import Layer, merge, override_layer
from launcher.spec.model import JobSpec
from launcher.spec.origins import KeyPath, Origin, Origins
from launcher.spec.paths import with_absolute_paths
from launcher.spec.substitute import placeholder_problems, placeholders, with_environment

Check = Callable[[JobSpec], Sequence[Problem]]

# Under these keys a scalar is the text that was typed: 2.10, 007 and True stay as they are.
_TEXT_SECTIONS = (
    "name",
    "entrypoint",
    "source",
    "include",
    "requirements",
    "image",
    "args",
    "env",
    "secrets",
    "metrics",
    "notify",
)
_TYPED_AWS_KEYS = ("network_isolation", "request")
_TYPED_INPUT_KEYS = ("sharded", "writable", "manifest", "unpack")


def load_spec(
    path: str | Path, overrides: Sequence[str] = (), *, local: bool = False, check: Check | None = None
) -> JobSpec:
    """Raises SpecError with all that is wrong. `check` adds its own problems to the same report."""
    path = Path(path)
    files = file_layers(path)
    base = [*default_layers(), *files]
    local_sections = [layer.take_local() for layer in base]
    sets = _set_layers(overrides, path)
    local_sections += [layer.take_local() for layer in sets]

    merged = merge([*base, *(local_sections if local else []), *sets])
    merged.values.setdefault("name", path.stem)
    merged.origins.known[()] = files[-1].origins.of(())
    if local:
        _drop_cloud_lookups(merged.values)
    else:
        merged.problems += _unknown_keys(merge(local_sections))
    return _validated(merged, local, check)


def respec(stored: dict[str, Any] | JobSpec, overrides: Sequence[str] = ()) -> JobSpec:
    """A job record's spec, or a loaded one, with `--set` applied. Its own paths need not exist."""
    if isinstance(stored, JobSpec):
        base, local = Layer(stored.to_dict(), stored.origins), stored.for_local
    else:
        base, local = Layer(deepcopy(stored), Origins({(): Origin("the job's spec")})), False
    return _validated(merge([base, *_set_layers(overrides)]), local, None)


def respec_with_code(stored: dict[str, Any], path: str | Path, overrides: Sequence[str], *, local: bool) -> JobSpec:
    """A job record's spec with the keys of the code from a file, whose other values need not be valid here."""
    path = Path(path)
    layers = [*default_layers(), *file_layers(path)]
    local_sections = [layer.take_local() for layer in layers]
    written = merge([*layers, *(local_sections if local else [])])
    # A misspelt `requirements` must not pass for a spec that has none.
    problems = [*written.problems, *_unknown_keys(written)]
    code = Layer({key: written.values[key] for key in CODE_KEYS if key in written.values}, written.origins, problems)
    kept = {key: deepcopy(value) for key, value in stored.items() if key not in CODE_KEYS}
    base = [Layer(kept, Origins({(): Origin("the job's spec")})), code]
    merged = merge([*base, *_set_layers(overrides, path)])
    merged.origins.known[()] = layers[-1].origins.of(())
    return _validated(merged, local, None)


def _set_layers(overrides: Sequence[str], spec: Path | None = None) -> list[Layer]:
    if isinstance(overrides, str | Mapping):
        raise UsageError(f'overrides must be a list such as ["scaling.base_lr=0.1"], not {overrides!r}.')
    # A path on the command line is relative to where it was typed; failing that, to the spec like any other.
    beside_spec = (spec.absolute().parent,) if spec else ()
    return [override_layer(text, (Path.cwd(), *beside_spec)) for text in overrides]


def _validated(merged: Layer, local: bool, check: Check | None) -> JobSpec:
    values = with_environment(merged.values)
    problems = [*merged.problems, *placeholder_problems(values, merged.origins)]
    values = map_leaves(values, _typed)

    hyperparameters = list(given) if isinstance(given := values.get("hyperparameters"), dict) else []
    spec, lost = None, set[str]()
    # Each round repairs or removes what was wrong, so that the checks below still see the rest.
    for _ in range(4):
        try:
            spec = JobSpec.model_validate(values)
            break
        except ValidationError as invalid:
            errors = invalid.errors()
        for error in errors:
            path = tuple(key for key in error["loc"] if key != "[key]")
            in_file = merged.origins.of(path).where != "--set"
            problem = merged.origins.problem(path, explain(error, hyperparameters, in_file=in_file))
            renamed = error["type"] == "extra_forbidden" and _rename(values, path, merged.origins)
            is_knock_on = path[0] in lost or (error["type"] == "missing" and path[0] in values)
            if not is_knock_on and all(problem.key != other.key for other in problems):
                problems.append(problem)
            if not renamed and error["type"] != "missing":
                _remove(values, path)
        lost |= {str(error["loc"][0]) for error in errors if error["type"] != "extra_forbidden"} - {"entrypoint"}
        if "entrypoint" not in values:
            values["entrypoint"] = "unknown.py"
            merged.origins.known[("entrypoint",)] = Origin("")

    if spec:
        spec, missing = with_absolute_paths(spec.loaded_from(merged.origins, local=local))
        # Without the real cluster, what the scaling checks say would be about the default one.
        doubtful = lost | ({"scaling", "spot", "distribution"} if "resources" in lost else set())
        found = [*missing, *(each for each in (check(spec) if check else ()) if each.key.split(".")[0] not in doubtful)]
        reported = {problem.key for problem in problems}
        problems += [problem for problem in found if problem.key not in reported]
    if problems or not spec:
        raise SpecError(sorted(problems, key=_by_place))
    return spec


def _typed(path: KeyPath, text: str) -> Any:
    is_text = (
        path[0] in _TEXT_SECTIONS
        or (path[0] == "aws" and path[1:2] and path[1] not in _TYPED_AWS_KEYS)
        or (path[0] == "inputs" and not (len(path) == 3 and path[2] in _TYPED_INPUT_KEYS))
    )
    return text.typed() if isinstance(text, Unquoted) and not is_text else str(text)


def _holder(values: Any, path: KeyPath) -> tuple[dict[str, Any], str]:
    """The deepest mapping on the way to `path`, and the key in it."""
    holder, name = values, str(path[0])
    for key in path:
        if isinstance(values, dict) and key in values:
            holder, name, values = values, str(key), values[key]
        elif isinstance(values, list) and isinstance(key, int):
            values = values[key]
    return holder, name


def _remove(values: dict[str, Any], path: KeyPath) -> None:
    holder, name = _holder(values, path)
    if name in path[-2:]:
        holder.pop(name, None)


def _rename(values: dict[str, Any], path: KeyPath, origins: Origins) -> bool:
    holder, name = _holder(values, path)
    meant = closest(name, set(keys_beside(path)) - set(KEYS_OF_FILES))
    if not meant or meant in holder or name != path[-1]:
        return False
    holder[meant] = holder.pop(name)
    size = len(path)
    origins.known |= {(*path[:-1], meant, *key[size:]): at for key, at in origins.known.items() if key[:size] == path}
    return True


def _unknown_keys(section: Layer) -> list[Problem]:
    """A typing mistake under `local:` is reported by every command, although its values are not used."""
    try:
        JobSpec.model_validate(map_leaves(section.values, _typed))
    except ValidationError as invalid:
        unknown = [error for error in invalid.errors() if error["type"] == "extra_forbidden"]
        return [section.origins.problem(error["loc"], explain(error)) for error in unknown]
    return []


def _drop_cloud_lookups(values: dict[str, Any]) -> None:
    """A local run needs no account, so it looks nothing up for settings that only SageMaker acts on."""
    for path, name in placeholders(with_environment(values)):
        is_cloud_only = path[:2] == ("checkpoints", "uri") or (path[0] == "aws" and len(path) > 1)
        if is_cloud_only and not (path[1] == "bucket" and name.startswith("secret:")):
            values[str(path[0])].pop(path[1], None)


def _by_place(problem: Problem) -> tuple[str, int]:
    file, _, line = problem.where.rpartition(":")
    return (file, int(line)) if line.isdigit() else (f"~{problem.where}", 0)
