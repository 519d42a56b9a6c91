"""Keeps all that a spec's layers tell Hydra, where they spell it in ways that would not merge.

Hydra takes `optimizer=adam` and `optimizer.lr=0.1` side by side, while in YAML `optimizer` is a text or a mapping. And
`model.dim` is one setting to Hydra, whether it is written as one key or inside `model`.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from launcher.spec.origins import KeyPath


def clashing(sections: Iterable[Mapping[str, Any]]) -> set[str]:
    """Of the layers' hyperparameters, those whose mappings must be written as dotted keys before they are merged."""
    found: set[str] = set()
    is_mapping: dict[str, bool] = {}
    # The names of earlier layers that set a path, and those that set something inside it.
    at: dict[KeyPath, set[str]] = defaultdict(set)
    inside: dict[KeyPath, set[str]] = defaultdict(set)
    for section in sections:
        for name, value in section.items():
            # A null is meant to clear what is beneath.
            if is_mapping.get(name) is (not _has_keys(value)) and value is not None:
                found.add(name)
            is_mapping[name] = _has_keys(value)
        paths = [(str(path[0]), tuple(key.split("."))) for key, path, _ in as_dotted(section, section)]
        for name, path in paths:
            if others := inside[path].union(*(at[path[:end]] for end in range(1, len(path) + 1))) - {name}:
                found |= others | {name}
        for name, path in paths:
            at[path].add(name)
            for end in range(1, len(path)):
                inside[path[:end]].add(name)
    return found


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
