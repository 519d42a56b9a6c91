"""Why a rank ended, from its exception, its signal or its last output."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import signal
import tempfile
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from launcher.contract.archives import FORMATS, is_archive, is_packed
from launcher.contract.causes import lacks_cuda, lost_a_peer, points_at_hardware
from launcher.contract.events import Failure
from launcher.runtime.supervisor import stacks
from launcher.runtime.supervisor.host import Host
from launcher.runtime.supervisor.ranks import Rank

# How torch passes on an error of a loader worker: as the text of another, raised where the batch is awaited.
_RELAYED = re.compile(
    r"Caught (\w+) in [^\n]*\nOriginal (Traceback .*\n)(?:\w+\.|<locals>\.)*\1(?:: |\n)(.*)", re.DOTALL
)
_TRACEBACK_FRAME = re.compile(r'^  File "(.*)", line (\d+), in ', re.MULTILINE)
_DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")
_TORCH_WRITE_FAILED = re.compile(r"PytorchStreamWriter failed|unexpected pos \d+ vs \d+|iostream error")
_NEARLY_FULL_BYTES = 16 << 20
_NO_SAMPLES = re.compile(r"Dataset not found|num_samples=0|dataset is empty|has no samples|No objects to concatenate")
_FILES_LOOKED_AT = 100

_SIGNAL_CAUSES = {
    "SIGKILL": "The likely cause is that the host ran out of memory. Use fewer loader workers, or a larger host.",
    "SIGSEGV": "Native code crashed. The likely cause is an extension built for another version of torch or CUDA.",
    "SIGBUS": "The likely cause is that shared memory (/dev/shm) or a mapped file ran out. Use fewer loader workers.",
    "SIGABRT": "Native code gave up. Its reason is likely in the rank's last lines.",
    "SIGILL": "The likely cause is a library built for another kind of processor.",
    "SIGFPE": "The likely cause is an integer division by zero in native code.",
}


def out_of_memory_kills() -> int:
    """How many processes the kernel has killed for memory, where it tells."""
    for path in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with contextlib.suppress(OSError):
            if count := re.search(r"^oom_kill (\d+)", Path(path).read_text(), re.MULTILINE):
                return int(count[1])
    return 0


def examine(rank: Rank, host: Host, kills_at_start: int) -> Failure:
    """For a rank that has raised, or has exited with another code than 0."""
    rank.flush()
    # Python exits with 1 on an exception, so a shell with another code went on after it.
    raised = rank.exception if not rank.is_shell or rank.exit_code == 1 or rank.found_no_cuda else None
    failure = _from_exception(rank, raised, host) if raised else _from_exit(rank, host)
    failure = replace(failure, reason=host.failure_file.scripts_text())
    if points_at_hardware(failure):
        # NCCL words a broken link much like a lost peer.
        return replace(failure, kind="hardware", knock_on=False, advice="")
    if lacks_cuda(failure):
        return replace(failure, kind="cuda", knock_on=False)
    killed = failure.signal == "SIGKILL" or "is killed by signal: Killed" in failure.message  # a loader worker
    if killed and not failure.knock_on and out_of_memory_kills() > kills_at_start:
        advice = "The host ran out of memory. Use fewer loader workers, or a larger host."
        return replace(failure, kind="host-memory", advice=advice)
    return failure


def examine_starter(code: int, output: list[str], host: Host) -> Failure:
    """For torchrun, or a lone shim, which never end by themselves."""
    text = "\n".join(output).strip()
    if "No module named 'torch'" in text:
        message = (
            "`distribution: ddp` needs torch, and this Python has none. Install it. "
            "Only a script that does not use torch can take `distribution: none` instead."
        )
        return Failure(host.name, message, exit_code=code, kind="import")
    errors = [line for line in output if re.match(r"[\w.]+(Error|Exception)\b", line)]
    # What it last printed before a signal ended it is no cause.
    errors = errors or (output if code >= 0 else [])
    ended = f"was killed by {_signal_name(-code) or f'signal {-code}'}" if code < 0 else f"exited with code {code}"
    starter = "torchrun" if host.distributed else "the script's parent process"
    message = ": ".join([f"{starter} {ended}", *errors[-1:]])
    return Failure(host.name, message, traceback=text, exit_code=code, knock_on=lost_a_peer(message))


def _from_exception(rank: Rank, report: dict[str, Any], host: Host) -> Failure:
    if relayed := _RELAYED.match(report["message"]):
        frames = [(file, int(line)) for file, line in _TRACEBACK_FRAME.findall(relayed[2])]
        report = report | {"type": relayed[1], "message": relayed[3].strip(), "frames": [*report["frames"], *frames]}
    file, line = stacks.user_line(report["frames"], host.layout.code)
    failure = Failure(
        host.name,
        report["message"],
        time=report["time"],
        rank=rank.number,
        type=report["type"],
        file=file,
        line=line,
        traceback=report["traceback"],
        exit_code=rank.exit_code or 1,
    )
    text = f"{failure.type}: {failure.message}\n{report['cause']}"
    if failure.type == "SystemExit" and failure.message.lstrip("-").isdigit():
        code = int(failure.message) % 256
        failure = replace(failure, type=None, message=_exit_message(rank, code), exit_code=code)
        return replace(failure, traceback=_last_output(rank), knock_on=rank.signalled_at is not None)
    if lost_a_peer(text):
        return replace(failure, knock_on=True)
    if failure.type in ("ModuleNotFoundError", "ImportError"):
        return replace(failure, kind="import")
    explained = _with_channel_advice(failure, host) or _with_disk_advice(failure, text, report["path"], host)
    return _with_archive_advice(failure, host) if explained == failure else explained


def _with_channel_advice(failure: Failure, host: Host) -> Failure | None:
    channels = {f"SM_CHANNEL_{name.upper()}": name for name in host.channels}

    def missing_in(text: str) -> list[str]:
        return [variable for variable in re.findall(r"SM_CHANNEL_[\w-]+", text) if variable not in channels]

    named = missing_in(failure.message)
    suspected = []
    script = host.layout.code / host.record.code.entrypoint
    if "None" in failure.message and script.is_file():
        # os.environ.get() gives None, and the error comes later and elsewhere.
        suspected = missing_in(script.read_text(errors="replace"))
    if not named and not suspected:
        return None
    present = ", ".join(f"{name} ({variable})" for variable, name in channels.items()) or "none"
    advice = f"The script reads {(named or suspected)[0]}, which `inputs` does not give. The job's channels: {present}."
    return replace(failure, kind="data" if named else None, advice=advice)


def _with_archive_advice(failure: Failure, host: Host) -> Failure:
    """For a script that looked for files in a channel and found them still packed."""
    for name in (name for name in host.channels if name not in host.settings.unpack):
        folder = host.layout.channel(name)
        if not (
            re.search(rf"{re.escape(str(folder))}(?![\w.-])", failure.message) or _NO_SAMPLES.search(failure.message)
        ):
            continue
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            files = sorted(entry.name for entry in islice(entries, _FILES_LOOKED_AT))
            if files and all(is_packed(file) and file not in failure.message for file in files):
                verb = "Set" if all(map(is_archive, files)) else f"Pack its files as one of {FORMATS}, and set"
                advice = (
                    f"The channel {name} holds only {files[0]}{' and other archives' * bool(files[1:])}, which nothing "
                    f"has unpacked. {verb} `unpack: true` on that input."
                )
                return replace(failure, kind="data", advice=advice)
    return failure


def _from_exit(rank: Rank, host: Host) -> Failure:
    code = rank.exit_code or 0
    number = -code if code < 0 else code - 128 if rank.is_shell else 0
    name = _signal_name(number)
    dump = "\n".join(filter(None, (stacks.read_dump(rank.folder, pid) for pid in rank.pythons)))
    file, line = stacks.user_line(stacks.main_thread_frames(dump), host.layout.code)
    output = _last_output(rank)
    ended_by_us = rank.signalled_at is not None and name in (None, "SIGTERM", "SIGKILL")
    failure = Failure(
        host.name,
        f"killed by {name}" if name else _exit_message(rank, code),
        time=rank.exit_time,
        rank=rank.number,
        file=file,
        line=line,
        traceback=f"{output}\n{dump}".strip(),
        signal=name,
        exit_code=128 - code if code < 0 else code,
        # NCCL's watchdog and gloo's threads abort the process when a peer goes.
        knock_on=ended_by_us or (name in (None, "SIGABRT") and lost_a_peer(output)),
        advice="" if ended_by_us else _SIGNAL_CAUSES.get(name or "", ""),
    )
    return failure if name else _with_disk_advice(failure, failure.message, None, host)


def _signal_name(number: int) -> str | None:
    return next((each.name for each in signal.Signals if each == number), None)


def _last_output(rank: Rank) -> str:
    return "\n".join(rank.stderr.recent or rank.stdout.recent).strip()


def _exit_message(rank: Rank, code: int) -> str:
    last_line = _last_output(rank).rpartition("\n")[2]
    return f"exited with code {code}" + (f" after printing: {last_line}" if last_line else "")


def _with_disk_advice(failure: Failure, text: str, path: str | None, host: Host) -> Failure:
    certain = _DISK_FULL.search(text)
    if not certain and not _TORCH_WRITE_FAILED.search(text):
        return failure
    layout = host.layout
    # A failed write() names no file, so look for the folder that has no room.
    folders = (layout.checkpoints, layout.model, layout.output_data, Path(tempfile.gettempdir()), Path("/dev/shm"))
    full = [str(each) for each in folders if each.is_dir() and shutil.disk_usage(each).free < _NEARLY_FULL_BYTES]
    if not certain and not full:
        return failure
    where = path or ", ".join(full)
    size = host.settings.volume_gb
    remedy = f"The job's volume has {size} GB: raise resources.volume_gb" if size else "Take a type with a larger disk"
    if host.is_local:
        remedy = "Free some on this machine"
    advice = f"No space is left{f' for {where}' if where else ''}. {remedy}, or keep fewer checkpoints."
    return replace(failure, kind="disk", advice=advice)
