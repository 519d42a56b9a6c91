"""Checks a request against the limits in botocore's service model, most of which boto3 lets through."""

import re
from collections.abc import Iterator
from typing import Any

from launcher.plan.findings import Findings
from launcher.plan.service_model import shapes
from launcher.spec.explain import did_you_mean
from launcher.spec.origins import KeyPath

Fault = tuple[KeyPath, str]

_TYPES: dict[str, tuple[Any, str]] = {
    "structure": (dict, "a mapping"),
    "map": (dict, "a mapping"),
    "list": (list, "a list"),
    "string": (str, "text"),
    "boolean": (bool, "true or false"),
    "integer": (int, "a whole number"),
    "long": (int, "a whole number"),
}
# A type that is newer than the installed botocore gets a warning from the instance table instead.
_OPEN_ENUMS = ("TrainingInstanceType",)
_FORMS = {
    "RoleArn": "a role's ARN, as in arn:aws:iam::123456789012:role/NAME",
    "S3Uri": "an S3 URI, as in s3://bucket/prefix/",
    "ChannelName": "made of letters, digits, dots, dashes and underscores",
    "TagKey": "made of letters, digits, spaces and _.:/=+-@",
    "TagValue": "made of letters, digits, spaces and _.:/=+-@",
}
_SPEC_KEYS = {
    "RoleArn": "aws.role",
    "TrainingImage": "image.uri",
    "MetricDefinitions": "metrics",
    "HyperParameters": "hyperparameters",
    "Environment": "env",
    "InputDataConfig": "inputs",
    "Tags": "aws.tags",
    "S3OutputPath": "aws.output_uri",
    "KmsKeyId": "aws.kms_key",
    "VolumeKmsKeyId": "aws.kms_key",
    "CheckpointConfig": "checkpoints.uri",
    "Subnets": "aws.subnets",
    "SecurityGroupIds": "aws.security_groups",
    "KeepAlivePeriodInSeconds": "resources.keep_alive",
    "TrainingPlanArn": "resources.training_plan",
    "TrainingPlanArns": "resources.training_plan",
    "MaxPendingTimeInSeconds": "resources.wait",
    "ResourceConfig": "resources",
}
_ENTRY_NAMES = {"InputDataConfig": "ChannelName", "Tags": "Key", "MetricDefinitions": "Name"}
_ADVICE = {
    "HyperParameters": " That counts its JSON encoding and launch's own entries. Ship long values as a file.",
    "InputDataConfig": " launch adds two channels of its own.",
}


def check_limits(request: dict[str, Any], findings: Findings) -> None:
    refused = {problem.key for problem in findings.problems}
    for path, message in _faults(request, "CreateTrainingJobRequest", ()):
        key = _spec_key(request, path, findings.spec.aws.request)
        if findings.spec.problem(key, "").key not in refused:
            findings.refuse(key, message + (_ADVICE.get(str(path[0]), "") if "at most" in message and path else ""))


def _faults(value: Any, shape_name: str, path: KeyPath) -> Iterator[Fault]:
    shape = shapes()[shape_name]
    python_type, wording = _TYPES.get(shape["type"], (object, ""))
    if not isinstance(value, python_type):
        yield path, f"must be {wording}."
    elif shape["type"] == "structure":
        yield from ((path, f"needs {name}.") for name in shape.get("required", []) if name not in value)
        for name, member in value.items():
            if name in shape["members"]:
                yield from _faults(member, shape["members"][name]["shape"], (*path, name))
            else:
                yield (*path, name), "is no field of CreateTrainingJob." + did_you_mean(name, shape["members"])
    elif fault := _bound_fault(value, shape) or _form_fault(value, shape, shape_name):
        yield path, fault
    elif shape["type"] == "list":
        for index, member in enumerate(value):
            yield from _faults(member, shape["member"]["shape"], (*path, index))
    elif shape["type"] == "map":
        for name, member in value.items():
            yield from ((at, f"its name {fault}") for at, fault in _faults(name, shape["key"]["shape"], (*path, name)))
            yield from _faults(member, shape["value"]["shape"], (*path, name))


def _bound_fault(value: Any, shape: dict[str, Any]) -> str | None:
    is_number = isinstance(value, int | float)
    size = value if is_number else len(value)
    unit = "" if is_number else " characters" if isinstance(value, str) else " entries"
    if size > shape.get("max", size):
        return f"is {size:,}{unit}, and SageMaker takes at most {shape['max']:,}."
    if size < shape.get("min", size):
        return f"is {size:,}{unit}, and SageMaker takes at least {shape['min']:,}."
    return None


def _form_fault(value: Any, shape: dict[str, Any], shape_name: str) -> str | None:
    # Not checked: what has yet to be looked up, and the file:// URIs that stand for S3 in a local run.
    if not isinstance(value, str) or (shape_name == "S3Uri" and value.startswith("file://")) or _is_pending(value):
        return None
    if "enum" in shape and shape_name not in _OPEN_ENUMS and value not in shape["enum"]:
        return f"must be one of {', '.join(shape['enum'])}, not {value!r}."
    if "pattern" in shape and not re.fullmatch(_python_pattern(shape["pattern"]), value):
        return f"{value!r} is not {_FORMS.get(shape_name) or 'of the form ' + shape['pattern']}."
    return None


def _is_pending(value: str) -> bool:
    return "${secret:" in value or "${job:" in value


def _python_pattern(pattern: str) -> str:
    """The model's patterns are Java's, whose Unicode classes `re` lacks."""
    return re.sub(r"\\p\{(\w+)\}", lambda match: r" \xa0" if match[1] == "Z" else r"\w", pattern)


def _spec_key(request: dict[str, Any], path: KeyPath, passed_through: Any) -> KeyPath:
    """The key of the spec that gave the request's field at `path`."""
    for depth, key in enumerate(path):
        if not isinstance(passed_through, dict) or key not in passed_through:
            break
        passed_through = passed_through[key]
        if not isinstance(passed_through, dict) or depth == len(path) - 1:
            return ("aws", "request", *path)

    found: KeyPath = ("aws", "request")
    value: Any = request
    for depth, key in enumerate(path):
        value = value[key]
        field = path[depth - 1] if depth else None
        if field in ("HyperParameters", "Environment"):
            return (*found, key)
        if field in _ENTRY_NAMES:
            return (*found, value[_ENTRY_NAMES[str(field)]])
        if key in _SPEC_KEYS:
            found = tuple(_SPEC_KEYS[str(key)].split("."))
    return found
