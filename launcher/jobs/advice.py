"""The change that would help, for each kind of failure, in the numbers of the job's own spec."""

from __future__ import annotations

import re
from typing import Any

from launcher.jobs.status import TIME_LIMITS, Status
from launcher.plan.instances import find_instance
from launcher.runtime.durations import format_duration


def advice_for(kind: str, message: str, status: Status, spec: dict[str, Any]) -> str:
    name, resume = status.name, f"launch resume {status.name}"
    instance = find_instance(status.instance_type or "") if status.backend == "sagemaker" else None
    match kind:
        case "none":
            return ""
        case "script":
            return f"Mend the script. To reproduce it here with the code that ran: launch local --from-job {name}"
        case "import":
            missing = re.search(r"No module named '([^'.]+)", message)
            module = missing[1] if missing else "the module"
            return f"Add the package that provides {module} to `requirements`. If it is your own code, name it under `include`."
        case "data":
            channels = ", ".join(spec.get("inputs", {})) or "none"
            return f"Check the files under `inputs` (this job's channels: {channels}). `launch plan` lists the files that ship."
        case "gpu-memory":
            memory = f" than {instance.gpu_memory_mib / 1024:.0f} GiB" if instance and instance.gpu_memory_mib else ""
            return f"{_smaller_micro_batch(spec, resume)} Or use bfloat16, or an instance type with more GPU memory{memory}."
        case "host-memory":
            memory = f" than {instance.memory_mib / 1024:.0f} GiB" if instance and instance.memory_mib else ""
            return f"Use fewer loader workers, or a resources.instance_type with more memory{memory}."
        case "disk":
            size = spec.get("resources", {}).get("volume_gb")
            return f"Keep fewer checkpoints, or raise the volume: {resume} --set resources.volume_gb={2 * size if size else 'GB'}"
        case "network" if spec.get("aws", {}).get("network_isolation"):
            return "aws.network_isolation blocks every outside call. Pass what the script downloads as an input."
        case "network":
            return f"If it was passing, {resume} goes on. In a VPC, aws.security_groups must admit the group itself, and the subnets need a route out."
        case "stall":
            return (
                "Every rank must reach the same collectives. If that rank was only slow, raise resources.stall_timeout."
            )
        case "non-finite":
            rate = spec.get("scaling", {}).get("base_lr")
            lower = f"{resume} --set scaling.base_lr={rate / 2:g}" if rate else "set it in the spec and start again"
            return f"Clip the gradients, prefer bfloat16 to float16, or lower the learning rate: {lower}"
        case "capacity":
            return f"This is not your code: AWS had no {status.instance_type} free. List other choices under resources.fallback, or try again later."
        case "quota":
            return f"Ask for more {status.instance_type} in the Service Quotas console, or lower resources.instance_count. `launch doctor SPEC` shows the quota."
        case "permission" if status.backend == "local":
            return "Check the owner of that file, or the credentials that the script uses."
        case "permission":
            return (
                "Give the job's role (aws.role) that permission. `launch doctor SPEC` prints the policy that it needs."
            )
        case "timeout":
            return _more_time(status, spec, resume)
        case "stopped":
            return f"Continue it: {resume}"
    return f"Nothing recorded shows the cause. Read the end of the log: launch logs {name} --tail 200"


def _smaller_micro_batch(spec: dict[str, Any], resume: str) -> str:
    scaling = spec.get("scaling", {})
    if scaling.get("device_batch", 0) > 1 and scaling.get("global_batch"):
        return f"Halve the micro-batch, which keeps the global batch: {resume} --set scaling.device_batch={scaling['device_batch'] // 2}."
    return "Set scaling.global_batch with a smaller scaling.device_batch, so that a step is several micro-batches."


def _more_time(status: Status, spec: dict[str, Any], resume: str) -> str:
    resources = spec.get("resources", {})
    key = TIME_LIMITS[status.phase or ""]
    limit = (spec.get("spot", {}).get("max_wait") if key == "spot.max_wait" else resources.get("max_run")) or 0
    budget = " resources.max_cost also limits the time." if resources.get("max_cost") else ""
    return (
        f"Continue it: {resume}"
        + (f" --set {key}={format_duration(2 * limit)}" if limit else "")
        + (f"\n{budget.strip()}" if budget else "")
    )
