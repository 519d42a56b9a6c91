"""Turns pydantic's errors into sentences with a suggestion."""

from __future__ import annotations

import difflib
import json
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, get_args

from pydantic import BaseModel

from launcher.spec.model import JobSpec
from launcher.spec.origins import KeyPath, dotted

if TYPE_CHECKING:
    from pydantic_core import ErrorDetails

# These say how a file is merged, and are gone from the spec that results.
KEYS_OF_FILES = ("extends", "local")
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "string_type": "text",
    "list_type": "a list, such as [a, b]",
    "dict_type": "a mapping of keys to values",
    "model_type": "a mapping of keys to values",
    "greater_than": "more than 0",
    "finite_number": "a finite number",
}
_BOUNDS = {"greater_than_equal": "at least", "less_than_equal": "at most"}


def closest(word: str, known: Iterable[str]) -> str | None:
    by_folded = {each.casefold(): each for each in known}
    matches = difflib.get_close_matches(word[:100].casefold(), by_folded, n=1, cutoff=0.7)
    return by_folded[matches[0]] if matches else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence with a leading space, or nothing."""
    match = closest(word, known)
    return f" Did you mean {match}?" if match else ""


def section_of(annotation: Any) -> type[BaseModel] | None:
    """The model inside a field's type, through lists, mappings and unions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def keys_beside(path: KeyPath) -> list[str]:
    """The keys that the section holding `path` takes."""
    section: type[BaseModel] = JobSpec
    for key in path[:-1]:
        if key in section.model_fields:
            section = section_of(section.model_fields[str(key)].annotation) or section
    return [*section.model_fields, *(KEYS_OF_FILES if section is JobSpec else ())]


def _all_keys() -> Iterator[tuple[str, ...]]:
    for name, field in JobSpec.model_fields.items():
        yield (name,)
        if name != "inputs" and (section := section_of(field.annotation)):
            yield from ((name, key) for key in section.model_fields)


def explain(error: ErrorDetails, hyperparameters: Iterable[str] = (), *, in_file: bool = True) -> str:
    kind, given, path = error["type"], error["input"], error["loc"]
    if kind == "extra_forbidden":
        return _unknown_key(path, hyperparameters, in_file)
    if kind == "missing":
        return "required. Name the script to run, as in `entrypoint: train.py`."
    if kind == "value_error":
        return str(error["ctx"]["error"])
    if path == ("version",):
        return f"this release reads spec format 1, not {_shown(given)}. Upgrade launch."
    if kind == "literal_error":
        allowed = error["ctx"]["expected"].replace("'", "")
        return f"must be {allowed}, not {_shown(given)}." + did_you_mean(str(given), allowed.replace(",", "").split())
    if kind in _BOUNDS:
        [bound] = error["ctx"].values()
        return f"must be {_BOUNDS[kind]} {bound}, not {_shown(given)}."
    if kind not in _EXPECTED:
        return f"{error['msg']}."
    advice = ""
    if kind in ("model_type", "dict_type"):
        advice = f" Its keys are {', '.join(keys_beside((*path, '')))}." if kind == "model_type" else ""
        advice = " Put a space after each colon." if ":" in str(given) and path != ("image",) else advice
    elif kind in ("int_type", "float_type") and isinstance(given, str):
        advice = " Write plain digits, without quotes, units or separators."
    return f"must be {_EXPECTED[kind]}, not {_shown(given)}.{advice}"


def _unknown_key(path: KeyPath, hyperparameters: Iterable[str], in_file: bool) -> str:
    key = str(path[-1])
    if ":" in key:
        return "unknown key. Put a space after the colon."
    if key == "extends":
        return "works only at the top of a spec's file."
    others = [*(("hyperparameters", name) for name in hyperparameters), *_all_keys()]
    elsewhere = next((dotted(other) for other in others if key in (other[-1], ".".join(other))), None)
    if elsewhere:
        return f"unknown key. Did you mean {elsewhere}?" + " Check the indentation." * in_file
    known = keys_beside(path)
    return "unknown key." + (did_you_mean(key, known) or f" The keys here are {', '.join(known)}.")


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."
