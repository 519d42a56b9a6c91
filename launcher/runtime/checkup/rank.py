"""The entrypoint: runs the checks, says that it is ready, and waits for SIGTERM. It never loads torch."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib.util import find_spec

from launcher.contract.checkup import PREFIX_VARIABLE
from launcher.contract.layout import STOPPED_EXIT_CODE, Layout
from launcher.contract.record import JobRecord
from launcher.runtime.checkpoints.place import find_place
from launcher.runtime.checkup import machine, storage
from launcher.runtime.checkup.reporting import report, run_check
from launcher.runtime.signals import tell_supervisor

_COLLECTIVE_SECONDS = 240


class _Stopped(BaseException):
    pass


def main() -> None:
    signal.signal(signal.SIGTERM, _stop)
    # So that the supervisor takes the checkpoints for launch's own.
    for what in ("runtime", "loop", "saved"):
        tell_supervisor(what)
    layout, host = Layout.current(), os.environ["SM_CURRENT_HOST"]
    record = JobRecord.from_json(layout.record.read_bytes())
    trial = None
    try:
        if find_spec("torch"):
            _try_collectives()
        if os.environ.get("LOCAL_RANK", "0") == "0":
            trial = _check_host(layout, record, host)
        report("ready", {"ranks": int(os.environ.get("LOCAL_WORLD_SIZE", 1))})
        while True:
            time.sleep(1)
    except _Stopped:
        report("stop")
        if trial:
            run_check("final", partial(trial.save_finally, agent_marks=trial.agent_marks()))
        sys.exit(STOPPED_EXIT_CODE)


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stopped


def _check_host(layout: Layout, record: JobRecord, host: str) -> storage.CheckpointTrial | None:
    run_check("secrets", partial(machine.secrets, record))
    for name in record.spec["inputs"]:
        run_check(f"input {name}", partial(machine.channel, layout.channel(name)))
    refused = False
    if not record.is_isolated and find_spec("boto3"):
        refused = not run_check("s3", partial(storage.transfer, record, host))
    try:
        place = find_place(layout, record)
    except Exception as error:
        report("periodic", error=f"{type(error).__name__}: {error}")
        return None
    assert place
    run_check("disk", partial(machine.disk, layout, place.scratch))
    trial = storage.CheckpointTrial(record, place, host)
    run_check("restore", trial.restore)
    # A role that may not write in this bucket keeps the agent from it too. Elsewhere the agent may still succeed.
    may_succeed = not refused or bool(record.spec["aws"]["subnets"]) or PREFIX_VARIABLE in os.environ
    run_check("periodic", partial(trial.save_and_prune, patient=may_succeed))
    return trial


def _try_collectives() -> None:
    with tempfile.NamedTemporaryFile("r", errors="replace") as nccl_log:
        variables = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET", "NCCL_DEBUG_FILE": nccl_log.name}
        command = [sys.executable, "-m", "launcher.runtime.checkup.all_reduce"]
        try:
            code = subprocess.run(command, env=os.environ | variables, timeout=_COLLECTIVE_SECONDS).returncode
            fault = code and f"the process that ran it ended with code {code}"
        except subprocess.TimeoutExpired:
            fault = f"it did not finish in {_COLLECTIVE_SECONDS} s"
        warnings = [line.strip() for line in nccl_log if "WARN" in line]
    for warning in warnings[:20]:
        print(warning)
    if fault:
        report("collectives", error=". ".join([fault, *warnings[:1]]))


if __name__ == "__main__":
    main()
