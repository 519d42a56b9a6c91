"""Whether a job lacked capacity. SageMaker has no status for that, so it is read from the reason and the phases."""

from launcher.jobs.status import TIME_LIMITS, Status

CAPACITY_ERROR = "CapacityError"
_WAITING = ("Starting", "Pending", "LaunchingMLInstances", "Interrupted")
_ENDINGS = ("Stopping", "Stopped", "Failed", "MaxWaitTimeExceeded")


def was_refused(status: Status) -> bool:
    return status.status == "Failed" and (status.failure_reason or "").startswith(CAPACITY_ERROR)


def waiting_since(status: Status) -> float | None:
    """When the wait for hosts began that the job is in, or was stopped in: at the start, or at an interruption."""
    ending = (*_ENDINGS, status.phase) if status.has_ended else ("Stopping",)
    since = None
    for phase in (each for each in status.phases if each.name not in ending):
        # Starting also covers setting up hosts that have been found.
        waits = phase.name in _WAITING and not phase.message.startswith("Preparing the instances")
        since = (since or phase.started) if waits else None
    return since


def lacks_hosts(status: Status) -> bool:
    """Whether it waits for hosts, or ended without them. Only from such a job does a run fall back."""
    return was_refused(status) or waiting_since(status) is not None


def shortage(status: Status, *, may_give_up: bool) -> str | None:
    """For a job that has not failed: SageMaker's own word of a lack of capacity, where that explains its state."""
    trained = any(phase.name == "Training" for phase in status.phases) or bool(status.training_seconds)
    waited = next((phase.message for phase in reversed(status.phases) if "capacity" in phase.message.lower()), None)
    if not waited:
        return None
    if not status.has_ended:
        return f"The job is waiting for capacity: {waited}" if status.phases[-1].message == waited else None
    if not trained and status.phase in TIME_LIMITS:
        return f"The job never got its instances ({status.phase}): {waited}"
    before = next((each for each in reversed(status.phases) if each.name not in ("Stopping", status.phase)), None)
    if before and before.message == waited and status.phase == "Stopped" and may_give_up:
        # That is how a client leaves one choice for the next, and how SageMaker ends a wait that has a limit.
        return f"The job was stopped while it waited for capacity: {waited}"
    return None
