"""A job's record, corrected by its request: an estimator, a tuner or a pipeline may change that after the plan."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from launcher.contract.hyperparameters import decode_hyperparameter, is_platform_parameter
from launcher.contract.layout import CHECKPOINT_PREFIX_VARIABLE
from launcher.contract.placeholders import CHANNEL_PREFIX, escape, map_leaves, substitute, unescaped
from launcher.contract.record import JobRecord
from launcher.plan.locations import Locations
from launcher.plan.request import INDEX_VARIABLE, MODEL_PARALLEL_PARAMETER
from launcher.spec.load import respec
from launcher.spec.substitute import is_for_container, placeholders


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
    sections = {"hyperparameters": ("HyperParameters", hyperparameters), "env": ("Environment", env)}
    original, channels = spec, _s3_inputs(description) | spec.get("inputs", {})
    for section, (field, sent) in sections.items():
        planned = spec.get(section, {})
        # A description without the whole field is no proof that the job ran without it.
        kept = {name: value for name, value in planned.items() if name in description.get(field, planned)}
        changed = [name for name in sent if name not in kept or json.dumps(sent[name]) not in _spellings(kept[name])]
        if changed or len(kept) < len(planned):
            # Our supervisor fills in the hyperparameters, and the variables that the spec names.
            filled = () if respec(original).uses_toolkit else planned if section == "env" else sent
            written = {name: _as_written(sent[name], name in filled, channels) for name in changed}
            spec = spec | {section: kept | written}
    return spec if spec is original else _with_named_inputs(spec, channels)


def _with_named_inputs(spec: dict[str, Any], channels: Mapping[str, Any]) -> dict[str, Any]:
    """A spec must have the inputs that its texts name, also those that were given to `fit()`."""
    named = {name for _, name in placeholders([spec.get("hyperparameters", {}), spec.get("env", {})])}
    needed = {name: each for name, each in channels.items() if CHANNEL_PREFIX + name in named}
    return spec | {"inputs": spec.get("inputs", {}) | needed}


def _s3_inputs(description: Mapping[str, Any]) -> dict[str, Any]:
    """The job's channels from S3 that a spec can describe."""
    usual = description.get("AlgorithmSpecification", {}).get("TrainingInputMode", "File")
    return {
        each["ChannelName"]: {
            "uri": source["S3Uri"],
            "mode": mode,
            "sharded": source.get("S3DataDistributionType") == "ShardedByS3Key",
            "manifest": source.get("S3DataType") == "ManifestFile",
        }
        for each in description.get("InputDataConfig", [])
        if (source := each["DataSource"].get("S3DataSource")) and (mode := each.get("InputMode", usual)) != "Pipe"
    }


def _spellings(value: Any) -> tuple[str, str]:
    """For AWS's toolkit a request has `${` where the spec has `$${`. As JSON, in which 1, 1.0 and true differ."""
    return json.dumps(value), json.dumps(unescaped(value))


def _as_written(value: Any, was_filled: bool, channels: Collection[str]) -> Any:
    """What a spec must say for a script to get the same again. Nothing but the host has filled it in."""

    def literal(name: str) -> str | None:
        is_unknown = name.startswith(CHANNEL_PREFIX) and name.removeprefix(CHANNEL_PREFIX) not in channels
        return None if is_for_container(name) and not is_unknown else f"${{{name}}}"

    return map_leaves(value, lambda _, text: substitute(text, literal, final=False) if was_filled else escape(text))
