"""Does for one host what a container would: when its first process ends, or its input closes, all of it ends.

Run as a script: host_init.py LOCK COMMAND... Only launch holds its input, so that also closes when launch is killed.
"""

import ctypes
import os
import select
import signal
import sys
from contextlib import suppress
from typing import Any

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_WATCH_SECONDS = 0.5


def main(command: list[str]) -> int:
    # Linux hands us the orphans of our descendants. Elsewhere they must be seen before their parents end.
    adopts = _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signals, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    first = _start(command)
    seen: set[Any] = set()
    ended: dict[int, int] = {}
    while first not in ended:
        ready = select.select([sys.stdin, signals], [], [], None if adopts else _WATCH_SECONDS)[0]
        if not adopts:
            seen = {process for process in seen if process.is_running()} | _descendants()
        if sys.stdin in ready:
            break
        if ready and signal.SIGTERM in os.read(signals, 512):
            os.kill(first, signal.SIGTERM)
        ended = _reap()
    _kill(seen)
    while _has_children():
        _kill(_descendants())
        os.wait()
        _reap()
    code = ended.get(first, -signal.SIGKILL)
    return 128 - code if code < 0 else code


def _prctl(option: int, value: int) -> bool:
    return sys.platform == "linux" and ctypes.CDLL(None).prctl(option, value, 0, 0, 0) == 0


def _start(command: list[str]) -> int:
    child = os.fork()
    if not child:
        # Whoever kills this process means the host.
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.execv(command[0], command)
    return child


def _reap() -> dict[int, int]:
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True


def _descendants() -> set[Any]:
    import psutil

    return set(psutil.Process().children(recursive=True))


def _kill(processes: set[Any]) -> None:
    if not processes:
        return
    import psutil

    # All are stopped first, so that none sees another die and reports it, or saves.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)


if __name__ == "__main__":
    # The job's lock comes as an open descriptor, which the host's own processes must not hold.
    os.set_inheritable(int(sys.argv[1]), False)
    sys.exit(main(sys.argv[2:]))
