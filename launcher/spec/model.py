"""Every key of a job spec. The JSON Schema and the spec reference are generated from these models."""

import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, PrivateAttr, model_validator

from launcher.errors import Problem
from launcher.spec.origins import Key, Origins
from launcher.spec.values import (
    Amount,
    Count,
    Duration,
    DurationOrAuto,
    HostCount,
    Interval,
    MetricRegex,
    SecretName,
    Text,
    VariableName,
    check_cluster_size,
)

DEFAULT_PYTORCH = "2.14"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, defer_build=True)


class Image(Section):
    pytorch: Text = Field(DEFAULT_PYTORCH, description="AWS's image for this PyTorch version.")
    python: Text | None = Field(None, description="Checks the Python of AWS's image, up to PyTorch 2.10.")
    uri: str | None = Field(None, description="An image of your own in ECR, used as it is.")
    dockerfile: str | None = Field(None, description="A Dockerfile that `submit` builds and pushes.")
    base: str | None = Field(None, description="The image that a build starts from.")
    repository: str = Field("launch", description="The ECR repository that built images go to.")

    @property
    def needs_build(self) -> bool:
        return bool(self.dockerfile or self.base)

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.uri and (self.dockerfile or self.base):
            raise ValueError(
                "uri is used as it is, so it excludes dockerfile and base. To build on it, make it the base."
            )
        return self


class Fallback(Section):
    instance_type: str | None = Field(None, description="Replaces the first choice's type.")
    instance_count: HostCount | None = Field(None, description="Replaces the first choice's count.")
    spot: bool | None = Field(None, description="Spot or on-demand, where that differs from the first choice.")
    wait: Duration | None = Field(None, description="How long this choice may wait for capacity.")


def _check_processes(value: Any) -> Any:
    if value != "auto" and not (type(value) is int and value > 0):
        raise ValueError(f"{value!r} is neither auto nor a whole number above 0.")
    return value if value == "auto" else check_cluster_size(value)


class Resources(Section):
    instance_type: str = Field("ml.m5.xlarge", description="The SageMaker instance type.")
    instance_count: HostCount = Field(1, description="The number of hosts.")
    processes_per_host: Annotated[Count | Literal["auto"], BeforeValidator(_check_processes)] = Field(
        "auto", description="`auto` is one per GPU, or one without GPUs."
    )
    volume_gb: Count = Field(
        30, description="Each host's disk, for inputs and checkpoints, unless the type has its own."
    )
    max_run: Duration = Field(86400.0, description="The job is stopped after this long.")
    max_cost: Amount | None = Field(None, description="US dollars. It becomes a run-time limit that AWS enforces.")
    hourly_price: Amount | None = Field(None, description="US dollars per instance-hour, in place of AWS's price.")
    stall_timeout: DurationOrAuto | None = Field(
        None, description="No progress on any rank for this long is a stall. `auto` learns it from the job's steps."
    )
    restarts: Annotated[int, Field(ge=0, le=100)] = Field(
        0, description="How often the ranks may start again on the same hosts, after a crash or a stall."
    )
    keep_alive: Duration | None = Field(None, description="How long the hosts stay as a warm pool. It is billed.")
    training_plan: str | None = Field(None, description="The ARN of a training plan's reserved capacity.")
    wait: Duration | None = Field(None, description="How long the first choice may wait for capacity.")
    fallback: list[Fallback] = Field([], description="Further choices of capacity, in order.")


class Spot(Section):
    max_wait: Duration | None = Field(None, description="Waiting plus running. Default: twice `max_run`.")


