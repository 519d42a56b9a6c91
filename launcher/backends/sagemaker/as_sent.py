"""A job's record, corrected by its request: an estimator, a tuner or a pipeline may change that after the plan."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from launcher.contract.hyperparameters import decode_hyperparameter, is_platform_parameter
from launcher.contract.layout import CHECKPOINT_PREFIX_VARIABLE
from launcher.contract.placeholders import escape, map_leaves, substitute, unescaped
from launcher.contract.record import JobRecord
from launcher.plan.locations import Locations
from launcher.plan.request import INDEX_VARIABLE, MODEL_PARALLEL_PARAMETER
from launcher.spec.load import respec
from launcher.spec.substitute import is_for_container


def as_sent(record: JobRecord, description: Mapping[str, Any]) -> JobRecord:
    name, is_managed = description["TrainingJobName"], record.settings.checkpoints.sync == "managed"
    given = description.get("CheckpointConfig", {}).get("S3Uri") if is_managed else None
    is_trial = is_managed and not given and name != record.name
    record = record.for_job(name, given)
    if is_trial:
        # It has no prefix, and the jobs that resume two trials must not share the record's.
        record = record.for_job(name, Locations.of_bundle(record.bundle_uri).checkpoints(name))
    return replace(record, spec=_spec_as_sent(record.spec, description))


def _spec_as_sent(spec: dict[str, Any], description: Mapping[str, Any]) -> dict[str, Any]:
    raw = spec.get("aws", {}).get("request", {})
    hyperparameters = {
        name: decode_hyperparameter(text)
        for name, text in description.get("HyperParameters", {}).items()
        if not is_platform_parameter(name)
        and name not in (MODEL_PARALLEL_PARAMETER, *(raw.get("HyperParameters") or ()))
    }
    env = {
        name: text
        for name, text in description.get("Environment", {}).items()
        if name not in (CHECKPOINT_PREFIX_VARIABLE, INDEX_VARIABLE, *(raw.get("Environment") or ()))
    }
    for section, sent in (("hyperparameters", hyperparameters), ("env", env)):
        planned = spec.get(section, {})
        changed = [
            name for name in sent if name not in planned or json.dumps(sent[name]) not in _spellings(planned[name])
        ]
        if changed:
            # Our supervisor fills in the hyperparameters, and the variables that the spec names.
            filled = () if respec(spec).uses_toolkit else planned if section == "env" else sent
            spec = spec | {section: planned | {name: _as_written(sent[name], name in filled) for name in changed}}
    return spec


def _spellings(value: Any) -> tuple[str, str]:
    """For AWS's toolkit a request has `${` where the spec has `$${`. As JSON, in which 1, 1.0 and true differ."""
    return json.dumps(value), json.dumps(unescaped(value))


def _as_written(value: Any, was_filled: bool) -> Any:
    """What a spec must say for a script to get the same again. Nothing but the host has filled it in."""

    def literal(name: str) -> str | None:
        return None if is_for_container(name) else f"${{{name}}}"

    return map_leaves(value, lambda _, text: substitute(text, literal, final=False) if was_filled else escape(text))
