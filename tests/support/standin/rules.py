"""What AWS checks in a request and boto3 does not: the model's maxima, patterns and enums, and the documented rules."""

import re
from functools import cache

import botocore.session

from tests.support.standin.wire import Refusal

# The models' patterns are Java's, with Unicode classes that `re` lacks.
_CLASSES = {r"\p{L}": r"\w", r"\p{N}": r"\d", r"\p{Z}": " "}


@cache
def _model(service):
    return botocore.session.get_session().get_service_model(service)


def check_shape(service, operation, parameters):
    faults = list(_faults(_model(service).operation_model(operation).input_shape, parameters, operation))
    if faults:
        raise Refusal("ValidationException", f"{len(faults)} validation errors detected: {'; '.join(faults)}")


def _faults(shape, value, where):
    limits = shape.metadata
    if shape.type_name == "structure":
        yield from (f"{where}.{name} is required" for name in shape.required_members if name not in value)
        for name, item in value.items():
            yield from _faults(shape.members[name], item, f"{where}.{name}")
        return
    size = len(value) if isinstance(value, str | list | dict) else value
    if not limits.get("min", size) <= size <= limits.get("max", size):
        yield f"{where} must be within {limits.get('min')} and {limits.get('max')}, not {size}"
    if "enum" in limits and value not in limits["enum"]:
        yield f"{where} must be one of the enum's values, not {value!r}"
    if pattern := limits.get("pattern"):
        for java, python in _CLASSES.items():
            pattern = pattern.replace(java, python)
        if not re.fullmatch(pattern, value):
            yield f"{where} must satisfy the pattern {limits['pattern']}, and {value!r} does not"
    if shape.type_name == "list":
        for index, item in enumerate(value):
            yield from _faults(shape.member, item, f"{where}[{index}]")
    if shape.type_name == "map":
        for key, item in value.items():
            yield from _faults(shape.key, key, f"a key of {where}")
            yield from _faults(shape.value, item, f"{where}[{key}]")


def check_combinations(request):
    resources, limits = request["ResourceConfig"], request["StoppingCondition"]
    spot = request.get("EnableManagedSpotTraining", False)
    run, wait = limits.get("MaxRuntimeInSeconds", 86400), limits.get("MaxWaitTimeInSeconds")
    channels = [channel["ChannelName"] for channel in request.get("InputDataConfig", [])]
    rules = {
        "MaxRuntimeInSeconds is at most 28 days": run <= 28 * 86400,
        "MaxWaitTimeInSeconds goes with spot, and only with spot": spot == (wait is not None),
        "MaxWaitTimeInSeconds must not be under MaxRuntimeInSeconds": (wait or run) >= run,
        "give one of InstanceType and InstancePreferences": ("InstanceType" in resources)
        != ("InstancePreferences" in resources),
        "InstancePreferences excludes spot": not (spot and "InstancePreferences" in resources),
        "a warm pool excludes spot": not (spot and resources.get("KeepAlivePeriodInSeconds")),
        "channel names must be unique": len(channels) == len(set(channels)),
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise Refusal("ValidationException", "; ".join(broken))
