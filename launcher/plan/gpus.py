"""Which GPU each instance family has, and whether the torch in AWS's image has code for it."""

from typing import NamedTuple

from launcher.plan.choices import clusters
from launcher.plan.findings import Findings
from launcher.plan.images import aws_version, versions_in
from launcher.spec.model import JobSpec


class Gpu(NamedTuple):
    name: str
    capability: int  # as in sm_75


_OF_FAMILY = {
    "p2": Gpu("K80", 37),
    "p3": Gpu("V100", 70),
    "p3dn": Gpu("V100", 70),
    "g4dn": Gpu("T4", 75),
    "p4d": Gpu("A100", 80),
    "p4de": Gpu("A100", 80),
    "g5": Gpu("A10G", 86),
    "g6": Gpu("L4", 89),
    "g6e": Gpu("L40S", 89),
    "p5": Gpu("H100", 90),
    "p5e": Gpu("H200", 90),
    "p5en": Gpu("H200", 90),
    "p6-b200": Gpu("B200", 100),
    "p6e-gb200": Gpu("GB200", 100),
    "p6-b300": Gpu("B300", 103),
    "g7": Gpu("RTX PRO 4500", 120),
    "g7e": Gpu("RTX PRO 6000", 120),
}
# From each version on, the oldest and the newest GPU that its wheel was built for. That depends on the CUDA which AWS
# chose: 11.8, then 12.1 to 12.6, 12.8, 12.9 and 13. PyTorch took Volta out of 2.7's wheel, and put it back for 2.8.
# AWS's support for the K80 ended with 1.12.
_BUILT_FOR = {(2, 0): (50, 90), (2, 7): (75, 120), (2, 8): (70, 120), (2, 9): (75, 120)}


def gpu_of(instance_type: str) -> Gpu | None:
    """None also for a family that is newer than this table."""
    return _OF_FAMILY.get(instance_type.removeprefix("ml.").partition(".")[0])


def check_gpus(spec: JobSpec, region: str, findings: Findings) -> None:
    """Such a job would start, be billed, and fail at its first kernel. Other images than AWS's are not known."""
    if not (version := aws_version(spec)):
        return
    gpus = {cluster: gpu for cluster in clusters(spec) if (gpu := gpu_of(cluster.instance_type))}
    unfit = {cluster: gpu for cluster, gpu in gpus.items() if not _runs(version, gpu)}
    if not unfit:
        return
    offered = versions_in(region, spec.distribution)
    if fitting := [each for each in offered if all(_runs(each, gpu) for gpu in gpus.values())]:
        instead = " in place of this image" * bool(spec.image.uri or spec.image.base)
        advice = f'Set image.pytorch: "{fitting[-1]}"{instead}, or choose another instance type.'
    else:
        advice = f"None of AWS's images in {region} suits all of this spec's GPUs. Choose another instance type."
    replaced = isinstance(spec.requirements, list) and any(replaces_torch(version, it) for it in spec.requirements)
    for cluster, gpu in unfit.items():
        if len(cluster.key) > 1 and cluster.instance_type == spec.resources.instance_type:
            continue
        key = (*cluster.key, "instance_type")
        fact = f"AWS's image for PyTorch {version} has no code for the {gpu.name} of {cluster.instance_type}."
        if replaced:
            findings.warn(key, f"{fact} The torch in requirements must be built for sm_{gpu.capability}.")
        else:
            findings.refuse(key, f"{fact} {advice}")


def _runs(version: str, gpu: Gpu) -> bool:
    numbers = tuple(map(int, version.split(".")))
    oldest, newest = _BUILT_FOR[max(since for since in _BUILT_FOR if since <= numbers)]
    return oldest <= gpu.capability <= newest


def replaces_torch(version: str, line: str) -> bool:
    """pip keeps the image's torch if that meets the requirement. Its patch release is not always known."""
    from packaging.requirements import InvalidRequirement, Requirement

    try:
        wanted = Requirement(line)
    except InvalidRequirement:
        return False
    is_met = not wanted.url and any(f"{version}.{patch}" in wanted.specifier for patch in range(10))
    return wanted.name.lower() == "torch" and not is_met
