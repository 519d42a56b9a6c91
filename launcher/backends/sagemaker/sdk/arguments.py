"""A plan's request, read backwards into the arguments of the SDK's PyTorch estimator."""

from collections.abc import Iterator
from typing import Any, TypeVar

from sagemaker import Session
from sagemaker.inputs import TrainingInput
from sagemaker.pytorch import PyTorch

from launcher.aws.account import Account
from launcher.aws.errors import translated
from launcher.contract.hyperparameters import decode_hyperparameter
from launcher.errors import SpecError
from launcher.plan.model import Plan
from launcher.plan.names import without_suffix
from launcher.plan.request import estimator_flags
from launcher.spec.model import JobSpec

_Estimator = TypeVar("_Estimator", bound=PyTorch)

_REGISTRY = "AlgorithmSpecification.TrainingImageConfig.TrainingRepository"
_COMPRESSION = "OutputDataConfig.CompressionType"
_ARGUMENTS = {
    "RoleArn": "role",
    "AlgorithmSpecification.TrainingImage": "image_uri",
    "AlgorithmSpecification.TrainingInputMode": "input_mode",
    "AlgorithmSpecification.ContainerEntrypoint": "container_entry_point",
    "AlgorithmSpecification.ContainerArguments": "container_arguments",
    "AlgorithmSpecification.MetricDefinitions": "metric_definitions",
    "AlgorithmSpecification.EnableSageMakerMetricsTimeSeries": "enable_sagemaker_metrics",
    f"{_REGISTRY}AccessMode": "training_repository_access_mode",
    f"{_REGISTRY}AuthConfig.TrainingRepositoryCredentialsProviderArn": "training_repository_credentials_provider_arn",
    "Environment": "environment",
    "OutputDataConfig.S3OutputPath": "output_path",
    "OutputDataConfig.KmsKeyId": "output_kms_key",
    _COMPRESSION: "disable_output_compression",
    "ResourceConfig.InstanceType": "instance_type",
    "ResourceConfig.InstanceCount": "instance_count",
    "ResourceConfig.VolumeSizeInGB": "volume_size",
    "ResourceConfig.VolumeKmsKeyId": "volume_kms_key",
    "ResourceConfig.KeepAlivePeriodInSeconds": "keep_alive_period_in_seconds",
    "ResourceConfig.TrainingPlanArn": "training_plan",
    "ResourceConfig.InstancePlacementConfig": "instance_placement_config",
    "StoppingCondition.MaxRuntimeInSeconds": "max_run",
    "StoppingCondition.MaxWaitTimeInSeconds": "max_wait",
    "EnableManagedSpotTraining": "use_spot_instances",
    "CheckpointConfig.S3Uri": "checkpoint_s3_uri",
    "CheckpointConfig.LocalPath": "checkpoint_local_path",
    "VpcConfig.Subnets": "subnets",
    "VpcConfig.SecurityGroupIds": "security_group_ids",
    "EnableNetworkIsolation": "enable_network_isolation",
    "EnableInterContainerTrafficEncryption": "encrypt_inter_container_traffic",
    "Tags": "tags",
    "ProfilerConfig.DisableProfiler": "disable_profiler",
    "RetryStrategy.MaximumRetryAttempts": "max_retry_attempts",
    "InfraCheckConfig.EnableInfraCheck": "enable_infra_check",
    "RemoteDebugConfig.EnableRemoteDebug": "enable_remote_debug",
    "SessionChainingConfig.EnableSessionTagChaining": "enable_session_tag_chaining",
}
_CARRIED_OTHERWISE = ("TrainingJobName", "HyperParameters", "InputDataConfig")
_SPEC_KEYS = {
    "ResourceConfig.InstancePreferences": "resources.fallback",
    "StoppingCondition.MaxPendingTimeInSeconds": "resources.wait",
}
# The estimator derives launch's other flags from its own arguments.
_FLAG_WITHOUT_ARGUMENT = "sagemaker_mpi_num_of_processes_per_host"
_NO_TELEMETRY = {"SchemaVersion": "1.0", "SageMaker": {"PythonSDK": {"Modules": {"TelemetryOptOut": True}}}}


def plain_session(account: Account, **clients: Any) -> Session:
    """It reads none of the SDK's own defaults files, so the spec alone decides the request."""
    with translated("starting the SageMaker SDK"):
        return Session(account.boto3_session(), sagemaker_config=_NO_TELEMETRY, **clients)


def check_sendable(spec: JobSpec, plan: Plan) -> None:
    """Raises SpecError for what the request holds and the estimator has no argument for."""
    if beyond := [name for name, _ in _fields(plan.request, "") if name not in (*_ARGUMENTS, *_CARRIED_OTHERWISE)]:
        message = "the SDK's estimator cannot send {}. Remove it, or use plain `launch submit`."
        raise SpecError(
            spec.problem(_SPEC_KEYS.get(name, f"aws.request.{name}"), message.format(name)) for name in beyond
        )


def send(account: Account, spec: JobSpec, plan: Plan) -> None:
    """Has the SDK's own estimator create the job, after the uploads."""
    session = plain_session(account, sagemaker_client=account.client("sagemaker"))
    estimator_for(PyTorch, spec, plan, session).fit(channels(plan), wait=False, job_name=plan.name)


def estimator_for(kind: type[_Estimator], spec: JobSpec, plan: Plan, session: Session) -> _Estimator:
    check_sendable(spec, plan)
    given = plan.request["HyperParameters"]
    derived = estimator_flags(spec, plan.record, session.boto_region_name).keys() - {_FLAG_WITHOUT_ARGUMENT}
    estimator = kind(
        entry_point=plan.record.code.entrypoint,
        source_dir=plan.record.bundle_uri,
        hyperparameters={key: decode_hyperparameter(text) for key, text in given.items() if key not in derived},
        base_job_name=without_suffix(plan.name),
        debugger_hook_config=False,
        sagemaker_session=session,
        **{
            _ARGUMENTS[name]: value == "NONE" if name == _COMPRESSION else value
            for name, value in _fields(plan.request, "")
            if name in _ARGUMENTS
        },
    )
    # Set afterwards: the plan has checked it, and the SDK would refuse a .sh file, which our supervisor distributes.
    estimator.distribution = _distribution(spec)
    return estimator


def _distribution(spec: JobSpec) -> dict[str, Any]:
    torchrun = {"torch_distributed": {"enabled": True}}
    by_name: dict[str, dict[str, Any]] = {
        "none": {},
        "ddp": torchrun,
        "smddp": {"smdistributed": {"dataparallel": {"enabled": True}}},
        "smp": {**torchrun, "smdistributed": {"modelparallel": {"enabled": True, "parameters": spec.model_parallel}}},
    }
    return by_name[spec.distribution]


def channels(plan: Plan) -> dict[str, TrainingInput]:
    inputs = {}
    for channel in plan.request["InputDataConfig"]:
        # `config` is a channel in the request's own format, so file systems fit into it too.
        inputs[channel["ChannelName"]] = each = TrainingInput("")
        each.config = {key: value for key, value in channel.items() if key != "ChannelName"}
    return inputs


def _fields(section: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        name = prefix + key
        if isinstance(value, dict) and any(known.startswith(f"{name}.") for known in _ARGUMENTS):
            yield from _fields(value, f"{name}.")
        else:
            yield name, value
