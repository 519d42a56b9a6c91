"""The `${...}` syntax, shared by the client's substitutions and the container's."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from launcher.contract.scaling import KEYS as SCALING_KEYS

CHANNEL_PREFIX = "channel:"
CONTAINER_NAMES = (
    "model_dir",
    "checkpoint_dir",
    "hosts",
    "host_rank",
    "world_size",
    *(f"scaling.{key}" for key in (*SCALING_KEYS, "base_lr", "base_batch", "rule")),
)

_TOKEN = re.compile(r"\$\$\{|\$\{([^{}]*)\}")


def names_in(text: str) -> list[str]:
    return [token[1] for token in _TOKEN.finditer(text) if token[1] is not None]


def escape(text: str) -> str:
    return text.replace("${", "$${")


def rename(text: str, new_names: dict[str, str]) -> str:
    """Puts other placeholders in the place of some."""
    return _TOKEN.sub(lambda token: f"${{{new_names[token[1]]}}}" if token[1] in new_names else token[0], text)


def substitute(text: str, lookup: Callable[[str], Any], *, final: bool) -> Any:
    """Replaces each `${name}` for which `lookup` gives a value other than None.

    A text that is one placeholder alone takes the value's own type. The final pass turns `$${` into `${`; earlier
    passes keep it, and escape what they put in, so that no value is ever substituted twice.
    """

    def value_of(token: re.Match[str]) -> Any:
        if token[1] is None:
            return "${" if final else token[0]
        value = lookup(token[1])
        if value is None:
            return token[0]
        return escape(value) if isinstance(value, str) and not final else value

    whole = _TOKEN.fullmatch(text)
    return value_of(whole) if whole else _TOKEN.sub(lambda token: str(value_of(token)), text)


def unescaped(value: Any) -> Any:
    """A copy in which each text has `${` for `$${`, and its placeholders as they are."""
    return map_leaves(value, lambda _, text: substitute(text, lambda name: None, final=True))


def map_leaves(value: Any, change: Callable[[Any, str], Any], path: tuple[str | int, ...] = ()) -> Any:
    """A copy with `change` applied to every text, which is told its key."""
    if isinstance(value, dict):
        return {key: map_leaves(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_leaves(item, change, (*path, index)) for index, item in enumerate(value)]
    return change(path, value) if isinstance(value, str) else value
