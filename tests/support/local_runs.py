"""Starts local jobs, in this process or as the real command, and waits on what they do."""

import os
import signal
import subprocess
import textwrap
import time
from contextlib import contextmanager

import psutil
import pytest

from launcher.aws.account import Account
from launcher.backends.local.backend import LocalBackend
from launcher.backends.local.job import LocalJob, local_names
from launcher.workflows import start
from launcher.workflows.prepare import load
from tests.support.command import LAUNCH, child_process, write_project
from tests.support.docker import small_image

ENGINES = ["process", pytest.param("docker", marks=pytest.mark.docker)]
_PATIENCE_SECONDS = 240


def use_small_image(engine, monkeypatch):
    """For scripts without torch."""
    if engine == "docker":
        monkeypatch.setenv("LAUNCH_BASE_IMAGE", small_image())
    return engine


def plain_project(folder, script, spec="", hosts=1):
    """One process on each host and no torchrun, which keeps a job cheap."""
    head = f"entrypoint: train.py\ndistribution: none\nlocal: {{resources: {{instance_count: {hosts}}}}}\n"
    return write_project(folder, head + textwrap.dedent(spec), train=textwrap.dedent(script))


def here(engine="process", account=None, **options):
    return LocalBackend(account or Account(), engine=engine, **options)


def run(spec, *overrides, **options):
    return start.start(here(**options), load(spec, overrides, local=True))


def log_of(job):
    return "\n".join(line.text for line in job.logs())


def until(condition):
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def printed(job, text, times=1):
    """Blocks until the job's log holds `text` that many times."""
    until(lambda: log_of(job).count(text) >= times or job.describe().has_ended)
    assert log_of(job).count(text) >= times, log_of(job)


@contextmanager
def launching(*arguments):
    """The running `launch` command, in a process group of its own as in a terminal, and its job."""
    before = set(local_names())
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with child_process([*LAUNCH, *map(str, arguments)], start_new_session=True, **pipes) as process:
        until(lambda: set(local_names()) - before or process.poll() is not None)
        assert set(local_names()) - before, process.stdout.read()
        yield process, LocalJob(min(set(local_names()) - before))
        process.kill()


def press_ctrl_c(process):
    os.killpg(process.pid, signal.SIGINT)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
