"""A job's record, corrected by its request: an estimator, a tuner or a pipeline may change that after the plan."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from launcher.contract.hyperparameters import decode_hyperparameter, is_platform_parameter
from launcher.contract.placeholders import unescaped
from launcher.contract.record import JobRecord
from launcher.plan.locations import Locations


def as_sent(record: JobRecord, description: Mapping[str, Any]) -> JobRecord:
    name, uri = description["TrainingJobName"], None
    if record.settings.checkpoints.sync == "managed":
        if given := description.get("CheckpointConfig", {}).get("S3Uri"):
            uri = given.rstrip("/") + "/"
        elif name != record.name:
            # A trial has no prefix, and the jobs that resume two trials must not share the record's.
            uri = Locations.of_bundle(record.bundle_uri).checkpoints(name)
    record = record.for_job(name, uri)
    if changed := _changed_hyperparameters(record.spec, description.get("HyperParameters", {})):
        hyperparameters = record.spec.get("hyperparameters", {}) | changed
        record = replace(record, spec=record.spec | {"hyperparameters": hyperparameters})
    return record


def _changed_hyperparameters(spec: Mapping[str, Any], sent: Mapping[str, str]) -> dict[str, Any]:
    planned = spec.get("hyperparameters", {})
    raw = spec.get("aws", {}).get("request", {}).get("HyperParameters") or {}
    changed = {}
    for name, text in sent.items():
        value = decode_hyperparameter(text)
        if is_platform_parameter(name) or name == "mp_parameters" or name in raw:
            continue
        # For AWS's toolkit the request holds `${` where the spec has `$${`.
        if name not in planned or json.dumps(value) not in _spellings(planned[name]):
            changed[name] = value
    return changed


def _spellings(value: Any) -> tuple[str, str]:
    """As JSON, in which 1, 1.0 and true differ."""
    return json.dumps(value), json.dumps(unescaped(value))
