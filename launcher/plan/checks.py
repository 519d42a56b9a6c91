"""Combinations that AWS refuses, and settings that nothing would act on."""

import json
import math
import re

from launcher.contract.credentials import REPOSITORY_ARN, TOPIC_ARN
from launcher.contract.layout import HIDDEN_CHANNELS
from launcher.contract.record import RUNTIME, Code
from launcher.contract.scaling import (
    FrameworkScaling,
    ResolvedScaling,
    ScalingError,
    resolve_for_framework,
    resolve_scaling,
)
from launcher.plan.choices import Choice, Cluster, clusters, processes_per_host
from launcher.plan.findings import Findings
from launcher.plan.instances import find_instance, instance_types
from launcher.plan.model import Context
from launcher.plan.request import MAX_METRICS, aws_limits_the_wait
from launcher.spec.explain import did_you_mean
from launcher.spec.model import JobSpec
from launcher.spec.substitute import CONTAINER_KEYS, is_for_container, placeholders
from launcher.spec.values import AUTO
from launcher.units import format_duration

LONGEST_RUN = 28 * 86400
_LONGEST_VARIABLE = 128 * 1024  # Linux starts no program with a longer one
_S3_URI = re.compile(r"s3://[a-z0-9][a-z0-9.\-]{1,61}[a-z0-9](/.*)?|(s3://.*)?\$\{.*")

_REPOSITORY = re.compile(r"(?=.{2,256}$)[a-z0-9]+((\.|__?|-+|/)[a-z0-9]+)*")
_CODEARTIFACT = re.compile(REPOSITORY_ARN.pattern + r"|.*\$\{.*")
# Replaced, these would drop launch's own channels, or leave the record, the budget or a setting out of step.
_OWN_FIELDS = {
    "TrainingJobName": "name, or --idempotency-key",
    "InputDataConfig": "inputs",
    "Tags": "aws.tags",
    "EnableManagedSpotTraining": "spot",
    "EnableNetworkIsolation": "aws.network_isolation",
    "AlgorithmSpecification.TrainingImage": "image.uri",
    "AlgorithmSpecification.ContainerEntrypoint": "entrypoint",
    "CheckpointConfig.S3Uri": "checkpoints.uri",
    "ResourceConfig.InstanceType": "resources.instance_type",
    "ResourceConfig.InstanceCount": "resources.instance_count",
    "ResourceConfig.InstancePreferences": "resources.fallback",
    "StoppingCondition.MaxRuntimeInSeconds": "resources.max_run",
}


def check_anywhere(spec: JobSpec, code: Code, findings: Findings) -> None:
    """What holds for a local run as for SageMaker."""
    if spec.distribution == "none" and spec.resources.processes_per_host not in ("auto", 1):
        findings.refuse("resources.processes_per_host", "distribution: none runs one process on each host. Use ddp.")
    for name in spec.secrets.keys() & spec.env.keys():
        findings.refuse(("secrets", name), "is also set under env. Keep one.")
    for name, channel in spec.inputs.items():
        if name in HIDDEN_CHANNELS:
            findings.refuse(("inputs", name), "launch uses this channel itself. Choose another name.")
        if channel.uri and not channel.is_local and not channel.uri.startswith("file://"):
            _check_s3_uri(channel.uri, ("inputs", name), findings)
    for name in spec.hyperparameters:
        if name.startswith("-") or not name.strip():
            findings.refuse(("hyperparameters", name), "write the name alone: launch adds the dashes.")
        elif name.startswith("sagemaker_"):
            findings.warn(("hyperparameters", name), "names that start with sagemaker_ do not reach the script.")
    if (size := len(json.dumps(spec.hyperparameters, separators=(",", ":")))) > _LONGEST_VARIABLE:
        findings.refuse(
            "hyperparameters",
            f"together they take {size // 1000} KB, and a host has room for about 120. Ship long values as a file.",
        )
    if spec.aws.codeartifact and not _CODEARTIFACT.fullmatch(spec.aws.codeartifact):
        findings.refuse("aws.codeartifact", "must be arn:aws:codeartifact:REGION:ACCOUNT:repository/DOMAIN/NAME.")
    if spec.notify and (topic := spec.notify.sns) is not None and not (TOPIC_ARN.fullmatch(topic) or "${" in topic):
        findings.refuse("notify.sns", "must be a topic's ARN, as in arn:aws:sns:REGION:ACCOUNT:NAME.")
    if spec.aws.codeartifact and "PIP_INDEX_URL" in spec.env | spec.secrets:
        findings.refuse("aws.codeartifact", "replaces PIP_INDEX_URL. Keep one, or make that PIP_EXTRA_INDEX_URL.")
    if spec.scaling.base_batch and spec.scaling.rule is None:
        findings.warn("scaling.base_batch", "has no effect without rule: linear or rule: sqrt.")
    if len({*code.logged_metrics, *spec.metrics}) > MAX_METRICS >= len(spec.metrics):
        findings.warn("metrics", f"SageMaker's console charts {MAX_METRICS} metrics. `launch metrics` shows them all.")
    if spec.framework:
        try:
            resolve_for_framework(spec.scaling.model_dump(exclude_none=True), None)
        except ScalingError as error:
            findings.refuse(("scaling", error.key), error.reason)
    if spec.uses_toolkit:
        _check_toolkit(spec, code, findings)
    if code.runtime < RUNTIME:
        _check_earlier_bundle(spec, findings)


