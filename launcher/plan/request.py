"""The CreateTrainingJob request, in the wire format of the SDK's PyTorch estimator."""

import json
import math
from typing import Any

from launcher.contract import layout
from launcher.contract.lines import metric_name, metric_regex
from launcher.contract.placeholders import unescaped
from launcher.contract.record import JobRecord
from launcher.plan.choices import Choice, processes_per_host
from launcher.plan.instances import find_instance
from launcher.plan.model import Context
from launcher.spec.model import Input, JobSpec

MAX_METRICS = 40
SHORTEST_PENDING_SECONDS = 1800
# AWS's toolkit reads these two, which a request has beside the spec's own.
INDEX_VARIABLE = "CA_REPOSITORY_ARN"
MODEL_PARALLEL_PARAMETER = "mp_parameters"


def build_request(choice: Choice, record: JobRecord, context: Context, max_run: int) -> dict[str, Any]:
    spec = choice.spec
    is_local = context.locations.is_local
    output = context.locations.output if is_local else spec.aws.output_uri or context.locations.output
    checkpoints = record.settings.checkpoints
    vpc = {"Subnets": spec.aws.subnets, "SecurityGroupIds": spec.aws.security_groups}
    request = _present(
        TrainingJobName=record.name,
        RoleArn=context.role,
        AlgorithmSpecification=_algorithm(spec, record),
        HyperParameters={key: json.dumps(value) for key, value in _hyperparameters(spec, record, context).items()},
        Environment=_environment(spec),
        InputDataConfig=_channels(spec, record, context),
        OutputDataConfig=_present(
            S3OutputPath=output, KmsKeyId=spec.aws.kms_key, CompressionType=spec.stores_plain_files and "NONE"
        ),
        ResourceConfig=_resources(choice),
        StoppingCondition=_stopping(choice, max_run),
        EnableManagedSpotTraining=spec.spot is not None,
        CheckpointConfig=checkpoints.sync == "managed" and {"S3Uri": checkpoints.uri},
        VpcConfig=vpc if all(vpc.values()) else None,
        EnableNetworkIsolation=spec.aws.network_isolation,
        Tags=[{"Key": key, "Value": value} for key, value in spec.aws.tags.items()],
        # The profiler costs storage and time, and nobody asked for it.
        ProfilerConfig={"DisableProfiler": True},
    )
    return request if is_local else _merged(request, spec.aws.request)


def _present(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}


def metric_definitions(spec: JobSpec, record: JobRecord) -> list[dict[str, str]]:
    """The spec's own, then those of `job.log` while there is room."""
    logged = [name for name in map(metric_name, record.code.logged_metrics) if name not in spec.metrics]
    room = max(0, MAX_METRICS - len(spec.metrics))
    regexes = spec.metrics | {name: metric_regex(name) for name in logged[:room]}
    return [{"Name": name, "Regex": regex} for name, regex in regexes.items()]


def _algorithm(spec: JobSpec, record: JobRecord) -> dict[str, Any]:
    return _present(
        TrainingImage=record.image,
        TrainingInputMode="File",
        ContainerEntrypoint=not spec.uses_toolkit and layout.container_entrypoint(baked=record.baked),
        MetricDefinitions=metric_definitions(spec, record),
        EnableSageMakerMetricsTimeSeries=True,
    )


def _for_container(spec: JobSpec, values: dict[str, Any]) -> dict[str, Any]:
    """Our supervisor turns `$${` into `${` as it substitutes. The toolkit substitutes nothing, so it is done here."""
    return unescaped(values) if spec.uses_toolkit else dict(values)


def _hyperparameters(spec: JobSpec, record: JobRecord, context: Context) -> dict[str, Any]:
    return _for_container(spec, spec.hyperparameters) | estimator_flags(spec, record, context.region)


