"""The live job: the spec's image, role, network and instance type, with as little else as can be paid for."""

import re
from dataclasses import dataclass, replace
from typing import Any

from launcher.aws.account import Account
from launcher.aws.errors import DENIED, tolerating
from launcher.aws.listed import read_manifest
from launcher.aws.objects import Objects
from launcher.backends.sagemaker.backend import SageMakerBackend
from launcher.backends.sagemaker.draft import Draft
from launcher.contract import checkup
from launcher.contract.layout import DEFAULT_GRACE_SECONDS, JOIN_VARIABLE
from launcher.contract.pip_variables import read_by_pip
from launcher.contract.placeholders import CHANNEL_PREFIX, names_in
from launcher.packaging.bundle import Bundle, pack
from launcher.plan.images import base_image
from launcher.plan.model import Plan
from launcher.plan.names import base_name
from launcher.spec.model import Checkpoints, Image, Input, JobSpec, Scaling, Spot
from launcher.spec.substitute import CHECKPOINT_OF_JOB, is_for_container
from launcher.workflows.lookups import looked_up

RUN_SECONDS = 900.0
# The least that SageMaker itself enforces.
WAIT_SECONDS = 1800.0
_MOST_HOSTS = 2
_JOIN_SECONDS = 120
_LARGEST_SAMPLE_BYTES = 200 << 20


@dataclass(frozen=True)
class Checkup:
    """With everything looked up, and nothing sent."""

    spec: JobSpec  # the user's
    draft: Draft
    plan: Plan
    bundle: Bundle
    lacking_for_pip: list[str]  # inputs that the requirements come from, and that the job goes without

    @property
    def billed_seconds(self) -> float:
        """At most, on each host."""
        return self.plan.request["StoppingCondition"]["MaxRuntimeInSeconds"] + DEFAULT_GRACE_SECONDS


def design(spec: JobSpec, account: Account) -> Checkup:
    account = account.for_spec(spec)
    small = looked_up(_reduced(spec, account.region), SageMakerBackend(account))
    # The source ships for the sake of its requirements, and the job that follows finds it uploaded.
    bundle = pack(small)
    code = replace(bundle.code, entrypoint=checkup.ENTRYPOINT, module=None, import_root="", logged_metrics=[])
    for_pip = _inputs_for_pip(spec, bundle)
    inputs = {
        name: _streamed(each) if name in for_pip else _sample_of(in_s3, Objects(account))
        for name, each in small.inputs.items()
        if (in_s3 := _without_manifest(each, Objects(account))) and not in_s3.is_local
    }
    if lacking := [name for name in for_pip if name not in inputs]:
        code = replace(code, requirements=[], requirements_file=None, wheels=[], project=None)
    known = {CHANNEL_PREFIX + name for name in for_pip if name in inputs}
    env = {name: text for name, text in small.env.items() if set(filter(is_for_container, names_in(text))) <= known}
    small, bundle = small.model_copy(update={"inputs": inputs, "env": env}), replace(bundle, code=code)
    draft = SageMakerBackend(account, build=spec.aws.network_isolation and code.needs_index).draft(small, bundle)
    return Checkup(spec, draft, draft.plan(), bundle, lacking)


def _reduced(spec: JobSpec, region: str) -> JobSpec:
    resources = {
        "instance_count": min(spec.resources.instance_count, _MOST_HOSTS),
        "max_run": RUN_SECONDS,
        "wait": WAIT_SECONDS,
        "fallback": [],
        "keep_alive": None,
        "stall_timeout": None,
        "restarts": 0,
    }
    env = {name: text for name, text in spec.env.items() if not _names_a_checkpoint(text)}
    env = {JOIN_VARIABLE: str(_JOIN_SECONDS), **env}
    if spec.checkpoints.uri:
        env[checkup.PREFIX_VARIABLE] = spec.checkpoints.uri
    changes: dict[str, Any] = {
        "name": f"{base_name(spec.name)[:37]}-doctor",
        "resources": spec.resources.model_copy(update=resources),
        "spot": spec.spot and Spot(max_wait=RUN_SECONDS + WAIT_SECONDS),
        "checkpoints": Checkpoints.model_validate({"sync": spec.checkpoints.sync}),
        "aws": spec.aws.model_copy(update={"request": _without_a_pool(spec.aws.request)}),
        "inputs": {name: each for name, each in spec.inputs.items() if not _names_a_checkpoint(each.uri or "")},
        "env": env,
        "scaling": Scaling.model_validate({}),
        "distribution": "none" if spec.distribution == "none" else "ddp",
        "args": [],
        **{key: {} for key in ("hyperparameters", "metrics", "model_parallel")},
        **dict.fromkeys(("framework", "notify", "supervisor")),
    }
    if spec.distribution == "smp" and not (spec.image.uri or spec.image.needs_build):
        changes["image"] = Image.model_validate({"uri": base_image(spec, region)})
    return spec.model_copy(update=changes)


def _names_a_checkpoint(text: str) -> bool:
    return any(map(CHECKPOINT_OF_JOB.fullmatch, names_in(text)))


def _without_a_pool(request: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(resources := request.get("ResourceConfig"), dict):
        return request
    return request | {"ResourceConfig": {key: each for key, each in resources.items() if "KeepAlive" not in key}}


def _inputs_for_pip(spec: JobSpec, bundle: Bundle) -> list[str]:
    """Those that the requirements name, or a variable that pip reads, as with `--find-links`."""
    text = "\n".join(bundle.requirement_lines)
    text += "".join(f"\n{value}" for value in read_by_pip(spec.env, text).values())
    named = {name.upper() for name in re.findall(r"(?:channel:|SM_CHANNEL_|/input/data/)([\w.-]+)", text)}
    return [name for name in spec.inputs if name.upper() in named]


def _without_manifest(channel: Input, objects: Objects) -> Input | None:
    """The first file that it lists stands for a manifest. None where that cannot be known."""
    if not (channel.manifest and channel.uri):
        return channel
    with tolerating(*DENIED):
        listed = read_manifest(objects, channel.uri)
        return channel.model_copy(update={"uri": listed.prefix + listed.names[0], "manifest": False})
    return None


def _streamed(channel: Input) -> Input:
    mode = "FastFile" if (channel.uri or "").endswith("/") and not channel.unpack else channel.mode
    return channel.model_copy(update={"mode": mode, "sharded": False})


def _sample_of(channel: Input, objects: Objects) -> Input:
    """A download is billed, so a copied input shrinks to one small file, or else is streamed."""
    channel = channel.model_copy(update={"unpack": False})
    if not (uri := channel.uri) or channel.mode != "File":
        return channel.model_copy(update={"sharded": False})
    sizes: dict[str, int] = {}
    with tolerating(*DENIED):
        sizes = objects.sizes(uri, limit=1000)
    keys = list(sizes)
    # SageMaker takes all that starts with the URI. In a sorted listing that shows in the next key, if there is one.
    after = [*keys[1:], None if len(keys) < 1000 else keys[-1]]
    alone = [key for key, later in zip(keys, after, strict=False) if later is None or not later.startswith(key)]
    if small := [key for key in alone if 0 < sizes[key] <= _LARGEST_SAMPLE_BYTES]:
        return channel.model_copy(update={"uri": uri + min(small, key=sizes.__getitem__), "sharded": False})
    folder = uri.rpartition("/")[0] + "/" if keys == [""] else uri
    return channel.model_copy(update={"uri": folder, "mode": "FastFile", "sharded": False})