def _check_earlier_bundle(spec: JobSpec, findings: Findings) -> None:
    beyond = {
        "resources.restarts": spec.resources.restarts,
        "resources.stall_timeout": spec.resources.stall_timeout == AUTO,
        "checkpoints.every": spec.checkpoints.every == AUTO,
        "notify": spec.notify,
        "argument_style": spec.argument_style in ("equals", "json"),
    }
    advice = "Pack it anew with `launch resume JOB --code SPEC`."
    for key in filter(beyond.get, beyond):
        findings.refuse(key, f"an earlier release packed this job's code, and would ignore this value. {advice}")
    for path in _unpack_keys(spec):
        findings.refuse(path, f"an earlier release packed this job's code, and would unpack nothing. {advice}")


def _unpack_keys(spec: JobSpec) -> list[tuple[str, ...]]:
    """As their parts, since an input's name may hold a dot."""
    return [("inputs", name, "unpack") for name, each in spec.inputs.items() if each.unpack]


def check_scaling(spec: JobSpec, cluster: Cluster, world_size: int, findings: Findings, *, may_idle: bool) -> None:
    settings = spec.scaling.model_dump(exclude_none=True)
    is_fallback = len(cluster.key) > 1
    used = placeholders(spec.model_dump(include=set(CONTAINER_KEYS)))
    scaling: ResolvedScaling | FrameworkScaling
    try:
        if spec.framework:
            scaling = resolve_for_framework(settings, world_size)
        if not spec.framework or any(name in _left_open(scaling) for _, name in used):
            scaling = resolve_scaling(settings, world_size)
    except ScalingError as error:
        if is_fallback and error.key == "global_batch":
            findings.refuse(cluster.key, f"{error} With scaling.device_batch too, the shares may be uneven.")
        else:
            findings.refuse(("scaling", error.key), error.reason)
        return
    micro_batches = (
        math.ceil(scaling.global_batch / scaling.device_batch)
        if scaling.global_batch and scaling.device_batch
        else world_size
    )
    if micro_batches < world_size:
        message = (
            f"a global batch of {scaling.global_batch} makes {micro_batches} micro-batches of {scaling.device_batch}, "
            f"so {world_size - micro_batches} of {world_size} processes would idle. "
            "Use fewer processes, a smaller device_batch or a larger global_batch."
        )
        (findings.warn if may_idle else findings.refuse)(
            cluster.key if is_fallback else "scaling.device_batch", message
        )
    elif scaling.global_batch and scaling.global_batch < world_size:
        findings.warn("scaling.global_batch", f"{scaling.global_batch} leaves some of {world_size} processes idle.")
    known = settings | {key: value for key, value in vars(scaling).items() if value is not None} | {"rule": ""}
    for path, name in used:
        if name.startswith("scaling.") and name.removeprefix("scaling.") not in known:
            needed = "scaling.base_lr" if name == "scaling.lr" else name
            findings.refuse(path, f"${{{name}}} has no value with this spec's scaling section. Set {needed}.")


def _left_open(scaling: ResolvedScaling | FrameworkScaling) -> set[str]:
    """The placeholders that cannot wait for the script's own batch, and so get an even share of the cluster's."""
    return {f"scaling.{key}" for key, value in vars(scaling).items() if value is None}


