"""The change that would help, for each kind of failure: one that works where the job ran, in its own numbers."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple

from launcher.analysis.kinds import HUB_DOWNLOAD, HUB_KERNEL, PORT_CLASH, STARTER_ENDED
from launcher.analysis.mending import maker_of_checkpoint, resume_with_code
from launcher.contract.record import JobRecord
from launcher.jobs.progress import interrupted_attempts
from launcher.jobs.status import TIME_LIMITS, Status
from launcher.plan.checks import LONGEST_RUN
from launcher.plan.instances import find_instance
from launcher.spec.values import parse_interval
from launcher.units import format_duration


@dataclass(frozen=True)
class Circumstances:
    status: Status
    spec: dict[str, Any]  # empty where the job has no record
    engine: str | None = None  # of a local job
    can_fall_back: bool = False
    uses_loop: bool = False
    device_batch: int | None = None  # to which restarts have brought the micro-batch down
    record: JobRecord | None = None

    @property
    def tags(self) -> set[str]:
        aws, is_local = self.spec.get("aws", {}), self.status.backend == "local"
        instance = None if is_local else find_instance(self.status.instance_type or "")
        holds = {
            self.status.backend: True,
            self.engine or "": True,
            "isolated": aws.get("network_isolation") and self.engine != "process",
            "vpc": not is_local and (aws.get("subnets") or not self.spec),
            "fixed disk": instance and instance.nvme_gb,
            "fallback": self.can_fall_back,
            "loop": self.uses_loop,
            "smallest batch": (self.device_batch or self.spec.get("scaling", {}).get("device_batch")) == 1,
        }
        return {tag for tag, true in holds.items() if true}


class _Rule(NamedTuple):
    advice: str  # a template for str.format
    where: str | None = None  # one of the circumstances' tags
    pattern: str = ""  # in the message
    mended: bool = True  # for a kind in `_BUGS`: the remedy is other code


_RESUME = "If it was passing, `launch resume {job}` goes on."
_SMALLER_BATCH = "a smaller scaling.device_batch under the same scaling.global_batch{halved_batch}"
_LOST_PEER = r"went away|gave up after .* of waiting|(?i:gloo|nccl|c10d|TCPStore|Dist(Network|Backend|Store)Error)"
_AS_INPUT = (
    "To do without the Hub, run `hf download NAME --local-dir FOLDER`, make that folder an input such as inputs.base, "
    "and give the script ${{channel:base}} in place of the name."
)
_CONTAINER_PATH = _Rule(
    "The process engine keeps /opt/ml elsewhere. Take the folder from ${{checkpoint_dir}}, ${{model_dir}} or "
    "${{channel:NAME}} in the spec, which are right everywhere, or use --engine docker.",
    "process",
    r"""(?<![\w./-])/opt/ml(/(checkpoints|model|input|output|code)\b|['"\s]|$)""",
)
_ON_THE_CPU = 'To train on the CPU, set `env: {{CUDA_VISIBLE_DEVICES: ""}}` under `local`.'
_PACKAGE = "the package that provides {module}"
_OWN_CODE = "If it is your own code, name it under `include`."
# The kinds that are mended in the code, which a plain resume would run as it was.
_BUGS = ("script", "import", "data", "stall")

# For each kind, the first rule that fits. The last always does.
_RULES = {
    "none": [_Rule("")],
    "script": [
        _Rule(
            "The checkpoint does not fit this job's code or settings. Nothing was trained, and the checkpoint is "
            "unharmed.{maker} To train another model or optimizer, start a new run. Otherwise set back what is named.",
            pattern=r"CheckpointError: (cannot resume from|the Trainer did not restore|at the checkpoint \S+ trained"
            r"|\S+: the checkpoint has \d+ groups|\S+ was set up as)",
        ),
        _CONTAINER_PATH,
        _Rule(
            "Mend `hyperparameters` (this job's: {hyperparameters}) or `args`: the script refused its command line.",
            pattern=r": error: (the following arguments|unrecognized arguments|ambiguous option|argument \S+:)",
            mended=False,
        ),
        _Rule(
            "Mend the script. If it is right, a device is at fault, and `launch resume {job}` goes on from the last "
            "checkpoint, in which the ranks agreed.",
            pattern="differs between the ranks.*a device has computed wrongly",
        ),
        _Rule("Mend the script. To reproduce it here with the code that ran: launch local --from-job {job}{engine}"),
    ],
    "import": [
        _Rule(
            "The entrypoint runs as a script, so it is in no package. Name it as a module, as in "
            "`entrypoint: pkg.train`, with the folder that holds the package, or its src/, as `source`.",
            pattern="attempted relative import",
        ),
        _Rule(
            "Mend `requirements`, by what pip says.",
            pattern="pip could not install|has no extra|InstallRequirementsError",
        ),
        _Rule(
            "Mend the project's build, by what pip says. Only the bundle's files are there.", pattern="pip could not"
        ),
        _Rule("Take an `image` with such a Python, or widen requires-python.", pattern="the project needs Python"),
        _Rule("Install torch beside launch, or use --engine docker.", "process", "needs torch", mended=False),
        _Rule("Add torch to `requirements`, or take an `image` that has it.", pattern="needs torch"),
        _Rule(
            f"The process engine installs nothing: install {_PACKAGE} beside launch, and list it under `requirements` "
            f"for the other engine and SageMaker. {_OWN_CODE}",
            "process",
            "No module named",
        ),
        _Rule(
            f"Add {_PACKAGE} to `requirements`, and bake it in with `--build`, as aws.network_isolation "
            f"cuts pip off. {_OWN_CODE}",
            "isolated",
            "No module named",
        ),
        _Rule(f"Add {_PACKAGE} to `requirements`. {_OWN_CODE}", pattern="No module named"),
        _Rule("Mend the import, or install the version of that package that the script needs.", "process"),
        _Rule("Mend the import, or name the version of that package that the script needs under `requirements`."),
    ],
    "data": [
        _CONTAINER_PATH,
        _Rule(
            "Mend or replace those samples, or raise skip_bad_samples in job.loop. Keep the dataset's length, or the "
            "run cannot be resumed.",
            pattern="^SampleError: .*skip_bad_samples allows",
        ),
        _Rule(
            "Mend or replace that sample (this job's channels: {channels}). In training, job.loop(..., "
            f"skip_bad_samples=N) skips up to N such samples. {_RESUME}",
            pattern="^SampleError: ",
        ),
        _Rule(
            "Mend the data as the error says. `launch data index` reads every shard, and so finds such faults "
            "before a job is paid for.",
            pattern="^ShardError: ",
        ),
        _Rule(
            "Check the files under `inputs` (this job's channels: {channels}). For a file beside the script, "
            "`launch plan` lists those that ship."
        ),
    ],
    "hardware": [
        _Rule("This machine's GPU is at fault, and not your code. Reset it, then: launch resume {job}", "local"),
        _Rule("This is not your code. A new job gets other hosts: launch resume {job}"),
    ],
    "cuda": [
        _Rule(
            f"Install a torch that is built for this machine's driver and GPU. {_ON_THE_CPU}",
            "process",
        ),
        _Rule(f"Build on an image whose torch suits this machine's driver and GPU. {_ON_THE_CPU}", "local"),
        _Rule(
            "Take an `image` whose torch is built for CUDA, and see that `requirements` does not replace it.",
            pattern="built for the CPU alone|not compiled with CUDA",
        ),
        _Rule(
            "The container cannot see the GPUs. An image of your own must bring no driver, and must set "
            "NVIDIA_DRIVER_CAPABILITIES=compute,utility. With AWS's image the host is at fault, and "
            "`launch resume {job}` gets another.",
            pattern="names no driver|Found no NVIDIA driver",
        ),
        _Rule(
            "This torch does not suit the driver or the GPU of {instance}. An earlier image.pytorch is built for an "
            "older CUDA; or take a newer resources.instance_type. `launch doctor SPEC --live` tries a choice cheaply."
        ),
    ],
    "gpu-memory": [
        _Rule(
            "The micro-batch is 1 already. Use bfloat16, activation checkpointing, shorter samples, a sharded model, "
            "or a GPU with more memory{gpu_memory}.",
            "smallest batch",
        ),
        _Rule(f"Free the GPU of other programs, or use bfloat16 or {_SMALLER_BATCH}", "local"),
        _Rule(f"Use bfloat16, an instance type with more GPU memory{{gpu_memory}}, or {_SMALLER_BATCH}"),
    ],
    "host-memory": [
        _Rule("Use fewer loader workers or hosts, or give Docker more memory.", "docker"),
        _Rule("Use fewer loader workers or hosts, or a machine with more memory.", "local"),
        _Rule("Use fewer loader workers, or a resources.instance_type with more memory{host_memory}."),
    ],
    "disk": [
        _Rule("Use fewer loader workers or a smaller batch: that folder is shared memory.", pattern="/dev/shm"),
        _Rule(
            "Free some space on this machine, as `launch clean` does, keep fewer checkpoints, or set LAUNCH_HOME to a "
            "larger disk.",
            "local",
        ),
        _Rule(
            "The disk of {instance} has a fixed size. Keep fewer checkpoints, stream the inputs with `mode: FastFile`, "
            "or take a resources.instance_type with a larger disk.",
            "fixed disk",
        ),
        _Rule("Keep fewer checkpoints, or raise resources.volume_gb{doubled_volume}"),
    ],
    "network": [
        _Rule(
            "Another process had that port, and the process engine's hosts share this machine's ports. Have the ranks "
            "meet at MASTER_PORT, which launch picks for each run, or use --engine docker. " + _RESUME,
            "process",
            PORT_CLASH,
        ),
        _Rule(
            "Another process on that host had the port. Open it on one rank only, and have the ranks meet at "
            "MASTER_PORT. launch uses the port after that one too.",
            pattern=PORT_CLASH,
        ),
        _Rule(
            "transformers could not fetch a GPU kernel from the Hugging Face Hub. It trains without those kernels if "
            "the variable USE_HUB_KERNELS is 0, or from_pretrained gets use_kernels=False. "
            "Go on with: launch resume {job} --set env.USE_HUB_KERNELS=0",
            pattern=HUB_KERNEL,
        ),
        _Rule(
            f"aws.network_isolation cuts the job off from the Hugging Face Hub. {_AS_INPUT}", "isolated", HUB_DOWNLOAD
        ),
        _Rule(f"In a VPC, the Hugging Face Hub needs subnets with a route out. {_AS_INPUT}", "vpc", HUB_DOWNLOAD),
        _Rule(
            f"The Hugging Face Hub was out of reach, or HF_HUB_OFFLINE is set. {_RESUME} {_AS_INPUT}",
            pattern=HUB_DOWNLOAD,
        ),
        _Rule(f"A host or rank of this machine was lost, perhaps for lack of memory. {_RESUME}", "local", _LOST_PEER),
        _Rule(f"{_RESUME} In a VPC, aws.security_groups must admit the group itself.", "vpc", _LOST_PEER),
        _Rule(f"A host or rank was lost, and did not say why. {_RESUME}", pattern=_LOST_PEER),
        _Rule(
            "aws.network_isolation blocks every outside call. Pass what the script downloads as an input.", "isolated"
        ),
        _Rule(f"{_RESUME} In a VPC, the subnets need a route out.", "vpc"),
        _Rule(f"Check the address that the script calls. {_RESUME}"),
    ],
    "stall": [
        _Rule(
            "Every rank must reach the same collectives. If that rank was only slow, give resources.stall_timeout a "
            "longer time than that."
        )
    ],
    "non-finite": [_Rule("Clip the gradients, prefer bfloat16 to float16, or lower the learning rate{halved_lr}")],
    "capacity": [
        _Rule("This is not your code. `launch wait {job}` follows the run through resources.fallback.", "fallback"),
        _Rule(
            "This is not your code: AWS had no {instance} free. List other choices under resources.fallback, or try "
            "again later."
        ),
    ],
    "quota": [
        _Rule(
            "Ask for more {instance} in the Service Quotas console, or lower resources.instance_count. "
            "`launch doctor SPEC` shows the quota."
        )
    ],
    "permission": [
        _CONTAINER_PATH,
        _Rule("Check the owner and the mode of that file.", pattern=r"(?m)^PermissionError: \[Errno"),
        _Rule("Give the script a token that the server accepts, under `secrets`.", pattern=r"GatedRepo|\b401\b"),
        _Rule(
            "A local container gets your AWS credentials only if the spec has `secrets`, or gives the script an s3:// "
            "URI. Pass that URI in `hyperparameters`, or use --engine process.",
            "docker",
            "NoCredentialsError",
        ),
        _Rule("Check the credentials that the script uses.", "local"),
        _Rule("Give the job's role (aws.role) that permission. `launch doctor SPEC` prints the policy it needs."),
    ],
    "no-progress": [
        _Rule("{stop}Save more often: launch resume {job} --set checkpoints.every={sooner}{on_demand}", "loop"),
        _Rule(
            "{stop}Have the script save into the checkpoint folder at least every {sooner}. For the Hugging Face "
            "Trainer or Lightning, a new run with `framework` in its spec does that.{on_demand}"
        ),
    ],
    "interrupted": [
        _Rule(
            "A local spot job starts again when a rank exits with 143, or a host is killed, as for lack of memory. "
            "To have it fail there and say which: launch resume {job} --set spot=false"
        )
    ],
    "timeout": [_Rule("Continue it with `launch resume {job}`{higher_limit}")],
    "stopped": [_Rule("Continue it: launch resume {job}")],
    "unknown": [
        _Rule(
            "The script did not fail: the process that starts or watches it was ended, by a `kill` or by the kernel "
            "for lack of memory. Continue it: launch resume {job}",
            pattern=rf"{STARTER_ENDED}.*(killed by|SignalException|ChildFailedError)|^\S+ was killed by SIGKILL",
        ),
        _Rule(
            "This is not your code. Try again: launch resume {job}",
            pattern="^InternalServerError|^launch itself failed",
        ),
        _Rule("Nothing recorded shows the cause. Read the end of the log: launch logs {job} --tail 200"),
    ],
}


def advice_for(kind: str, message: str, job: Circumstances, containers: str = "") -> str:
    """`containers` is the advice that came with the failure."""
    finding = ""
    if kind in ("disk", "host-memory"):
        # The container knows what ran out, which it says first, and not what can be done about it in this place.
        finding, containers = containers.partition(". ")[0] + ". " * bool(containers), ""
    going_on = ""
    if kind in _BUGS and job.record:
        build = kind == "import" and {"isolated", "sagemaker"} <= job.tags
        going_on = f"\nTo go on with mended code: {resume_with_code(job.record, build=build)}"
    if containers:
        return containers + going_on
    tags = {None, *job.tags}
    rules = _RULES.get(kind, _RULES["unknown"])
    rule = next(each for each in rules if each.where in tags and re.search(each.pattern, f"{message}\n{finding}"))
    sentences = re.split(r"(?<=\.) ", rule.advice.format(**_numbers(message, job)))
    # Both commands need the job's record.
    usable = (each for each in sentences if job.spec or not re.search("launch (resume|local)", each))
    return finding + " ".join(usable) + going_on * rule.mended


def advice_for_overdue(job: Circumstances) -> str:
    """For a rank that was killed at the end of the grace period."""
    if not job.uses_loop:
        return (
            "To keep that work, have the script save and exit on SIGTERM, as job.loop does. If it does so already, "
            "make its steps shorter or its checkpoint smaller. Saving more often loses less."
        )
    ways = ["shorter steps and evaluations", "a smaller state"]
    if job.status.backend == "sagemaker":
        ways.append("more hosts to share the upload")
        # A resume cannot change it, and an isolated job cannot reach S3.
        if job.spec.get("checkpoints", {}).get("sync") != "direct" and "isolated" not in job.tags:
            ways.append("checkpoints.sync: direct in a new run")
    return (
        f"A stop must finish the step or evaluation in hand, and then save. It ends sooner with {', '.join(ways[:-1])} "
        f"or {ways[-1]}. A shorter checkpoints.every loses less."
    )


def _numbers(message: str, job: Circumstances) -> dict[str, object]:
    status, spec = job.status, job.spec

    def resume_with(key: str, value: object) -> str:
        return f": launch resume {status.name} --set {key}={value}" if value else "."

    def than(mebibytes: int | None) -> str:
        return f" than {mebibytes / 1024:.0f} GiB" if mebibytes else ""

    scaling, instance = spec.get("scaling", {}), find_instance(status.instance_type or "")
    maker = job.record and maker_of_checkpoint(job.record)
    module = re.search(r"No module named '([^'.]+)", message)
    half_batch = "global_batch" in scaling and (job.device_batch or scaling.get("device_batch", 0)) // 2
    while spec.get("framework") and half_batch and scaling["global_batch"] % half_batch:
        half_batch -= 1
    return {
        "job": status.name,
        "maker": f" `launch resume {maker}` goes on with the code and settings that made it." if maker else "",
        "engine": f" --engine {job.engine}" if job.engine else "",
        "instance": status.instance_type,
        "module": module[1] if module else "the module",
        "channels": ", ".join(spec.get("inputs", {})) or "none",
        "hyperparameters": ", ".join(spec.get("hyperparameters", {})) or "none",
        "gpu_memory": than(instance.gpu_memory_mib if instance else None),
        "host_memory": than(instance.memory_mib if instance else None),
        "halved_batch": resume_with("scaling.device_batch", half_batch),
        "halved_lr": resume_with("scaling.base_lr", scaling.get("base_lr", 0) / 2),
        "doubled_volume": resume_with("resources.volume_gb", 2 * spec.get("resources", {}).get("volume_gb", 0)),
        "higher_limit": _higher_limit(job),
        "stop": "" if status.has_ended else f"Stop it with `launch stop {status.name}`. ",
        "sooner": _shorter_interval(job),
        "on_demand": f"\nOr leave spot: launch resume {status.name} --set spot=false" if spec else "",
    }


def _higher_limit(job: Circumstances) -> str:
    status, spec, in_cloud = job.status, job.spec, job.status.backend == "sagemaker"
    limit = TIME_LIMITS.get(status.phase or "", "resources.max_run")
    section, _, key = limit.partition(".")
    seconds = (spec.get(section) or {}).get(key)
    if key == "max_run" and in_cloud and spec.get("resources", {}).get("max_cost"):
        return ", or with a higher resources.max_run and resources.max_cost."
    if not seconds:
        return f", or with a higher {limit}."
    longer = min(2 * seconds, LONGEST_RUN) if key == "max_run" and in_cloud else 2 * seconds
    if longer <= seconds:
        return "."
    settings = f"--set {limit}={format_duration(longer)}"
    if key == "max_run" and (max_wait := (spec.get("spot") or {}).get("max_wait")):
        # It counts the running too, and may not be the shorter one.
        settings += f" --set spot.max_wait={format_duration(max_wait + seconds)}"
    return f", or with a higher {limit}: launch resume {status.name} {settings}"


def _shorter_interval(job: Circumstances) -> str:
    """A quarter of a recent attempt, part of which goes to the start and to the upload."""
    lengths = [end - began for began, end in interrupted_attempts(job.status)[-job.status.lost_attempts :]]
    _, every = parse_interval(job.spec.get("checkpoints", {}).get("every", "5m"))
    quarter = max(lengths, default=0) / 4
    return format_duration(max(1, int(min(quarter, every / 2) if every and job.uses_loop else quarter)))
