"""Collects what planning finds wrong with a spec, so that all of it is reported at once."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from launcher.errors import Problem
from launcher.spec.model import JobSpec
from launcher.spec.origins import Key


@dataclass
class Findings:
    spec: JobSpec
    problems: list[Problem] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def refuse(self, key: str | Sequence[Key], message: str) -> None:
        self.problems.append(self.spec.problem(key, message))

    def warn(self, key: str | Sequence[Key], message: str) -> None:
        warning = str(self.spec.problem(key, message))
        if warning not in self.warnings:
            self.warnings.append(warning)