class Input(Section):
    uri: str | None = Field(None, description="An S3 prefix, or a local file or folder.")
    mode: Literal["File", "FastFile"] = Field("File", description="Copied before the start, or streamed on demand.")
    sharded: bool = Field(False, description="Gives each host its own share of the files.")
    manifest: bool = Field(False, description="`uri` is a JSON file that lists the files: SageMaker's ManifestFile.")
    unpack: bool = Field(False, description="Replaces its tar and zip archives by their files.")
    fsx: str | None = Field(None, description="The id of an FSx for Lustre file system.")
    efs: str | None = Field(None, description="The id of an EFS file system.")
    path: str | None = Field(None, description="The folder on that file system.")
    writable: bool = Field(False, description="Mounts that file system for writing too.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if sum(map(bool, (self.uri, self.fsx, self.efs))) != 1:
            raise ValueError("needs exactly one of uri, fsx and efs.")
        if self.uri and (self.path or self.writable):
            raise ValueError("path and writable belong to fsx or efs, not to uri.")
        if not self.uri and (not self.path or self.sharded or self.mode != "File"):
            raise ValueError("a file system needs a path, and cannot be sharded or FastFile.")
        if self.unpack and (not self.uri or self.mode != "File"):
            raise ValueError("unpack works on a host's own copy, so it needs a uri and mode: File.")
        if self.manifest and (not self.uri or self.mode != "File"):
            raise ValueError("SageMaker copies the files of a manifest, so it needs a uri and mode: File.")
        return self

    @property
    def is_local(self) -> bool:
        """Whether `uri` is a path on this machine. Once loaded, that path is absolute."""
        return self.uri is not None and "://" not in self.uri and not self.uri.startswith("${")


class Scaling(Section):
    global_batch: Count | None = Field(None, description="Samples in one optimizer step.")
    device_batch: Count | None = Field(None, description="Samples in one micro-batch.")
    base_lr: Amount | None = Field(None, description="The learning rate at `base_batch`.")
    base_batch: Count | None = Field(None, description="The global batch that `base_lr` was tuned for.")
    rule: Literal["linear", "sqrt", "none"] | None = Field(
        None, description="How the learning rate follows the global batch. Default: `none`."
    )


class Checkpoints(Section):
    uri: str | None = Field(None, description="An S3 prefix. Default: under the run's own prefix.")
    sync: Literal["managed", "direct"] = Field(
        "managed", description="SageMaker mirrors a folder, or the runtime uploads."
    )
    every: Interval = Field("5m", description="A duration, a count such as `200 steps`, or `auto`.")
    keep: Count = Field(3, description="How many checkpoints stay, besides milestones.")


class Notify(Section):
    sns: str | None = Field(None, description="The ARN of an SNS topic.")
    webhook: SecretName | None = Field(
        None, description="The secret that holds a webhook's address, as `secret-id[#json-key]`."
    )

    @model_validator(mode="before")
    @classmethod
    def _names_a_place(cls, given: Any) -> Any:
        """The usual errors quote what they refuse, which here may be a webhook's address."""
        is_mapping = isinstance(given, dict) and not any("/" in str(key) for key in given)
        if not (is_mapping and any(given.values()) and isinstance(given.get("sns"), str | None)):
            raise ValueError("must be {sns: ARN}, {webhook: SECRET} or both. For no message, write `notify: null`.")
        return given


class Aws(Section):
    role: str | None = Field(None, description="The execution role's ARN or name. Default: `LAUNCH_ROLE`.")
    bucket: str | None = Field(None, description="Default: `LAUNCH_BUCKET`, else `sagemaker-REGION-ACCOUNT`.")
    region: str | None = Field(None, description="Default: boto3's. `--region` wins.")
    output_uri: str | None = Field(None, description="The S3 prefix for models and output. Default: in the bucket.")
    tags: dict[str, Text] = Field({}, description="Tags on the job.")
    subnets: list[str] = Field([], description="Runs the job in your VPC.")
    security_groups: list[str] = Field([], description="Needed with `subnets`.")
    kms_key: str | None = Field(None, description="Encrypts uploads, output and EBS volumes.")
    network_isolation: bool = Field(False, description="Lets the containers reach only each other.")
    codeartifact: str | None = Field(None, description="The ARN of a CodeArtifact repository for pip.")
    request: dict[str, JsonValue] = Field({}, description="Any other CreateTrainingJob field, merged in last.")


def _input_shorthand(value: Any) -> Any:
    return {"uri": value} if isinstance(value, str) else value


def _spot_shorthand(value: Any) -> Any:
    if isinstance(value, str):
        raise ValueError(f"{value!r} is a word. Write true, false or {{max_wait: 24h}}.")
    return {} if value is True else None if value is False else value


def _check_requirements(value: Any) -> Any:
    if not (isinstance(value, str | None) or (isinstance(value, list) and all(isinstance(v, str) for v in value))):
        raise ValueError(
            "must be a list of requirements, or the path of a requirements file, pyproject.toml or uv.lock."
        )
    return value


def is_module_name(entrypoint: str) -> bool:
    # `python -m` also takes a name with a hyphen, which no import statement could.
    return not entrypoint.endswith((".py", ".sh")) and bool(re.fullmatch(r"\w[\w-]*(\.\w[\w-]*)*", entrypoint))


class JobSpec(Section):
    """A training job. `load_spec` gives one whose paths are absolute and whose defaults are filled in."""

    version: Literal[1] = Field(1, description="The version of the spec format.")
    name: Text = Field("job", description="Default: the file's stem. A unique suffix is added.")
    entrypoint: str = Field(description="The `.py` or `.sh` file to run, or a module such as `pkg.train`.")
    source: str = Field("", description="The folder that ships. Default: the entrypoint's, or its project's.")
    include: list[str] = Field([], description="Files and folders that ship too, even if ignored.")
    requirements: Annotated[list[str] | str | None, BeforeValidator(_check_requirements)] = Field(
        None,
        description="A list, a requirements file, a `pyproject.toml[extras]` or a `uv.lock[extras]`. "
        "Default: `requirements.txt` in `source`. Local wheels always ship.",
    )
    image: Image = Field(default_factory=Image, description="The container image.")
    resources: Resources = Field(default_factory=Resources, description="The cluster and its limits.")
    distribution: Literal["ddp", "none", "smddp", "smp"] = Field(
        "ddp", description="`ddp` is torchrun; `none` is one plain process per host."
    )
    framework: Literal["transformers", "lightning"] | None = Field(
        None, description="Gives a script of that framework checkpoints, exact resume and the cluster, unchanged."
    )
    model_parallel: dict[str, JsonValue] = Field({}, description="The parameters of `distribution: smp`.")
    supervisor: Literal["launcher", "toolkit"] | None = Field(
        None, description="`toolkit` is AWS's own supervisor. Default: `launcher`, except for smddp and smp."
    )
    spot: Annotated[Spot | None, BeforeValidator(_spot_shorthand, json_schema_input_type=Spot | bool | None)] = Field(
        None, description="`true`, or a mapping, to run on spot capacity."
    )
    inputs: dict[str, Annotated[Input, BeforeValidator(_input_shorthand, json_schema_input_type=Input | str)]] = Field(
        {}, description="Channels by name: an S3 prefix, a local path, or a mapping."
    )
    hyperparameters: dict[str, JsonValue] = Field({}, description="Passed to the script, in this order.")
    argument_style: Literal["flags", "equals", "json", "hydra", "none"] = Field(
        "flags", description="`--key value`, `--key=value`, `--key JSON`, `key=value` or none of them."
    )
    args: list[Text] = Field([], description="Appended to the command line, one argument each.")
    env: dict[VariableName, Text] = Field({}, description="Environment variables. Anyone who sees the job sees them.")
    secrets: dict[VariableName, str] = Field(
        {}, description="Variables read in the container, as `secret-id[#json-key]`."
    )
    scaling: Scaling = Field(default_factory=Scaling, description="Batch size and learning rate.")
    checkpoints: Checkpoints = Field(default_factory=Checkpoints, description="Where and how often the run saves.")
    compress_output: bool = Field(
        True, description="`false` stores the model and the output as plain files, which suits a large model."
    )
    metrics: dict[str, MetricRegex] = Field({}, description="A regex for each metric that the script prints by itself.")
    notify: Notify | None = Field(None, description="Where a message goes when the job ends.")
    aws: Aws = Field(default_factory=Aws, description="Account settings.")

    _origins: Origins = PrivateAttr(default_factory=Origins)
    _local: bool = PrivateAttr(False)

    def loaded_from(self, origins: Origins, *, local: bool) -> Self:
        """Notes where its values were written. Copies keep that."""
        self._origins, self._local = origins, local
        return self

    @property
    def origins(self) -> Origins:
        return self._origins

    @property
    def for_local(self) -> bool:
        """Whether it was loaded with its `local:` section merged in."""
        return self._local

    @property
    def uses_toolkit(self) -> bool:
        return self.supervisor == "toolkit" or self.distribution in ("smddp", "smp")

    @property
    def stores_plain_files(self) -> bool:
        given = self.aws.request.get("OutputDataConfig")
        return not self.compress_output or (isinstance(given, dict) and given.get("CompressionType") == "NONE")

    @property
    def runs_module(self) -> bool:
        return is_module_name(self.entrypoint)

    def problem(self, key: str | Sequence[Key], message: str) -> Problem:
        """A problem placed at the line that set `key`, given dotted or as its parts."""
        return self._origins.problem(tuple(key.split(".") if isinstance(key, str) else key), message)

    def to_dict(self) -> dict[str, Any]:
        """Plain data, with every default spelt out, as the job record stores it."""
        values = self.model_dump(exclude_none=True)
        # Off, these read as in the record of a release that lacked them, so `compare` sees no difference.
        for each in values["inputs"].values():
            for key in ("unpack", "manifest"):
                if not each[key]:
                    del each[key]
        return values
