"""A request's hyperparameters: how they are written, and which of them are not the script's."""

from __future__ import annotations

import json
from typing import Any

TUNING_PARAMETER = "_tuning_objective_metric"  # a tuner gives it to each trial
STANDARD_PARAMETERS = (
    "sagemaker_program",
    "sagemaker_submit_directory",
    "sagemaker_enable_cloudwatch_metrics",
    "sagemaker_region",
    "sagemaker_container_log_level",
    "sagemaker_job_name",
    "sagemaker_s3_output",
    "default_user_module_name",
    TUNING_PARAMETER,
)


def is_platform_parameter(name: str) -> bool:
    """Whether a hyperparameter is addressed to SageMaker, and so hidden from the script."""
    return name.startswith("sagemaker_") or name in STANDARD_PARAMETERS


def decode_hyperparameter(text: str) -> Any:
    """launch sends JSON, but a tuner, another tool or aws.request may send a value bare."""
    try:
        return json.loads(text)
    except ValueError:
        return text
