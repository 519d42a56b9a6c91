"""What one host knows about its job: SageMaker's config files, the job record and the machine."""

from __future__ import annotations

import json
import os
import subprocess
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from launcher.contract import layout as contract
from launcher.contract.layout import Layout
from launcher.contract.record import JobRecord, RecordError, Settings
from launcher.runtime.supervisor.failures import SetupError

_TORCH_PORT = 7777


@dataclass(frozen=True)
class Host:
    layout: Layout
    record: JobRecord
    resources: dict[str, Any]
    channels: dict[str, Any]  # only those that scripts see
    hyperparameters: dict[str, Any]  # decoded, the platform's own included

    @classmethod
    def read(cls, layout: Layout) -> Host:
        try:
            record = JobRecord.from_json(layout.record.read_bytes())
            resources, channels, encoded = (
                json.loads(path.read_bytes())
                for path in (layout.resource_config, layout.input_config, layout.hyperparameters)
            )
        except RecordError as error:
            raise SetupError(str(error)) from error
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read the job's configuration under {layout.input}: {error}") from error
        visible = {name: config for name, config in channels.items() if name not in contract.HIDDEN_CHANNELS}
        return cls(layout, record, resources, visible, {name: _decode(text) for name, text in encoded.items()})

    @property
    def settings(self) -> Settings:
        return self.record.settings

    @property
    def name(self) -> str:
        return self.resources["current_host"]

    @cached_property
    def names(self) -> list[str]:
        """All hosts, in rank order. Like AWS's toolkit, ranks follow the instance group's list, which is not sorted."""
        grouped = [name for group in self.resources.get("instance_groups", []) for name in group["hosts"]]
        return grouped if grouped and self.distributed else self.resources["hosts"]

    @property
    def index(self) -> int:
        return self.names.index(self.name)

    @property
    def distributed(self) -> bool:
        return self.settings.distribution != "none"

    @property
    def processes(self) -> int:
        return (self.settings.processes_per_host or self.gpus or 1) if self.distributed else 1

    @property
    def world_size(self) -> int:
        return len(self.names) * self.processes

    @property
    def interface(self) -> str:
        return self.resources.get("network_interface_name", "eth0")

    @property
    def instance_type(self) -> str:
        return self.resources.get("current_instance_type", "local")

    @property
    def shares_machine(self) -> bool:
        return contract.SHARED_MACHINE_PORT_VARIABLE in os.environ

    @property
    def master_address(self) -> str:
        return "127.0.0.1" if self.shares_machine or len(self.names) == 1 else self.names[0]

    @property
    def master_port(self) -> int:
        return int(os.environ.get(contract.SHARED_MACHINE_PORT_VARIABLE, _TORCH_PORT))

    @property
    def grace_seconds(self) -> float:
        return float(os.environ.get(contract.GRACE_VARIABLE, contract.DEFAULT_GRACE_SECONDS))

    @cached_property
    def gpus(self) -> int:
        present = sum(line.startswith("GPU ") for line in _output_of("nvidia-smi", "--list-gpus").splitlines())
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return present
        return min(present, sum(device not in ("", "-1") for device in visible.split(",")))

    @cached_property
    def neuron_cores(self) -> int:
        return sum(device.get("nc_count", 0) for device in json.loads(_output_of("neuron-ls", "-j") or "[]"))


def _decode(text: str) -> Any:
    # A tuner sends some values bare.
    try:
        return json.loads(text)
    except ValueError:
        return text


def _output_of(*command: str) -> str:
    """Empty where the driver's tool is absent or finds no device."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
