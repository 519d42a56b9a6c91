"""The errors that users see, each with the exit code that it stands for."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

# `re.compile` also fails on a huge repeat count, on deep nesting, and on flags that exclude each other.
REGEX_ERRORS = (re.error, OverflowError, RecursionError, ValueError)


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    USAGE = 2
    SERVICE = 3
    STOPPED = 4
    NO_SUCH_JOB = 5


class LaunchError(Exception):
    """Its message says what went wrong, where, and what to do next."""

    exit_code = Exit.FAILED


class UsageError(LaunchError):
    """The spec or the command line is wrong."""

    exit_code = Exit.USAGE


class ServiceError(LaunchError):
    """AWS or Docker refused, or could not be reached."""

    exit_code = Exit.SERVICE


class NoSuchJob(LaunchError):
    """No job has that name."""

    exit_code = Exit.NO_SUCH_JOB


@dataclass(frozen=True)
class Problem:
    """One fault in a spec. `where` is `file:line`, or the flag or variable that gave the value."""

    where: str
    key: str
    message: str

    def __str__(self) -> str:
        return ": ".join(part for part in (self.where, self.key, self.message) if part)


class SpecError(UsageError):
    """Every problem of a spec, one to a line."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(dict.fromkeys(problems))
        super().__init__("\n".join(map(str, self.problems)))
