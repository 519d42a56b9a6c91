"""What `submit` and `resume` show of a job that goes on without them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import typer

from launcher.cli.terminal import say, show
from launcher.errors import ServiceError

if TYPE_CHECKING:
    from launcher.jobs.backend import Backend, OnUpload
    from launcher.jobs.job import TrainingJob
    from launcher.jobs.status import Status

FollowOption = Annotated[bool, typer.Option("--follow", "-f", help="Like --wait, and show the log too.")]
WaitOption = Annotated[bool, typer.Option("--wait", help="Show the job's phases, and exit with its outcome.")]

_INTERRUPTED = 130


@contextmanager
def _upload_bars() -> Iterator[OnUpload | None]:
    """A progress bar for each large upload, on a terminal. Rich is loaded only once there is one."""
    lock = threading.Lock()
    with ExitStack() as bar:
        shown, progress, task = "", None, None

        def update(label: str, sent: int, total: int) -> None:
            from rich.console import Console
            from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

            nonlocal shown, progress, task
            with lock:
                if label != shown:
                    bar.close()
                    columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn()
                    progress = bar.enter_context(
                        Progress(*columns, TimeRemainingColumn(), console=Console(stderr=True))
                    )
                    shown, task = label, progress.add_task(label, total=total)
                if progress and task is not None:
                    progress.update(task, completed=sent)

        try:
            yield update if sys.stderr.isatty() else None
        except KeyboardInterrupt as interrupt:
            say("\n".join(getattr(interrupt, "__notes__", ["Interrupted before any job was created."])))
            raise typer.Exit(_INTERRUPTED) from None


def attend(
    backend: Backend[Any], start: Callable[[Any], TrainingJob], *, follow: bool, wait: bool, as_json: bool
) -> None:
    """Starts the job, prints its name, and stays with it if asked to. Only the name, or the JSON, goes to stdout."""
    from launcher.cli import render
    from launcher.jobs.run import Run

    with _upload_bars() as on_upload:
        job = start(replace(backend, on_upload=on_upload))
    walks = len(job.choices) > 1
    if not as_json:
        show(job.name)
    if not (follow or wait):
        if walks:
            say(f"SageMaker cannot try this fallback list by itself. Keep `launch wait {job.name}` running for that.")
        if as_json:
            render.status(job.with_descent(job.priced(job.describe())), as_json=True)
        return

    watcher = _Watcher(job, follow)
    try:
        with closing(watcher):
            last = Run(backend, job).wait(watcher.on_change)
            watcher.drain()
    except KeyboardInterrupt:
        name = watcher.name
        paused = " Its fallback list is not tried until `launch wait` runs again." if walks else ""
        say(f"\nDetached. {name} still runs, and is billed.{paused}")
        say(f"Follow it: launch logs -f {name}\nStop it:   launch stop {name}")
        raise typer.Exit(_INTERRUPTED) from None
    render.finish(last, as_json, to_stderr=True)


class _Watcher:
    """Shows each phase, and the log of each job of the run in turn."""

    def __init__(self, job: TrainingJob, follow: bool) -> None:
        self.name, self._first = job.name, job
        self._follow = follow
        self._log: threading.Thread | None = None
        self._showing, self._closed = threading.Lock(), False

    def on_change(self, status: Status) -> None:
        from launcher.cli import render

        if self._follow and (status.name != self.name or not self._log):
            self.drain()
            self._log = threading.Thread(target=self._show_log, args=(status.name,), daemon=True)
            self._log.start()
        self.name = status.name
        # The ending comes after the last of the log.
        if not (self._follow and status.has_ended):
            render.phase(status)

    def drain(self) -> None:
        if self._log:
            self._log.join()

    def close(self) -> None:
        """The log's thread shows nothing more. It is not joined, as it may be waiting for AWS."""
        with self._showing:
            self._closed = True

    def _show_log(self, name: str) -> None:
        from launcher.cli import render

        job = self._first.sibling(name)
        # What ends the main thread too is for that thread to report.
        with suppress(ServiceError, BrokenPipeError):
            try:
                for line in job.logs(follow=True):
                    with self._showing:
                        if self._closed:
                            return
                        render.log_lines([line], to_stderr=True)
            except ServiceError as error:
                job.describe()
                say(f"warning: the log is not shown: {error}")
            except Exception:
                # A Python that is ending refuses to start the reader's threads, for one.
                if not self._closed:
                    raise
