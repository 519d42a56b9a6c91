"""The script's arguments and environment, and the command that starts a host's ranks."""

from __future__ import annotations

import os
import socket
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from launcher.contract import placeholders
from launcher.contract.hyperparameters import is_platform_parameter
from launcher.contract.layout import FRAMEWORK_VARIABLE
from launcher.contract.scaling import ScalingError, resolve_for_framework, resolve_scaling
from launcher.runtime.collective_timeout import TIMEOUT_VARIABLE, seconds_for
from launcher.runtime.cuda_start import HIDDEN_GPU_VARIABLE
from launcher.runtime.supervisor.arguments import render_arguments
from launcher.runtime.supervisor.console import Console
from launcher.runtime.supervisor.efa import efa_variables
from launcher.runtime.supervisor.failures import SetupError
from launcher.runtime.supervisor.host import Host
from launcher.runtime.supervisor.toolkit_variables import toolkit_variables
from launcher.runtime.supervisor.warm_pool import cache_variables

_SHIM = "launcher.runtime.supervisor.shim"
_TORCHRUN = "launcher.runtime.supervisor.torchrun"
_TORCHRUN_SERVER = "launcher.runtime.supervisor.torchrun_server"
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK")
_IMAGE_SCRIPTS = Path("/usr/local/bin")


def script_inputs(host: Host, console: Console) -> tuple[list[str], dict[str, str]]:
    """The script's arguments and its whole environment, secrets aside."""
    settings = host.settings
    values = _placeholder_values(host)

    def lookup(name: str) -> Any:
        if name.startswith(placeholders.CHANNEL_PREFIX) and name not in values:
            raise SetupError(f"${{{name}}} names no channel. The job has: {', '.join(host.channels) or 'none'}.")
        if name in placeholders.CONTAINER_NAMES and values.get(name) is None:
            raise SetupError(f"${{{name}}} has no value. Set it under `scaling` in the spec.")
        return values.get(name)

    def fill(text: str) -> Any:
        return placeholders.substitute(text, lookup, final=True)

    hyperparameters = {
        name: placeholders.map_leaves(host.hyperparameters[name], lambda _, text: fill(text))
        for name in (*settings.hyperparameter_order, *host.hyperparameters)
        if name in host.hyperparameters and not is_platform_parameter(name)
    }
    arguments = render_arguments(hyperparameters, settings.argument_style) + [str(fill(arg)) for arg in settings.args]
    derived = {
        **toolkit_variables(host, hyperparameters, arguments),
        "MASTER_ADDR": host.master_address,
        "MASTER_PORT": str(host.master_port),
    }
    reserved = {*derived, *(_TORCHRUN_VARIABLES if host.distributed else ("LOCAL_RANK",))}
    if host.index == 0 and (overruled := sorted(reserved.intersection(settings.env_names))):
        console.warn(f"env: {', '.join(overruled)} will not reach the script, as the cluster decides that. Remove it.")
    environment = {
        **_default_variables(host),
        **os.environ,
        **{name: str(fill(os.environ[name])) for name in settings.env_names if name in os.environ},
        **derived,
    }
    prepend_path(environment, "PYTHONPATH", host.layout.code)
    if host.shares_machine:
        # So that `python` in a shell script is the one that has torch, also when its environment is not activated.
        prepend_path(environment, "PATH", Path(sys.executable).parent)
    return arguments, environment


def prepend_path(environment: dict[str, str], name: str, folder: Path) -> None:
    environment[name] = os.pathsep.join(filter(None, (str(folder), environment.get(name))))


def starter_command(host: Host, scratch: Path, *, served: bool = False) -> list[str]:
    """The script's own arguments are not on it: torchrun would expand `$` in them, and claim some as its options."""
    command = [sys.executable, "-u", "-m", _SHIM, str(scratch)]
    if host.distributed:
        command = [
            *(sys.executable, "-m"),
            *((_TORCHRUN_SERVER, str(scratch)) if served else (_TORCHRUN,)),
            f"--nnodes={len(host.names)}",
            f"--nproc_per_node={host.processes}",
            f"--node_rank={host.index}",
            f"--master_addr={host.master_address}",
            f"--master_port={host.master_port}",
            "--rdzv_conf=timeout=3600",  # a peer may still be installing requirements
            "--monitor_interval=1",
            f"--log_dir={scratch / 'torchrun'}",
            *("--module", _SHIM, str(scratch)),
        ]
    return [*cuda_setup(_IMAGE_SCRIPTS), *command] if host.gpus and not host.shares_machine else command


def cuda_setup(scripts: Path) -> list[str]:
    """What to put before a command so that it gets the forward-compatible driver of AWS's images."""
    wrapper, sourced = scripts / "entrypoint.sh", scripts / "start_cuda_compat.sh"
    # The name is a common one, so another image's script is not run on the name alone.
    if wrapper.is_file() and all(mark in wrapper.read_bytes() for mark in (b"compat", b'exec "$@"')):
        return ["bash", str(wrapper)]
    if sourced.is_file():
        return ["bash", "-c", 'command=("$@"); set --; . "$0"; exec "${command[@]}"', str(sourced)]
    return []


def _scaling_values(host: Host) -> dict[str, Any]:
    try:
        return asdict(resolve_scaling(host.settings.scaling, host.world_size))
    except ScalingError:
        if not host.settings.framework:
            raise
        return asdict(resolve_for_framework(host.settings.scaling, host.world_size))


def _placeholder_values(host: Host) -> dict[str, Any]:
    try:
        scaling = _scaling_values(host)
    except ScalingError as error:
        raise SetupError(str(error)) from error
    return {
        "model_dir": str(host.layout.model),
        "checkpoint_dir": str(host.layout.checkpoints),
        "hosts": len(host.names),
        "host_rank": host.index,
        "world_size": host.world_size,
        **{f"scaling.{key}": value for key, value in {"rule": "none", **host.settings.scaling, **scaling}.items()},
        **{placeholders.CHANNEL_PREFIX + name: str(host.layout.channel(name)) for name in host.channels},
    }


def _default_variables(host: Host) -> dict[str, str]:
    """Those that the spec and the image may overrule."""
    interface = host.interface
    if host.shares_machine:
        present = [name for _, name in socket.if_nameindex()]
        interface = "lo0" if "lo0" in present else "lo"
    variables = {
        "PYTHONUNBUFFERED": "1",
        "NCCL_SOCKET_IFNAME": interface,
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_DEBUG": "WARN",
        TIMEOUT_VARIABLE: str(seconds_for(host.settings)),
        # For a shell script that starts torchrun by itself.
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(int(host.grace_seconds)),
    }
    if host.settings.framework:
        # A set's order, as of the labels, must be the same on every rank and in every attempt.
        variables.update({FRAMEWORK_VARIABLE: host.settings.framework, "PYTHONHASHSEED": "0"})
    if host.world_size > 1 and not (host.gpus or host.neuron_cores or host.settings.framework):
        # Otherwise Accelerate joins no group on CPUs, and each rank trains a copy of its own.
        variables["ACCELERATE_USE_CPU"] = "true"
    if not host.shares_machine:
        # NCCL tells hosts apart by their host names, which SageMaker does not set to algo-N.
        variables["NCCL_HOSTID"] = host.name
        variables.update(efa_variables(host.instance_type))
    if not host.is_local and not host.gpus and host.has_nvidia_device:
        variables[HIDDEN_GPU_VARIABLE] = "1"
        variables.pop("ACCELERATE_USE_CPU", None)
    return variables | cache_variables(host)
