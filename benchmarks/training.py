"""The time that launch adds in every step."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.measure import REPOSITORY, SMALL_PARENT, row, run, scratch
from launcher.contract.layout import ROOT_VARIABLE


def with_checkpoints(*command: object) -> Any:
    """Runs a script on the runtime, with a checkpoint folder, and gives the JSON that it prints as its result."""
    return result_in(output_with_checkpoints(*command))


def output_with_checkpoints(*command: object) -> str:
    with scratch() as folder:
        return in_folder(folder, *command)


def in_folder(folder: Path, *command: object) -> str:
    # launch need not be installed.
    paths = os.pathsep.join(filter(None, [str(REPOSITORY), os.environ.get("PYTHONPATH")]))
    settings = {"LAUNCH_CHECKPOINT_DIR": str(folder / "checkpoints"), "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    settings[ROOT_VARIABLE] = str(folder)
    return run(*SMALL_PARENT, sys.executable, *command, cwd=folder, env=os.environ | settings)


def result_in(output: str) -> Any:
    return json.loads(output.partition("RESULT ")[2].splitlines()[0])


def on_two_ranks(script: str, *arguments: str) -> Any:
    ranks = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node=2"]
    return with_checkpoints(*ranks, REPOSITORY / "benchmarks" / script, *arguments)


def step() -> None:
    row("A step under `job.loop`, 2 ranks", on_two_ranks("step_ranks.py"), 1.03)


def guards() -> None:
    result = on_two_ranks("guards_ranks.py")
    whole, spent = result["seconds"], result["once"] + result["steps"] + result["checks"]
    note = (
        f"{spent / whole:.2%} of {result['count']} steps: {result['once']:.2f} s at the start, "
        f"{result['steps']:.2f} s in the steps, {result['checks']:.2f} s in checks"
    )
    row("The guards, over the first five minutes", {"floor": whole - spent, "ours": whole}, 1.01, note)
