"""Times whole commands side by side, and prints the results as rows of one table."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from operator import truediv
from pathlib import Path
from typing import Any
from unittest.mock import patch

REPOSITORY = Path(__file__).parents[1]
PEERS = REPOSITORY / ".venv/peers"  # `make bench` installs constraints-bench.txt there
HEADER = "| Work | Floor | launch | Ratio | Target | Peers and notes |\n|---|---|---|---|---|---|"
LAUNCH = [sys.executable, "-m", "launcher"]
# A child's peak memory starts at its parent's, so a small parent stands between.
# The first is for a child that reads its own peak, and the second reads it from outside.
SMALL_PARENT = ["sh", "-c", '"$@"; exit $?', "sh"]
_MEASURING = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(usage.ru_maxrss)
sys.exit(status > 0)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float  # peak resident memory

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB"


def run(*command: object, **options: Any) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(f"{command} exited with {done.returncode}:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def cost_of(*command: object) -> Cost:
    start = time.perf_counter()
    peak = int(run(sys.executable, "-S", "-c", _MEASURING, *command))
    return Cost(time.perf_counter() - start, peak / (1e6 if sys.platform == "darwin" else 1e3))


def python(code: str, *arguments: object) -> list[object]:
    return [sys.executable, "-c", code, *arguments]


def race(commands: Mapping[str, Sequence[object] | Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median seconds. The contenders take turns, so that a change in the machine's load meets them all."""
    seconds: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(rounds):
        for name, command in commands.items():
            start = time.perf_counter()
            command() if callable(command) else run(*command)
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def paired(seconds: Mapping[str, Sequence[float]]) -> dict[str, float]:
    """Median seconds. Each round is held against the floor's in the same round, as the machine's speed drifts."""
    floor = seconds["floor"]
    ratios = {name: statistics.median(map(truediv, times, floor)) for name, times in seconds.items()}
    return {name: ratio * statistics.median(floor) for name, ratio in ratios.items()}


def row(work: str, seconds: Mapping[str, float], target: float, note: str = "") -> None:
    """`seconds` has `ours`, `floor`, and any peers by name."""
    ours, floor = seconds["ours"], seconds["floor"]
    peers = [
        f"{name}: {value:.3g} s ({value / floor:.2f}x)"
        for name, value in seconds.items()
        if name not in ("ours", "floor")
    ]
    verdict = f"{target:g}x" + (", MISSED" if ours / floor > target else "")
    notes = "; ".join(filter(None, [*peers, note]))
    print(f"| {work} | {floor:.3g} s | {ours:.3g} s | **{ours / floor:.2f}x** | {verdict} | {notes} |", flush=True)


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder to work in, with a LAUNCH_HOME of its own."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, LAUNCH_HOME=f"{folder}/home"):
        yield Path(folder)


@contextmanager
def stand_in() -> Iterator[Any]:
    """The tests' SageMaker on loopback, with fake keys for every child process."""
    from tests.support.standin.server import StandIn

    isolated = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    isolated |= {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
    with patch.dict(os.environ, isolated, clear=True), closing(StandIn()) as server, server.in_use():
        yield server


def with_sdk(code: str, *arguments: object) -> list[object]:
    """The SDK has telemetry and fixed endpoints, so it runs opted out and unable to reach beyond loopback."""
    support = REPOSITORY / "tests/support"
    settings = [f"SAGEMAKER_USER_CONFIG_OVERRIDE={support}/sdk_without_telemetry.yaml", f"PYTHONPATH={support}/offline"]
    return ["env", *settings, *python(code, *arguments)]


def project(folder: Path, spec: str = "", script: str = "", files: int = 0) -> Path:
    """A spec with its script, and `files` more of 10 kB each."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(script)
    (folder / ".gitignore").write_text((REPOSITORY / ".gitignore").read_text())
    for index in range(files):
        path = folder / f"package{index // 100}" / f"module{index}.py"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"# {os.urandom(4_950).hex()}\n")
    (folder / "job.yaml").write_text(f"entrypoint: train.py\n{spec}")
    return folder / "job.yaml"