def check_cloud(spec: JobSpec, walk: list[Choice], code: Code, context: Context, findings: Findings) -> None:
    resources, aws = spec.resources, spec.aws
    for choice in walk:
        for cluster in choice.clusters:
            _check_instance(spec, cluster, findings)
            if per_host := processes_per_host(spec, cluster.instance_type):
                may_idle = len(cluster.key) > 1 or context.parent is not None
                check_scaling(choice.spec, cluster, per_host * cluster.instance_count, findings, may_idle=may_idle)
    if len(walk) == 1 and walk[0].wait and not aws_limits_the_wait(walk[0]):
        message = "AWS enforces this only for on-demand accelerated instances, from 30m up. On spot, set spot.max_wait."
        findings.warn((*walk[0].clusters[-1].key, "wait"), message)

    if resources.max_run > LONGEST_RUN:
        findings.refuse("resources.max_run", "SageMaker runs a job for at most 28d. Continue it with `launch resume`.")
    if spec.spot and spec.spot.max_wait and spec.spot.max_wait < resources.max_run:
        limit = format_duration(resources.max_run)
        findings.refuse(
            "spot.max_wait", f"counts waiting and running, so it must be at least resources.max_run ({limit})."
        )
    if any(cluster.spot for cluster in clusters(spec)):
        for key in ("keep_alive", "training_plan"):
            if getattr(resources, key):
                findings.refuse(("resources", key), "cannot be combined with spot. Remove one.")

    if spec.model_parallel and spec.distribution != "smp":
        findings.refuse("model_parallel", "has no effect without distribution: smp.")
    if spec.supervisor == "launcher" and spec.uses_toolkit:
        findings.refuse("supervisor", f"distribution: {spec.distribution} runs only under AWS's toolkit.")
    if bool(aws.subnets) != bool(aws.security_groups):
        findings.refuse(
            "aws.subnets" if aws.subnets else "aws.security_groups", "a VPC needs subnets and security_groups."
        )
    for name, channel in spec.inputs.items():
        if not channel.uri and not aws.subnets:
            findings.refuse(
                ("inputs", name), "a file system is reached through a VPC. Set aws.subnets and aws.security_groups."
            )
    for place, uri in ((("checkpoints", "uri"), spec.checkpoints.uri), (("aws", "output_uri"), aws.output_uri)):
        if uri:
            _check_s3_uri(uri, place, findings)
    if aws.bucket and not _S3_URI.fullmatch(f"s3://{aws.bucket.replace('/', ' ')}"):
        findings.refuse("aws.bucket", f"{aws.bucket!r} is not a bucket's name. Give the name alone, without s3://.")
    for field, own_key in _OWN_FIELDS.items():
        section, _, name = field.rpartition(".")
        given = aws.request.get(section) if section else aws.request
        if isinstance(given, dict) and name in given:
            findings.refuse(f"aws.request.{field}", f"would replace what launch sets. Use {own_key}.")
    output = aws.request.get("OutputDataConfig")
    if not spec.compress_output and isinstance(output, dict) and output.get("CompressionType", "NONE") != "NONE":
        findings.refuse("aws.request.OutputDataConfig.CompressionType", "contradicts compress_output. Keep one.")
    for name in aws.tags:
        if name.lower().startswith("aws:"):
            findings.refuse(("aws", "tags", name), "AWS keeps the prefix aws: for its own tags.")
    if aws.network_isolation:
        _check_isolation(spec, code, context, findings)
    _check_image(spec, findings)


def _check_image(spec: JobSpec, findings: Findings) -> None:
    image = spec.image
    if not _REPOSITORY.fullmatch(image.repository):
        message = "is not a name that ECR takes: two or more lower-case letters and digits, joined by . _ - or /."
        findings.refuse("image.repository", f"{image.repository!r} {message}")
    if (
        image.uri
        and not re.search(r"\.dkr[.-]ecr|\$\{", image.uri)
        and "TrainingImageConfig" not in str(spec.aws.request)
    ):
        findings.warn("image.uri", "SageMaker pulls from private ECR. As image.base, submit pushes a copy there.")
    trainium = [each.instance_type for each in clusters(spec) if each.instance_type.startswith("ml.trn")]
    if trainium and not (image.uri or image.needs_build):
        findings.warn("image", f"this is AWS's CPU image, which leaves the chips of {trainium[0]} idle. Set image.uri.")


