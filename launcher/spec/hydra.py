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
    both = base.keys() & over.keys()
    # A null is meant to clear what is beneath.
    found = {name for name in both if over[name] is not None and _has_keys(base[name]) != _has_keys(over[name])}
    for pair in _overlaps(base, over):
        # Keys with different signs stay two keys anyway, and `+a.b=1` is stricter than `+a={b:1}`.
        found |= set(pair) if _sign(pair[0]) == _sign(pair[1]) else both.intersection(pair)
    return found


def overtaken(base: Mapping[str, Any], over: Mapping[str, Any]) -> set[str]:
    """Keys that `over` sets again, and that another key could undo if they kept their place: Hydra goes in order."""
    return {name for pair in _overlaps(base, over) for name in pair} & base.keys() & over.keys()


def _overlaps(base: Mapping[str, Any], over: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Two different names under which `base` and `over` reach one setting, or one inside the other."""
    # The names in `base` that set a path, and those that set something inside it.
    at: dict[KeyPath, set[str]] = defaultdict(set)
    inside: dict[KeyPath, set[str]] = defaultdict(set)
    for name, path in _settings(base):
        at[path].add(name)
        for end in range(1, len(path)):
            inside[path[:end]].add(name)
    for name, path in _settings(over):
        for other in inside[path].union(*(at[path[:end]] for end in range(1, len(path) + 1))) - {name}:
            yield other, name


def _settings(section: Mapping[str, Any]) -> Iterator[tuple[str, KeyPath]]:
    """The name that each value stands under, and its path as Hydra reads it."""
    for key, (name, *_), value in as_dotted(section, section):
        path = key.removeprefix(_sign(key)).split(".")
        # Such a text may choose a group, which undoes none of the keys in it. So it counts as one more of them.
        yield str(name), (*path, "") if len(path) == 1 and isinstance(value, str) else tuple(path)


def _sign(key: str) -> str:
    return key.removesuffix(key.lstrip("+~"))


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
