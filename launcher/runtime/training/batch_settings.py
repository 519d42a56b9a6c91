"""Merges the three sources of `scaling`: a script's flags, the spec, and the script's defaults."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from launcher.contract.scaling import RULES, ScalingError

_BATCH_KEYS = ("global_batch", "device_batch")
_LR_KEYS = ("base_lr", "base_batch", "rule")
_DEFAULT_DEVICE_BATCH = 32


def merge_scaling(
    flags: Mapping[str, Any], spec: Mapping[str, Any], defaults: Mapping[str, Any], say: Callable[[str], None]
) -> dict[str, Any]:
    flags, spec, merged = _checked(flags), _checked(spec), _checked(defaults)
    # `launch plan` cannot see the defaults, so they stay out of whatever the spec has a say in.
    for keys in (_BATCH_KEYS, _LR_KEYS):
        if any(key in spec for key in keys):
            merged = {key: value for key, value in merged.items() if key not in keys}
    for key, value in flags.items():
        if spec.get(key, value) != value:
            say(f"The script sets scaling.{key} to {value}, which overrides the spec's {spec[key]}.")
    merged |= spec | flags
    if not any(key in merged for key in _BATCH_KEYS):
        merged["device_batch"] = _DEFAULT_DEVICE_BATCH
    return merged


def _checked(settings: Mapping[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in settings.items() if value is not None}
    for key, value in given.items():
        if key not in _BATCH_KEYS + _LR_KEYS:
            raise ScalingError(key, f"unknown key. The keys are {', '.join(_BATCH_KEYS + _LR_KEYS)}.")
        if key == "rule" and value not in RULES:
            raise ScalingError(key, f"{value!r} is not one of {', '.join(RULES)}.")
        if key == "base_lr" and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise ScalingError(key, f"{value!r} is not a learning rate. Give a number from 0 up.")
        if key.endswith("_batch") and not (isinstance(value, int) and value > 0):
            raise ScalingError(key, f"{value!r} is not a batch size. Give a whole number from 1 up.")
    return given
