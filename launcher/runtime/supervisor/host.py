"""What one host knows about its job: SageMaker's config files, the job record and the machine."""

from __future__ import annotations

import json
import os
import subprocess
from functools import cached_property
from pathlib import Path

from launcher.contract import layout as contract
from launcher.contract.hyperparameters import decode_hyperparameter
from launcher.contract.layout import Layout
from launcher.contract.record import JobRecord, RecordError
from launcher.runtime.supervisor.failures import FailureFile, SetupError

_TORCH_PORT = 7777
_PCI_DEVICES, _NVIDIA = Path("/sys/bus/pci/devices"), "0x10de"


class Host:
    def __init__(self, layout: Layout) -> None:
        try:
            self.record = JobRecord.from_json(layout.record.read_bytes())
            self.resources, channels, encoded = (
                json.loads(path.read_bytes())
                for path in (layout.resource_config, layout.input_config, layout.hyperparameters)
            )
        except RecordError as error:
            raise SetupError(str(error)) from error
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot read the job's configuration under {layout.input}: {error}") from error
        self.layout = layout
        self.failure_file = FailureFile(layout)
        self.settings = self.record.settings
        self.channels = {name: config for name, config in channels.items() if name not in contract.HIDDEN_CHANNELS}
        self.hyperparameters = {name: decode_hyperparameter(text) for name, text in encoded.items()}
        self.distributed = self.settings.distribution != "none"
        self.instance_type: str = self.resources.get("current_instance_type", "local")

        self.name: str = self.resources["current_host"]
        # All hosts, in rank order. Like AWS's toolkit, ranks follow the instance group's list, which is not sorted.
        grouped = [name for group in self.resources.get("instance_groups", []) for name in group["hosts"]]
        self.names: list[str] = grouped if grouped and self.distributed else self.resources["hosts"]
        self.index = self.names.index(self.name)
        self.processes = (self.settings.processes_per_host or self.gpus or 1) if self.distributed else 1
        self.world_size = len(self.names) * self.processes

        self.interface: str = self.resources.get("network_interface_name", "eth0")
        self.shares_machine = contract.SHARED_MACHINE_PORT_VARIABLE in os.environ
        self.master_address = "127.0.0.1" if self.shares_machine or len(self.names) == 1 else self.names[0]
        self.master_port = int(os.environ.get(contract.SHARED_MACHINE_PORT_VARIABLE, _TORCH_PORT))

    @property
    def grace_seconds(self) -> float:
        return contract.grace_seconds()

    @property
    def is_local(self) -> bool:
        return self.record.bundle_uri.startswith("file://")

    @property
    def has_nvidia_device(self) -> bool:
        """Whatever the driver says. Hosts that share a machine cannot tell whose it is."""
        vendors = () if self.shares_machine else _PCI_DEVICES.glob("*/vendor")
        return any(vendor.read_text().strip() == _NVIDIA for vendor in vendors)

    @cached_property
    def gpus(self) -> int:
        return self.count_gpus()

    def count_gpus(self) -> int:
        present = sum(line.startswith("GPU ") for line in _output_of("nvidia-smi", "--list-gpus").splitlines())
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return present
        return min(present, sum(device not in ("", "-1") for device in visible.split(",")))

    @cached_property
    def neuron_cores(self) -> int:
        return sum(device.get("nc_count", 0) for device in json.loads(_output_of("neuron-ls", "-j") or "[]"))


def _output_of(*command: str) -> str:
    """Empty where the driver's tool is absent or finds no device."""
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
