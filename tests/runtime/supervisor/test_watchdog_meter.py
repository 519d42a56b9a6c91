"""What the watchdog counts as work in a process that is found in one call, as it is while a GPU computes."""

import selectors
import subprocess
import sys

import psutil

from launcher.runtime.supervisor import probe, processes, stalls
from launcher.runtime.supervisor.console import Console
from launcher.runtime.supervisor.ranks import Rank
from tests.support.local_runs import until


def test_cpu_time_in_one_call_is_work_only_if_the_call_was_left_since_the_last_look(tmp_path, monkeypatch):
    # A crowded machine may give the process a small share.
    monkeypatch.setattr(stalls, "_CPU_SHARE", 1e-6)
    selector = selectors.DefaultSelector()
    rank = Rank(0, tmp_path / "rank", False, selector, Console())
    meter = stalls.WorkMeter(rank)
    command = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as spinner:

        def worked(*states):
            for state in states:
                probe.report(rank.folder, "activity", pid=spinner.pid, state=state)
            for key, _ in selector.select(0):
                key.data()
            before = psutil.Process(spinner.pid).cpu_times().user
            until(lambda: psutil.Process(spinner.pid).cpu_times().user > before + 0.02)
            return meter.advanced(processes.living_processes())

        try:
            spinner.stdout.readline()
            rank.group = spinner.pid
            worked("blocked")
            assert [worked(), worked("running", "blocked"), worked()] == [False, True, False]
        finally:
            spinner.kill()
