"""One host's ranks, as the supervisor sees them: their output, their reports and their processes."""

from __future__ import annotations

import contextlib
import json
import os
import selectors
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from launcher.contract.lines import rank_label
from launcher.runtime.cuda_start import CudaStartError
from launcher.runtime.signals import was_told
from launcher.runtime.supervisor import probe, processes
from launcher.runtime.supervisor.console import Console, Stream

SIGNALS_FOLDER = "signals"
_DDP_ADVICE = "Warning: find_unused_parameters=True was specified in DDP constructor"
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "ash")
# These end with their input. Signalled, they would break the pipe under a script that is saving.
_FILTERS = ("tee", "cat", "grep", "sed", "awk", "gawk", "mawk", "ts")


class Pipe:
    def __init__(self, path: Path, selector: selectors.BaseSelector, consume: Callable[[bytes], None]) -> None:
        os.mkfifo(path)
        # Open for writing too, so that it never reads as ended between one writer and the next.
        self._descriptor = os.open(path, os.O_RDWR | os.O_NONBLOCK)
        self._selector, self._consume = selector, consume
        selector.register(self._descriptor, selectors.EVENT_READ, self.drain)

    def drain(self) -> None:
        """One read is enough, as it asks for more than a pipe can hold."""
        with contextlib.suppress(BlockingIOError):
            self._consume(os.read(self._descriptor, 1 << 20))

    def close(self) -> None:
        self._selector.unregister(self._descriptor)
        os.close(self._descriptor)


class Rank:
    def __init__(self, number: int, folder: Path, is_shell: bool, selector: selectors.BaseSelector, console: Console):
        self.number = number
        self.folder = folder
        self.signals = folder.parent / SIGNALS_FOLDER  # shared by the host's ranks
        self.is_shell = is_shell
        self.pid: int | None = None
        self.group: int | None = None
        self.exit_code: int | None = None  # negative for a signal
        self.exit_time = 0.0
        self.signalled_at: float | None = None
        self.exception: dict[str, Any] | None = None
        self.joined: bool | None = None  # whether it ever had a process group, once that is known
        self.pythons: dict[int, str] = {}  # the probed processes, and what each is doing
        self.said: dict[tuple[str, int], dict[str, Any]] = {}  # each process's last report of these kinds
        self.received = False  # over the network, since the watchdog last looked
        self.moved: set[int] = set()  # the processes whose state has changed since then
        self.stdout, self.stderr = (Stream(console, rank_label(number), self._is_futile_advice) for _ in range(2))
        self._signalled: set[int] = set()
        self._unread = b""
        folder.mkdir()
        self._output = [
            Pipe(folder / "stdout", selector, self.stdout.feed),
            Pipe(folder / "stderr", selector, self.stderr.feed),
        ]
        self._reports = Pipe(folder / probe.REPORTS_PIPE, selector, self._read_reports)

    @property
    def running(self) -> bool:
        return self.pid is not None and self.exit_code is None

    @property
    def found_no_cuda(self) -> bool:
        """The one error that a shell script may not go on after, since its next program could train on the CPU."""
        return bool(self.exception and self.exception["type"] == CudaStartError.__name__)

    @property
    def busy(self) -> bool:
        """A shell dies of SIGTERM at once, and the program that it started goes on saving."""
        if self._signalled and not self.running:
            self._signalled &= {process.pid for process in processes.living_processes()}
        return self.running or bool(self._signalled)

    def terminate(self) -> None:
        """Sends SIGTERM once, and not to the whole group: that would kill loader workers before the save."""
        if self.pid is None or not self.running or self.signalled_at:
            return
        self.signalled_at = time.time()
        if self.is_shell:
            self._signalled = set(_shell_and_its_commands(self.pid))
        for pid in (self.pid, *self._signalled - {self.pid}):
            processes.send_signal(pid, signal.SIGTERM)

    def kill(self) -> None:
        self._reports.drain()
        if self.group and self.busy:
            processes.kill_groups([self.group])
            self._signalled.clear()
            if self.running:
                self.signalled_at = self.signalled_at or time.time()
                self.note_exit(-signal.SIGKILL, time.time())

    def note_exit(self, code: int, when: float) -> None:
        self.exit_code, self.exit_time = code, when
        self.flush()

    def catch_up(self) -> None:
        """On what it has printed and reported."""
        for pipe in (*self._output, self._reports):
            pipe.drain()

    def flush(self) -> None:
        for pipe, stream in zip(self._output, (self.stdout, self.stderr), strict=True):
            pipe.drain()
            stream.flush()

    def close(self) -> None:
        self.flush()
        for pipe in (*self._output, self._reports):
            pipe.close()

    def _is_futile_advice(self, line: str) -> bool:
        """DDP's C++ says to turn off a setting that `job.wrap` needs. No Python filter reaches that warning."""
        return _DDP_ADVICE in line and was_told(self.signals, "runtime")

    def _read_reports(self, data: bytes) -> None:
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            try:
                report = json.loads(line)
            except ValueError:
                continue
            self._note(report)

    def _note(self, report: dict[str, Any]) -> None:
        what, pid = report["what"], report["pid"]
        if what == "started":
            self.pid, self.group = pid, report["group"]
        elif what == "exited" and self.exit_code is None:
            self.note_exit(report["code"], report["time"])
        elif what == "python":
            self.pythons[pid] = "running"
            if not self.found_no_cuda:
                self.exception = None  # a shell script went on after it, so it was not the end
        elif what == "activity":
            self.pythons[pid] = report["state"]
            self.moved.add(pid)
            self.received |= report["state"] == "receiving"
        elif what in ("sampler", "looks", "errand"):
            self.said[what, pid] = report
        elif what == "leaving":
            self.joined = self.joined or report["joined"]
        elif what == "exception" and (report["type"] != "ChildFailedError" or not self.exception):
            self.exception = self.exception if self.found_no_cuda else report


def _shell_and_its_commands(shell: int) -> list[int]:
    table = processes.living_processes()
    shells, commands = [shell], []
    for parent in shells:
        for child in (process for process in table if process.parent == parent):
            if child.name in _SHELLS or child.name.endswith(".sh"):
                shells.append(child.pid)
            elif child.name not in _FILTERS:
                commands.append(child.pid)
    # After `exec python`, the children are that program's own workers.
    still_a_shell = any(each.pid == shell and each.name in _SHELLS for each in table)
    return [*shells, *commands] if still_a_shell else [shell]
