"""Runs inside a script's process: a thread that notes where the main thread spends its time, when it is asked to.

It looks while it holds the GIL, so the stack cannot change under it, and no signal interrupts a call of the script's.
"""

from __future__ import annotations

import _thread
import atexit
import gc
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from threading import Event
from time import monotonic
from types import FrameType

Stack = tuple[tuple[str, int], ...]

# A link whose target is the window's start and end. It appears whole, and reading it takes no file descriptor.
WINDOW_LINK = "window"
IDLE_SECONDS = 0.25
_LOOK_SECONDS = 0.05
# Spreads the looks, so that they cannot fall into step with the script. `random` is the script's to draw from.
_GOLDEN_RATIO = 0.6180339887
_OWN_FRAMES = 3
_START_SECONDS = 5
_NOT_THE_SCRIPTS = (os.path.dirname(os.__file__) + os.sep, __file__.rpartition("runtime")[0], "<")


def start_thread(work: Callable[[Callable[[float], bool]], None], hears: int | None = None) -> None:
    """Starts a thread that `threading` does not list, and that takes no signal but `hears` away from the script.

    `work` is given a way to pause, which returns False once the process is ending. This returns at its first pause,
    since a script that stops or keeps the GIL at once would never let the thread get that far.
    """
    begun = Event()
    pid, ending, ended = os.getpid(), _thread.allocate_lock(), _thread.allocate_lock()
    ending.acquire()
    ended.acquire()

    def pause(seconds: float) -> bool:
        begun.set()
        return not ending.acquire(timeout=max(seconds, 0))

    def run() -> None:
        # Whatever goes wrong here is not the script's fault, and must not show in its output.
        with suppress(Exception):
            work(pause)
        begun.set()
        ended.release()

    def end() -> None:
        """A thread that wakes while Python shuts down is ended by force, which can abort the process."""
        if os.getpid() == pid:
            ending.release()
            ended.acquire(timeout=1)

    before = signal.pthread_sigmask(signal.SIG_BLOCK, [each for each in signal.valid_signals() if each != hears])
    try:
        with suppress(RuntimeError):  # no thread is to be had
            _thread.start_new_thread(run, ())
            atexit.register(end)
            begun.wait(_START_SECONDS)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def frame_of(thread: int) -> FrameType | None:
    # Before Python 3.12 a collection can begin inside this call, and deadlock there.
    collects = gc.isenabled() and sys.version_info < (3, 12)
    if collects:
        gc.disable()
    try:
        return sys._current_frames().get(thread)  # noqa: SLF001 (Python's only view of another thread's stack)
    finally:
        if collects:
            gc.enable()


def stack_of(thread: int) -> list[tuple[str, int, str, int]]:
    """Innermost first: each frame's file, line, function and instruction. A frame itself would keep tensors alive."""
    stack, frame = [], frame_of(thread)
    while frame:
        code = frame.f_code
        stack.append((code.co_filename, frame.f_lineno or 0, code.co_name, frame.f_lasti))
        frame = frame.f_back
    return stack


def serve(folder: str, main: int, report: Callable[..., None], pause: Callable[[float], bool]) -> None:
    """Answers each window that the supervisor opens."""
    link, answered, thread = os.path.join(folder, WINDOW_LINK), None, _thread.get_native_id()
    report("sampler", thread=thread, answered=None)
    while pause(IDLE_SECONDS):
        try:
            window = os.readlink(link)
        except OSError:
            continue
        if window != answered:
            answered = window
            start, end = map(float, window.split())
            if (seconds := watch(main, start, end, pause)) is None:
                return
            c10d = sys.modules.get("torch.distributed.distributed_c10d")
            report("looks", window=window, seconds=list(seconds.items()), cuda=uses_cuda(), has_c10d=bool(c10d))
            # Apart, since a long report can be torn by another process's.
            report("sampler", thread=thread, answered=window)


def watch(main: int, start: float, end: float, pause: Callable[[float], bool]) -> dict[Stack, float] | None:
    """The seconds that a thread spends in each place. None if the process ends first."""
    seconds: dict[Stack, float] = {}
    last, spread = start, 0.0
    while last < end:
        spread = (spread + _GOLDEN_RATIO) % 1
        if not pause(last + _LOOK_SECONDS * (0.5 + spread) - monotonic()):
            return None
        place, now = _place_of(main), monotonic()
        # A call that holds the GIL is seen only as it returns, so a look counts for all the time since the last.
        seconds[place] = seconds.get(place, 0.0) + min(now, end) - last
        last = now
    return seconds


def uses_cuda() -> bool:
    return bool(getattr(sys.modules.get("torch.cuda"), "_initialized", False))


def _place_of(thread: int) -> Stack:
    """The innermost frame, and the deepest that may be the script's. Outermost first."""
    place: list[tuple[str, int]] = []
    frame = frame_of(thread)
    while frame and len(place) <= _OWN_FRAMES:
        file = frame.f_code.co_filename
        if not place or not ("-packages/" in file or file.startswith(_NOT_THE_SCRIPTS)):
            place.append((file, frame.f_lineno or 0))
        frame = frame.f_back
    return tuple(reversed(place))
