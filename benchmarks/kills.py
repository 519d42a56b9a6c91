"""The share of a job's time that is useful while its host is killed again and again."""

from __future__ import annotations

import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from benchmarks.measure import LAUNCH, REPOSITORY, project, row, run, scratch, stand_in

_STEPS = 7000  # of a quarter of a second
_UPTIME_SECONDS = 600
_TARGET = 0.97
# The jobs run side by side, each so much later than the last that their restarts do not share the cores.
_STAGGER_SECONDS = 20
_NAMES = {"ours": "ours", "torch": "`torch.save`", "dcp": "`dcp.async_save`", "floor": "floor"}


@dataclass(frozen=True)
class TimedRun:
    seconds: float
    attempts: list[list[float]]  # when each of their steps ended

    @classmethod
    def read(cls, seconds: float, trace: Path) -> TimedRun:
        attempts = defaultdict(list)
        for process, end in map(str.split, trace.read_text().splitlines()):
            attempts[process].append(float(end))
        return cls(seconds, list(attempts.values()))

    @property
    def steps(self) -> int:
        return sum(map(len, self.attempts))

    @property
    def step_seconds(self) -> float:
        return sum(ends[-1] - ends[0] for ends in self.attempts) / (self.steps - len(self.attempts))

    def against(self, floor: TimedRun) -> str:
        lost = {
            "slower steps": self.steps * (self.step_seconds - floor.step_seconds),
            "steps done again": (self.steps - floor.steps) * floor.step_seconds,
            "restarts": sum(after[0] - before[-1] - self.step_seconds for before, after in pairwise(self.attempts)),
        }
        lost["start and end"] = self.seconds - floor.seconds - sum(lost.values())
        parts = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in lost.items())
        return f"{floor.seconds / self.seconds:.1%} useful after {len(self.attempts) - 1} kills ({parts})"


def interruptions() -> None:
    script = (REPOSITORY / "benchmarks/kills_rank.py").read_text()
    with scratch() as folder, stand_in() as server:

        def timed_run(turn: int, who: str) -> TimedRun:
            time.sleep(turn * _STAGGER_SECONDS)
            checkpoints = "{sync: direct, every: auto}" if who == "ours" else "{}"
            trace = folder / f"{who}.txt"
            arguments = f"[{who}, '${{checkpoint_dir}}', {_STEPS}, {_UPTIME_SECONDS}, '{trace}']"
            text = f"distribution: none\nspot: true\ncheckpoints: {checkpoints}\nargs: {arguments}"
            job = server.job(run(*LAUNCH, "submit", project(folder / who, text, script)).strip())
            gaps = random.Random(1)
            while who != "floor" and not job.ended:
                deadline = time.monotonic() + gaps.uniform(0.5, 1.5) * _UPTIME_SECONDS
                while job.status == "InProgress" and time.monotonic() < deadline:
                    time.sleep(0.1)
                if job.phase == "Training":
                    job.interrupt(sigterm=False)
            while not job.ended:
                time.sleep(0.1)
            if job.wait() != "Completed":
                raise SystemExit(job.text())
            return TimedRun.read(job.ended - job.created, trace)

        with ThreadPoolExecutor(len(_NAMES)) as pool:
            runs = dict(zip(_NAMES.values(), pool.map(timed_run, range(len(_NAMES)), _NAMES), strict=True))
    seconds = {name: each.seconds for name, each in runs.items()}
    useful = (f"{name} {each.against(runs['floor'])}" for name, each in runs.items() if name != "floor")
    row(f"A run under a kill every {_UPTIME_SECONDS} s, 256 MiB", seconds, round(1 / _TARGET, 3), "; ".join(useful))
