"""Keeps `make quick` true: a test that starts a job must have the `job` marker, and fails at that start without it.

It sees what the test's own process starts: supervisors, ranks, containers, and the commands that run jobs here. It
cannot see a model that is trained inside that process, so mark such a test yourself.
"""

import os
import sys
from contextlib import contextmanager
from multiprocessing.context import ForkServerProcess

_unmarked_test = None


def watch(item):
    global _unmarked_test
    _unmarked_test = None if item.get_closest_marker("job") or item.get_closest_marker("slow") else item.name


@contextmanager
def watching_standin(item):
    """The stand-in starts hosts in a thread, perhaps only after the test has ended, so its jobs are counted instead."""
    jobs = item.funcargs["standin_server"].training.jobs if "standin_server" in item.funcargs else {}
    before = set(jobs)
    try:
        yield
    finally:
        if any(jobs[name]._runs for name in set(jobs) - before):
            _refuse("a job in a stand-in that is not `inert`")


def install():
    sys.addaudithook(_audit)
    start = ForkServerProcess.start

    # Ranks come from the fork server, which raises no audit event.
    def guarded_start(process):
        _refuse("ranks")
        start(process)

    ForkServerProcess.start = guarded_start


def _audit(event, arguments):
    if event != "subprocess.Popen" or not _unmarked_test:
        return
    _, command, _, environment = arguments
    words = [os.path.basename(os.fsdecode(word)) for word in command]
    if any("launcher.runtime.supervisor" in os.fsdecode(word) for word in command):
        _refuse("a supervisor")
    if "TRAINING_JOB_NAME" in (environment or {}):
        _refuse("a job's host")
    match words:
        case ["docker", "run" | "create", *_]:
            _refuse("a container")
        case ["torchrun", *_] | [_, "-m", "torch.distributed.run", *_]:
            _refuse("ranks")
        case ["launch", name, *rest] | [_, "-m", "launcher", name, *rest] if not {"--help", "--dry-run"} & set(rest):
            if name in ("local", "drill") or (name == "sweep" and "--local" in rest):
                _refuse(f"`launch {name}`")


def _refuse(what):
    if _unmarked_test:
        raise RuntimeError(f"{_unmarked_test} starts {what}. Give it @pytest.mark.job, which `make quick` leaves out.")
