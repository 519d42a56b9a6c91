"""`launch status --watch`."""

import sys
import time
from contextlib import suppress

from rich.console import Console
from rich.live import Live
from rich.text import Text

from launcher.analysis.history import latest_progress
from launcher.cli.render import status_text
from launcher.contract.events import LoopEvent, ProgressEvent
from launcher.errors import ServiceError
from launcher.jobs.job import TrainingJob
from launcher.jobs.logs import harmless
from launcher.units import format_duration

# Steps a second. The runtime rounds anything slower to 0.
_SLOWEST_PACE = 1e-5


def watch_job(job: TrainingJob) -> None:
    """Redraws on a terminal; elsewhere prints each change. Returns when the job has ended."""
    console, shown = Console(stderr=True), None
    with Live(console=console, auto_refresh=False, transient=True) as live:
        while not (status := job.status(quick=True)).has_ended:
            progress = None
            # While it waits for new hosts, the last pace and ETA are no longer true.
            if status.phase == "Training":
                with suppress(ServiceError):
                    progress = latest_progress(job)
            text = status_text(status, _progress_rows(progress) if progress else {})
            if console.is_terminal:
                live.update(Text(harmless(text)), refresh=True)
            elif shown != (shown := (status.phase, status.checkpoint_step, repr(status.metrics), progress)):
                # Not `say`, which would go on watching for a reader that has gone.
                print(harmless(text) + "\n", file=sys.stderr, flush=True)
            time.sleep(max(1, job.poll_seconds))


def _progress_rows(progress: LoopEvent | ProgressEvent) -> dict[str, object]:
    step, total = progress.step, progress.total
    rows: dict[str, object] = {"step": f"{step:,} of {total:,} ({step / (total or 1):.0%})"}
    if isinstance(progress, ProgressEvent) and (pace := progress.steps_per_second) >= _SLOWEST_PACE:
        rows["throughput"] = f"{progress.samples_per_second:,.1f} samples/s, {pace:.3g} steps/s"
        rows["ETA"] = format_duration(round((total - step) / pace))
        rows["waiting for data"] = f"{progress.data_wait:.0%}"
        rows["GPU use"] = "not known" if progress.gpu is None else f"{progress.gpu:.0%}"
    return rows
