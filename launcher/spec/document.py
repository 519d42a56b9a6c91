"""Reads YAML into plain data, keeping each key's line and each scalar's text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import yaml

from launcher.errors import Problem, SpecError
from launcher.spec.origins import KeyPath, dotted

MAX_BYTES = 1_000_000
MAX_VALUES = 20_000
MAX_DEPTH = 32

_BACKSLASHES = "Put a value with backslashes in single quotes."
_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?[0-9]{1,100}|(0o[0-7]{1,100}|0x[0-9a-fA-F]{1,100})")
_FLOAT = re.compile(r"[-+]?(\.[0-9]+|[0-9]{1,100}(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NO_BREAK_SPACE = re.compile(r"(^-?|:)\xa0|\xa0$")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")


class Unquoted(str):
    """A scalar as it was typed. Whether `2.10` is a number or a version depends on the key that it ends up under."""

    def typed(self) -> Any:
        """Its value under YAML 1.2, where `3e-4` is a float and `no` is a word."""
        word = self.lower()
        if word in _WORDS and self in (word, word.title(), word.upper()):
            return _WORDS[word]
        if integer := _INTEGER.fullmatch(self):
            return int(self, 0 if integer[1] else 10)
        if _FLOAT.fullmatch(self):
            return float(self)
        return float(self.replace(".", "")) if _NOT_FINITE.fullmatch(self) else str(self)


def scalar(text: str) -> Unquoted | None:
    return None if Unquoted(text).typed() is None else Unquoted(text)


@dataclass
class Document:
    value: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def parse(source: bytes | str, name: str) -> Document:
    """Raises SpecError where the text is not YAML, or is past a limit."""
    if len(source) > MAX_BYTES:
        raise SpecError([Problem(name, "", "a spec may be at most 1 MB. Pass bulk data as an input channel.")])
    try:
        return _Builder(yaml.parse(source, Loader=yaml.SafeLoader), name).build()
    except yaml.reader.ReaderError as error:
        line = source[: error.position].count(b"\n" if isinstance(source, bytes) else "\n") + 1  # type: ignore[arg-type]
        message = f"not UTF-8 text ({error.reason}). Save the file as UTF-8."
        raise SpecError([Problem(f"{name}:{line}", "", message)]) from None
    except yaml.MarkedYAMLError as error:
        raise SpecError([_syntax_problem(error, name)]) from None
    except (ValueError, OverflowError):
        # PyYAML passes the digits of a \U escape to chr() unchecked.
        raise SpecError([Problem(name, "", f"a \\U escape names no character. {_BACKSLASHES}")]) from None


def _syntax_problem(error: yaml.MarkedYAMLError, name: str) -> Problem:
    mark = error.problem_mark
    assert mark is not None
    snippet = (mark.get_snippet(indent=0, max_length=200) or "").split("\n")[0]
    advice = "Check the indentation, and quote a value that has : # [ ] { or } in it."
    if "\\t" in (error.problem or ""):
        advice = "YAML takes spaces, not tabs."
    elif snippet.startswith("```"):
        advice = "Remove the Markdown fence."
    elif ":\xa0" in (mark.buffer or ""):
        advice = "A colon above is followed by a non-breaking space, as text copied from a page can be. Retype it."
    elif "${" in snippet:
        advice = "Inside [ ] or { }, a value with ${...} needs quotes."
    elif "escape" in (error.problem or ""):
        advice = _BACKSLASHES
    opened = error.context_mark
    context = f" {error.context} from line {opened.line + 1}" if opened and opened.line != mark.line else ""
    return Problem(f"{name}:{mark.line + 1}", "", f"not valid YAML: {error.problem}{context}. {advice}")


class _Builder:
    """Builds from the parser's events, so that nesting and aliases are refused before they grow."""

    def __init__(self, events: Iterator[yaml.Event], name: str) -> None:
        self._events = map(self._without_no_break_spaces, events)
        self._name = name
        self._anchors: dict[str, Any] = {}
        self._document = Document()
        self._line = 1
        self._values = 0
        self._characters = 0

    def build(self) -> Document:
        for event in self._events:
            if isinstance(event, yaml.DocumentStartEvent):
                line = self._start_line(event)
                value = self._value(next(self._events), ())
                if value is not None and self._document.value is not None:
                    self._line = line
                    raise self._refusal("a second YAML document starts here. A spec is one document: remove the ---.")
                self._document.value = self._document.value if value is None else value
        return self._document

    @staticmethod
    def _start_line(event: yaml.Event) -> int:
        return event.start_mark.line + 1 if event.start_mark else 1

    def _without_no_break_spaces(self, event: yaml.Event) -> yaml.Event:
        """YAML takes one for a letter, so where it stands for a space it changes the meaning unseen."""
        if isinstance(event, yaml.ScalarEvent) and not event.style and _NO_BREAK_SPACE.search(event.value):
            self._line = self._start_line(event)
            raise self._refusal("this line has a non-breaking space, as text copied from a page can. Retype it.")
        return event

    def _refusal(self, message: str) -> SpecError:
        return SpecError([Problem(f"{self._name}:{self._line}", "", message)])

    def _count(self, depth: int, text: str = "") -> None:
        self._values += 1
        self._characters += len(text)
        if depth > MAX_DEPTH:
            raise self._refusal(f"nested more than {MAX_DEPTH} levels deep.")
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise self._refusal(
                f"too large: with its aliases expanded, a spec may hold {MAX_VALUES:,} values and 1 MB."
            )

    def _value(self, event: Any, path: KeyPath) -> Any:
        self._line = self._start_line(event)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._refusal(f"*{event.anchor} has no finished anchor above it. Quote it if it is text.")
            return self._copy(self._anchors[event.anchor], len(path))
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise self._refusal(f"the YAML tag {event.tag} is not supported. Quote the value if it is text.")
        self._count(len(path), getattr(event, "value", ""))
        value: Any
        if isinstance(event, yaml.ScalarEvent):
            if "\0" in event.value:
                raise self._refusal(f"\\0 is a NUL, which no path, argument or variable can hold. {_BACKSLASHES}")
            value = event.value if event.style or event.tag else scalar(event.value)
        else:
            value = self._sequence(path) if isinstance(event, yaml.SequenceStartEvent) else self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = value
        return value

    def _copy(self, value: Any, depth: int) -> Any:
        self._count(depth, value if isinstance(value, str) else "")
        if isinstance(value, dict):
            return {self._copy(key, depth): self._copy(item, depth + 1) for key, item in value.items()}
        return [self._copy(item, depth + 1) for item in value] if isinstance(value, list) else value

    def _sequence(self, path: KeyPath) -> list[Any]:
        items: list[Any] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._document.lines[(*path, len(items))] = self._start_line(event)
            items.append(self._value(event, (*path, len(items))))
        return items

    def _mapping(self, path: KeyPath) -> dict[str, Any]:
        items: dict[str, Any] = {}
        own: dict[str, int] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            line = self._line = self._start_line(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise self._refusal("a key must be plain text. Quote a value that starts with { or [.")
            key = event.value
            value = self._value(next(self._events), (*path, key))
            if key == "<<" and not event.style:
                for merged in value if isinstance(value, list) else [value]:
                    if not isinstance(merged, dict):
                        raise self._refusal("<< merges mappings only.")
                    items |= {name: item for name, item in merged.items() if name not in items}
                continue
            if key in own:
                message = f"set twice; also on line {own[key]}. Keep one."
                self._document.problems.append(Problem(f"{self._name}:{line}", dotted((*path, key)), message))
            own[key] = self._document.lines[(*path, key)] = line
            items[key] = value
        return items