def estimator_flags(spec: JobSpec, record: JobRecord, region: str) -> dict[str, Any]:
    flags: dict[str, Any] = {
        "sagemaker_submit_directory": record.bundle_uri,
        "sagemaker_program": record.code.entrypoint,
        "sagemaker_container_log_level": 20,
        "sagemaker_job_name": record.name,
        "sagemaker_region": region,
    }
    if spec.distribution == "none":
        return flags
    flags["sagemaker_instance_type"] = spec.resources.instance_type
    if spec.distribution == "smddp":
        flags["sagemaker_distributed_dataparallel_enabled"] = True
        flags["sagemaker_distributed_dataparallel_custom_mpi_options"] = ""
    else:
        flags["sagemaker_torch_distributed_enabled"] = True
    if spec.distribution == "smp":
        flags["sagemaker_distributed_dataparallel_enabled"] = False
        flags |= {MODEL_PARALLEL_PARAMETER: spec.model_parallel} if spec.model_parallel else {}
    if spec.uses_toolkit and spec.resources.processes_per_host != "auto":
        # Despite its name, the toolkit applies this to torchrun too.
        flags["sagemaker_mpi_num_of_processes_per_host"] = processes_per_host(spec, spec.resources.instance_type)
    return flags


def _environment(spec: JobSpec) -> dict[str, str]:
    index = {INDEX_VARIABLE: spec.aws.codeartifact} if spec.uses_toolkit and spec.aws.codeartifact else {}
    return index | _for_container(spec, spec.env)


def _channels(spec: JobSpec, record: JobRecord, context: Context) -> list[dict[str, Any]]:
    channels = dict(spec.inputs)
    channels[layout.RECORD_CHANNEL] = Input(uri=context.locations.record(record.name))
    if not (record.baked or spec.uses_toolkit):
        channels[layout.BUNDLE_CHANNEL] = Input(uri=record.bundle_uri)
    return [
        _present(ChannelName=name, DataSource=_source(each), InputMode=each.mode != "File" and each.mode)
        for name, each in channels.items()
    ]


def _source(channel: Input) -> dict[str, Any]:
    if channel.uri:
        distribution = "ShardedByS3Key" if channel.sharded else "FullyReplicated"
        kind = "ManifestFile" if channel.manifest else "S3Prefix"
        return {"S3DataSource": {"S3DataType": kind, "S3Uri": channel.uri, "S3DataDistributionType": distribution}}
    return {
        "FileSystemDataSource": {
            "FileSystemId": channel.fsx or channel.efs,
            "FileSystemType": "FSxLustre" if channel.fsx else "EFS",
            "FileSystemAccessMode": "rw" if channel.writable else "ro",
            "DirectoryPath": channel.path,
        }
    }


def _resources(choice: Choice) -> dict[str, Any]:
    resources = choice.spec.resources
    listed: list[dict[str, Any]] = [
        {"InstanceType": each.instance_type, "InstanceCount": each.instance_count} for each in choice.clusters
    ]
    if plan := resources.training_plan:
        # A plan reserves one instance type, so the other preferences are on demand.
        listed[0] |= {"TrainingPlanArn": plan} if len(listed) == 1 else {"TrainingPlanArns": [plan]}
    # AWS refuses a volume key for instances with local disks, which their hardware encrypts.
    instances = [find_instance(each.instance_type) for each in choice.clusters]
    on_ebs = all(instance and not instance.nvme_gb for instance in instances)
    return (listed[0] if len(listed) == 1 else {"InstancePreferences": listed}) | _present(
        VolumeSizeInGB=resources.volume_gb,
        VolumeKmsKeyId=on_ebs and choice.spec.aws.kms_key,
        KeepAlivePeriodInSeconds=math.ceil(resources.keep_alive or 0),
    )


def aws_limits_the_wait(choice: Choice) -> bool:
    """MaxPendingTimeInSeconds works for on-demand accelerated instances, from half an hour up."""
    instances = [find_instance(each.instance_type) for each in choice.clusters]
    accelerated = any(instance is None or instance.accelerated for instance in instances)
    return choice.spec.spot is None and accelerated and (choice.wait or 0) >= SHORTEST_PENDING_SECONDS


def _stopping(choice: Choice, max_run: int) -> dict[str, int]:
    spot = choice.spec.spot
    return _present(
        MaxRuntimeInSeconds=max_run,
        MaxWaitTimeInSeconds=spot and math.ceil(spot.max_wait or 2 * choice.spec.resources.max_run),
        MaxPendingTimeInSeconds=aws_limits_the_wait(choice) and math.ceil(choice.wait or 0),
    )
