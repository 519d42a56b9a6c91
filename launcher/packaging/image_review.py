"""Whether a job's requirements suit the Python and the torch of AWS's image."""

from launcher.packaging.bundle import Bundle
from launcher.plan.findings import Findings
from launcher.plan.gpus import replaces_torch
from launcher.plan.images import aws_version, pythons
from launcher.spec.model import JobSpec


def review_image(spec: JobSpec, bundle: Bundle, findings: Findings) -> None:
    """The host checks again, for any image and for what the requirements bring along."""
    if spec.for_local or not (version := aws_version(spec)):
        return
    code, offered = bundle.code, pythons(spec.distribution)
    if code.pythons and offered[version] and offered[version] not in code.pythons:
        fitting = [each for each, python in offered.items() if python in code.pythons]
        advice = f'Set image.pytorch: "{fitting[-1]}"' if fitting else "Give an image of your own"
        message = f"the project needs Python {code.python_range}, and AWS's image for PyTorch {version} has"
        findings.refuse("requirements", f"{message} {offered[version]}. {advice}, or widen requires-python.")
    for line in bundle.requirement_lines:
        if replaces_torch(version, line) and _holds_on(line, offered[version]):
            fitting = [each for each in offered if not replaces_torch(each, line)]
            advice = f'set image.pytorch: "{fitting[-1]}"' if fitting else "loosen it, or give an image of your own"
            message = f"{line.partition(';')[0].strip()} replaces the torch {version} of AWS's image"
            findings.warn("requirements", f"{message}, which takes gigabytes on each host. To avoid that, {advice}.")


def _holds_on(line: str, python: str | None) -> bool:
    from packaging.requirements import InvalidRequirement, Requirement

    host = {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "os_name": "posix"}
    host |= {"python_version": python, "python_full_version": f"{python}.0"} if python else {}
    try:
        marker = Requirement(line).marker
    except InvalidRequirement:
        return False
    return not marker or marker.evaluate({**host, "extra": ""})
