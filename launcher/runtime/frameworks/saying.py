"""What the adapters write to the log."""

from __future__ import annotations

import re
import sys
from functools import cache
from typing import Any

from launcher.contract.lines import format_metrics
from launcher.runtime.training.cluster import is_first_rank


@cache
def say_once(line: str) -> None:
    if is_first_rank():
        print(line, flush=True)


def print_metrics(step: int, metrics: dict[str, float]) -> None:
    # One write, because the thread that saves speaks too.
    sys.stdout.write(format_metrics(step, {name: each for name, each in metrics.items() if name != "step"}) + "\n")
    sys.stdout.flush()


def check_version(package: str, version: str, oldest: str, newest: str) -> None:
    found, low, high = (tuple(map(int, re.findall(r"\d+", each)[:2])) for each in (version, oldest, newest))
    if not low <= found <= high:
        say_once(
            f"Warning: {package} {version} is outside the tested range, {oldest} to {newest}. Checkpoints are still "
            "sealed and verified, and a stop still saves. Whether a resume is exact is untested: run `launch drill`."
        )


def replaced(name: str, theirs: Any, ours: Any, reason: str) -> Any:
    if theirs != ours:
        say_once(f"{name} is {ours} in place of the script's {theirs}, {reason}.")
    return ours
