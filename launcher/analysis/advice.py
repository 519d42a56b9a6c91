"""The change that would help, for each kind of failure, in the numbers of the job's own spec."""

import re
from typing import Any

from launcher.jobs.status import TIME_LIMITS, Status
from launcher.plan.instances import find_instance
from launcher.units import format_duration

_ADVICE = {
    "none": "",
    "script": "Mend the script. To reproduce it here with the code that ran: launch local --from-job {job}",
    "import": "Add the package that provides {module} to `requirements`. If it is your own code, name it under "
    "`include`.",
    "data": "Check the files under `inputs` (this job's channels: {channels}). `launch plan` lists those that ship.",
    "gpu-memory": "Use bfloat16, an instance type with more GPU memory{gpu_memory}, or a smaller scaling.device_batch "
    "under the same scaling.global_batch{halved_batch}",
    "host-memory": "Use fewer loader workers, or a resources.instance_type with more memory{host_memory}.",
    "disk": "Keep fewer checkpoints, or raise resources.volume_gb{doubled_volume}",
    "network": "If it was passing, `launch resume {job}` goes on. In a VPC, aws.security_groups must admit the group "
    "itself, and the subnets need a route out.",
    "stall": "Every rank must reach the same collectives. If that rank was only slow, raise resources.stall_timeout.",
    "non-finite": "Clip the gradients, prefer bfloat16 to float16, or lower the learning rate{halved_lr}",
    "capacity": "This is not your code: AWS had no {instance} free. List other choices under resources.fallback, or "
    "try again later.",
    "quota": "Ask for more {instance} in the Service Quotas console, or lower resources.instance_count. "
    "`launch doctor SPEC` shows the quota.",
    "permission": "Give the job's role (aws.role) that permission. `launch doctor SPEC` prints the policy it needs.",
    "timeout": "Continue it with `launch resume {job}`, or with a higher {limit}{doubled_limit}",
    "stopped": "Continue it: launch resume {job}",
    "unknown": "Nothing recorded shows the cause. Read the end of the log: launch logs {job} --tail 200",
}
_ARGPARSE = re.compile(r": error: (the following arguments|unrecognized arguments|ambiguous option|argument \S+:)")


def advice_for(kind: str, message: str, status: Status, spec: dict[str, Any]) -> str:
    if kind == "script" and _ARGPARSE.search(message):
        given = ", ".join(spec.get("hyperparameters", {})) or "none"
        return f"Mend `hyperparameters` (this job's: {given}) or `args`: the script refused its command line."
    if kind == "network" and spec.get("aws", {}).get("network_isolation"):
        return "aws.network_isolation blocks every outside call. Pass what the script downloads as an input."
    if kind == "capacity" and spec.get("resources", {}).get("fallback"):
        return f"This is not your code. `launch wait {status.name}` follows the run through resources.fallback."
    if kind == "disk" and status.backend == "local":
        return "Free some space on this machine, as `launch clean` does, or set LAUNCH_HOME to a larger disk."
    if kind == "permission" and status.backend == "local":
        return "Check the owner of that file, or the credentials that the script uses."

    def resume_with(key: str, value: object) -> str:
        return f": launch resume {status.name} --set {key}={value}" if value else "."

    def than(mebibytes: int | None) -> str:
        return f" than {mebibytes / 1024:.0f} GiB" if mebibytes else ""

    scaling, resources = spec.get("scaling", {}), spec.get("resources", {})
    instance = find_instance(status.instance_type or "") if status.backend == "sagemaker" else None
    module = re.search(r"No module named '([^'.]+)", message)
    limit = TIME_LIMITS.get(status.phase or "", "resources.max_run")
    section, _, key = limit.partition(".")
    seconds = spec.get(section, {}).get(key)
    if limit == "resources.max_run" and resources.get("max_cost"):
        limit, seconds = "resources.max_run and resources.max_cost", None
    longer = seconds and format_duration(2 * seconds)
    if longer and key == "max_run" and (max_wait := (spec.get("spot") or {}).get("max_wait")):
        # It counts the running too, and may not be the shorter one.
        longer += f" --set spot.max_wait={format_duration(max_wait + seconds)}"
    advice = _ADVICE.get(kind, _ADVICE["unknown"]).format(
        job=status.name,
        instance=status.instance_type,
        module=module[1] if module else "the module",
        channels=", ".join(spec.get("inputs", {})) or "none",
        gpu_memory=than(instance.gpu_memory_mib if instance else None),
        host_memory=than(instance.memory_mib if instance else None),
        halved_batch=resume_with(
            "scaling.device_batch", "global_batch" in scaling and scaling.get("device_batch", 0) // 2
        ),
        halved_lr=resume_with("scaling.base_lr", scaling.get("base_lr", 0) / 2),
        doubled_volume=resume_with("resources.volume_gb", 2 * resources.get("volume_gb", 0)),
        limit=limit,
        doubled_limit=resume_with(limit, longer),
    )
    # Both commands need the job's record.
    sentences = re.split(r"(?<=\.) ", advice)
    return " ".join(each for each in sentences if spec or not re.search("launch (resume|local)", each))
