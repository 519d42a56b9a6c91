"""Keeps all that a spec's layers tell Hydra, where they spell it in ways that would not merge.

Hydra takes `optimizer=adam` and `optimizer.lr=0.1` side by side, while in YAML `optimizer` is a text or a mapping. And
`model.dim` is one setting to Hydra, whether it is written as one key or inside `model`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from launcher.spec.origins import KeyPath


def clashing(base: Mapping[str, Any], over: Mapping[str, Any]) -> set[str]:
    """The hyperparameters whose mappings must be written as dotted keys before `over` is merged into `base`."""
    return _of_two_kinds(base, over) | _overlapping(base, over)


def _of_two_kinds(base: Mapping[str, Any], over: Mapping[str, Any]) -> set[str]:
    """Names that are a mapping in only one of the two. A null in `over` is meant to clear what is beneath."""
    both = base.keys() & over.keys()
    return {name for name in both if over[name] is not None and _has_keys(base[name]) != _has_keys(over[name])}


def _overlapping(base: Mapping[str, Any], over: Mapping[str, Any]) -> set[str]:
    """Different names under which the two reach one setting, or one inside the other."""
    # The names in `base` that set a path, and those that set something inside it.
    at: dict[KeyPath, set[str]] = defaultdict(set)
    inside: dict[KeyPath, set[str]] = defaultdict(set)
    for name, path in _settings(base):
        at[path].add(name)
        for end in range(1, len(path)):
            inside[path[:end]].add(name)
    found: set[str] = set()
    for name, path in _settings(over):
        if others := inside[path].union(*(at[path[:end]] for end in range(1, len(path) + 1))) - {name}:
            found |= others | {name}
    return found


def _settings(section: Mapping[str, Any]) -> Iterator[tuple[str, KeyPath]]:
    """The name that each value stands under, and its path as Hydra reads it."""
    return ((str(path[0]), tuple(key.split("."))) for key, path, _ in as_dotted(section, section))


def as_dotted(
    section: Mapping[str, Any], names: Collection[str], above: KeyPath = ()
) -> Iterator[tuple[str, KeyPath, Any]]:
    """Each key, where it was written, and its value, with the mappings of those names taken apart."""
    for name, value in section.items():
        path = (*above, name)
        if name in names and _has_keys(value):
            yield from as_dotted(value, value, path)
        else:
            yield ".".join(map(str, path)), path, value


def _has_keys(value: Any) -> bool:
    return isinstance(value, dict) and bool(value)
