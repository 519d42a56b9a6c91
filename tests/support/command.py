"""Runs the real `launch` command."""

import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
LAUNCH = [sys.executable, "-m", "launcher"]


def launch(*arguments, expect=0, timeout=300, **options):
    """The finished process. Fails the test on another exit code than `expect` (None allows any)."""
    done = subprocess.run([*LAUNCH, *map(str, arguments)], capture_output=True, text=True, timeout=timeout, **options)
    assert expect in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


@contextmanager
def child_process(command, **options):
    """Popen's own block waits for its process also after a failure or the test's timeout, perhaps for ever."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        except BaseException:
            process.kill()
            raise


def launch_json(*arguments, **options):
    return json.loads(launch(*arguments, "--json", **options).stdout)


def write_project(folder, spec="entrypoint: train.py\n", **files):
    """Writes job.yaml and, for each keyword such as `train`, a Python file. Returns the spec's path."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in {"train": "", **files}.items():
        (folder / f"{name}.py").write_text(text, encoding="utf-8")
    (folder / "job.yaml").write_text(spec, encoding="utf-8")
    return folder / "job.yaml"