def _check_s3_uri(uri: str, key: tuple[str, str], findings: Findings) -> None:
    if not _S3_URI.fullmatch(uri):
        findings.refuse(key, f"{uri!r} is not an S3 URI, as in s3://my-bucket/prefix/.")


def _check_instance(spec: JobSpec, cluster: Cluster, findings: Findings) -> None:
    name, key = cluster.instance_type, (*cluster.key, "instance_type")
    instance = find_instance(name)
    if len(cluster.key) > 1 and name == spec.resources.instance_type:
        return
    if not re.fullmatch(r"ml\.[a-z0-9-]+\.[a-z0-9]+", name):
        advice = (
            " To run here, use `launch local`." if name.startswith("local") else did_you_mean(name, instance_types())
        )
        findings.refuse(key, f"{name!r} is not a SageMaker instance type, such as ml.g5.xlarge.{advice}")
    elif instance is None:
        findings.warn(
            key, f"{name} is not in launch's table, so its GPUs are unknown.{did_you_mean(name, instance_types())}"
        )
    else:
        processes = processes_per_host(spec, name) or 1
        if 0 < instance.gpus < processes:
            findings.refuse(
                "resources.processes_per_host", f"{processes} is more than the {instance.gpus} GPUs of {name}."
            )
        if not instance.nvme_gb and "alias/" in (spec.aws.kms_key or ""):
            findings.warn("aws.kms_key", f"AWS may refuse an alias for the volume of {name}. Give the key's id or ARN.")
        if 0 < (instance.nvme_gb or 0) < spec.resources.volume_gb:
            gets = f"so a job on it asks for no more than that, and not for {spec.resources.volume_gb} GB."
            findings.warn("resources.volume_gb", f"{name} has a fixed disk of {instance.nvme_gb} GB, {gets}")


def _check_isolation(spec: JobSpec, code: Code, context: Context, findings: Findings) -> None:
    needs_network = {
        "secrets": spec.secrets and "Pass them another way.",
        "notify": spec.notify and "Use an EventBridge rule for SageMaker's job state changes.",
        "checkpoints.sync": spec.checkpoints.sync == "direct" and "Use sync: managed.",
        "supervisor": spec.uses_toolkit and "The toolkit downloads the code itself. Use supervisor: launcher.",
        "requirements": code.needs_index
        and not context.baked
        and "Bake them in with `submit --build`, or ship them as wheels.",
    }
    for key, advice in needs_network.items():
        if advice:
            findings.refuse(key, f"needs the network, which aws.network_isolation cuts off. {advice}")


def _check_toolkit(spec: JobSpec, code: Code, findings: Findings) -> None:
    beyond = {
        "args": spec.args,
        "argument_style": spec.argument_style != "flags",
        "framework": spec.framework,
        "secrets": spec.secrets,
        "resources.stall_timeout": spec.resources.stall_timeout,
        "resources.restarts": spec.resources.restarts,
        "notify": spec.notify,
    }
    advice = "Remove it, or use supervisor: launcher with distribution: ddp."
    for key in (*filter(beyond.get, beyond), *_unpack_keys(spec)):
        findings.refuse(key, f"AWS's toolkit cannot honour this. {advice}")
    for path, name in placeholders(spec.model_dump(include=set(CONTAINER_KEYS))):
        if is_for_container(name):
            findings.refuse(path, f"AWS's toolkit does not substitute ${{{name}}}. {advice}")
    if code.module:
        findings.refuse("entrypoint", "AWS's toolkit runs a file, and no module. Name a script that calls it.")
    if code.entrypoint.endswith(".sh") and spec.distribution != "none":
        findings.refuse("entrypoint", "AWS's toolkit distributes only a .py file.")
    if not re.fullmatch(r"[A-Za-z0-9._+\-/]+", code.entrypoint):
        findings.refuse("entrypoint", "AWS's toolkit takes only letters, digits and ._+-/ in this name.")
    for name, value in spec.hyperparameters.items():
        if not re.fullmatch(r"[\w.,:/=+@%-]+", str(value)) or value is None:
            findings.warn(("hyperparameters", name), "toolkits before 5.1.3 pass this through a shell, unquoted.")
