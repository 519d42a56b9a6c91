"""The variables that AWS's training toolkit gives a script, derived from the same files."""

from __future__ import annotations

import json
import os
import shutil
from typing import Any

from launcher.contract.hyperparameters import STANDARD_PARAMETERS, is_platform_parameter
from launcher.runtime.supervisor.host import Host

_DISTRIBUTION_FLAGS = ("torch_distributed", "pytorch_ddp", "distributed_dataparallel", "mpi")


def toolkit_variables(host: Host, hyperparameters: dict[str, Any], arguments: list[str]) -> dict[str, str]:
    layout, given = host.layout, host.hyperparameters
    program = host.record.code.entrypoint
    framework = {
        name: value for name, value in given.items() if is_platform_parameter(name) and name not in STANDARD_PARAMETERS
    }
    groups = {group["instance_group_name"]: group for group in host.resources.get("instance_groups", [])}
    own_group = host.resources.get("current_group_name", "homogeneousCluster")
    flagged = any(framework.get(f"sagemaker_{flag}_enabled") for flag in _DISTRIBUTION_FLAGS)
    distributed_groups = framework.get("sagemaker_distribution_instance_groups", [own_group] if flagged else [])
    distributed_hosts = [name for key, group in groups.items() if key in distributed_groups for name in group["hosts"]]
    # These keys of SM_TRAINING_ENV also have a variable of the same name.
    exported = {
        "current_host": host.name,
        "current_instance_group": own_group,
        "current_instance_group_hosts": groups.get(own_group, {}).get("hosts", []),
        "current_instance_type": host.instance_type,
        "distribution_instance_groups": distributed_groups,
        "framework_module": os.environ.get("SAGEMAKER_TRAINING_MODULE"),
        "hosts": host.resources["hosts"],
        "input_config_dir": str(layout.config),
        "input_data_config": host.channels,
        "input_dir": str(layout.input),
        "instance_groups": list(groups),
        "instance_groups_dict": groups,
        "is_hetero": len(groups) > 1,
        "log_level": given.get("sagemaker_container_log_level", 20),
        "model_dir": str(layout.model),
        "module_dir": given.get("sagemaker_submit_directory", str(layout.code)),
        "module_name": program.removesuffix(".py"),
        "network_interface_name": host.interface,
        "num_cpus": os.cpu_count(),
        "num_gpus": host.gpus,
        "num_neurons": host.neuron_cores,
        "output_data_dir": str(layout.output_data),
        "output_dir": str(layout.output),
        "output_intermediate_dir": str(layout.output / "intermediate"),
        "resource_config": host.resources,
        "user_entry_point": program,
    }
    training_env: dict[str, Any] = {
        **exported,
        "additional_framework_parameters": framework,
        "channel_input_dirs": {name: str(layout.channel(name)) for name in host.channels},
        "distribution_hosts": distributed_hosts if groups else host.resources["hosts"],
        "hyperparameters": hyperparameters,
        "is_master": host.index == 0,
        "is_modelparallel_enabled": None,
        "is_smddpmprun_installed": bool(shutil.which("smddpmprun")),
        "is_smddprun_installed": bool(shutil.which("smddprun")),
        "job_name": os.environ.get("TRAINING_JOB_NAME"),
        "master_hostname": host.names[0],
        "topology": host.resources.get("topology", []),
    }
    values = {
        **exported,
        **({"topology": training_env["topology"]} if training_env["topology"] else {}),
        "training_env": training_env,
        "hps": hyperparameters,
        "user_args": arguments,
        "framework_params": framework,
        "channels": sorted(host.channels),
        **{f"channel_{name}": path for name, path in training_env["channel_input_dirs"].items()},
        **{f"hp_{name}": value for name, value in hyperparameters.items()},
    }
    return {
        # A variable's name cannot hold an equals sign. Such a hyperparameter is still in SM_HPS.
        **{f"SM_{key.upper()}": _text(value) for key, value in values.items() if "=" not in key},
        "CURRENT_HOST": host.name,
        "SAGEMAKER_JOB_NAME": given.get("sagemaker_job_name", ""),
        "SAGEMAKER_REGION": given.get("sagemaker_region") or host.settings.region or "",
    }


def _text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, separators=(",", ":"))
