"""`resume --code` takes only the code. This names the other keys in which the spec differs from the job."""

import json
import logging
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from launcher.aws.objects import Objects
from launcher.backends.sagemaker.manifests import manifest_copy
from launcher.contract.placeholders import map_leaves
from launcher.contract.record import JobRecord
from launcher.errors import LaunchError, SpecError
from launcher.jobs.backend import Backend
from launcher.packaging.contents import digest
from launcher.packaging.inputs import list_files
from launcher.plan.locations import Locations
from launcher.spec.code import CODE_KEYS
from launcher.spec.document import Unquoted
from launcher.spec.layers import VALUES_MAY_BE_NULL, merge, override_layer
from launcher.spec.load import load_spec, respec
from launcher.spec.model import JobSpec
from launcher.spec.origins import KeyPath, dotted, flattened
from launcher.spec.substitute import CONTAINER_KEYS, resolve_text
from launcher.workflows.lookups import is_plain_artifact, lookup_for, with_checkpoint_inputs

log = logging.getLogger(__name__)

# A local job's record has these as this machine ran them, or does without them.
_OF_THE_CLOUD = (("aws",), ("checkpoints", "uri"), ("resources", "fallback"), ("resources", "wait"))
_UNSET = object()


def warn_of_other_keys(backend: Backend[Any], record: JobRecord, path: Path, overrides: Sequence[str]) -> list[str]:
    """Returns the keys in which the file differs from the job, but for those that `--set` has settled."""
    local = backend.name == "local"
    try:
        spec = with_checkpoint_inputs(load_spec(path, overrides, local=local))
    except SpecError as error:
        log.warning(
            "only the code is taken from %s. Its other keys cannot be compared with the job's:\n%s", path, error
        )
        return sorted({problem.key for problem in error.problems})
    written, ran = spec.to_dict(), dict(flattened(respec(record.spec).to_dict()))
    meant = dict(flattened(_as_recorded(backend, record, spec)))
    passed_over = [*((key,) for key in CODE_KEYS), *_settled_by(overrides, spec), *(_OF_THE_CLOUD if local else ())]
    differing = [
        key
        for key in meant | ran
        if meant.get(key, _UNSET) != ran.get(key, _UNSET) and not any(key[: len(each)] == each for each in passed_over)
    ]
    if differing:
        lines: dict[str, str] = {}
        for key in differing:
            flags = _taking_over(key, written)
            lines.setdefault(flags, f"  {flags}  ({_of_the_job(key, flags, ran.get(key))})")
        heading = (
            f"only the code is taken from {path}. The job keeps its own value of these keys, unless you add --set:"
        )
        log.warning("%s", "\n".join([heading, *lines.values()]))
    return list(map(dotted, differing))


def _settled_by(overrides: Sequence[str], spec: JobSpec) -> list[KeyPath]:
    layers = [override_layer(text, ()) for text in overrides]
    typed = [each for layer in layers for each in flattened(layer.values)]
    # A merge drops the keys that are set to null.
    keys = [key for key, value in typed if value is None]
    if spec.argument_style == "hydra":
        # It may be one key with dots in the job's spec and a path in the file, so both readings count.
        keys += [(key[0], ".".join(map(str, key[1:]))) for key, _ in typed if key[0] == "hyperparameters"]
    return [*keys, *(key for key, _ in flattened(merge(layers).values))]


def _as_recorded(backend: Backend[Any], record: JobRecord, spec: JobSpec) -> dict[str, Any]:
    """What a record would hold of the spec. A look-up that fails counts as a difference."""
    account = backend.account.for_spec(respec(record.spec))
    lookup = cache(lookup_for(replace(backend, account=account)))

    def filled(key: KeyPath, text: str) -> str:
        if "${" in text and key != ("aws", "bucket") and not (spec.for_local and key[0] == "aws"):
            with suppress(LaunchError):
                return resolve_text(text, lookup, final=key[0] not in CONTAINER_KEYS)
        return text

    values = map_leaves(spec.to_dict(), filled)
    stored = Locations.of_bundle(record.bundle_uri)
    for name, each in spec.inputs.items():
        recorded = values["inputs"][name]
        if each.uri and is_plain_artifact(each.uri, recorded["uri"]):
            recorded.pop("unpack", None)
        if each.manifest and not spec.for_local:
            with suppress(LaunchError):
                filled_in = spec.model_copy(update={"inputs": {name: each.model_copy(update={"uri": recorded["uri"]})}})
                copy = manifest_copy(filled_in, name, Objects(account), stored)
                recorded["uri"] = copy.uri if copy else recorded["uri"]
        elif each.uri and each.is_local:
            uri = Path(each.uri).as_uri() if spec.for_local else stored.input(digest(list_files(each.uri, [])))
            recorded["uri"] = uri
    if spec.for_local and spec.distribution in ("smddp", "smp"):
        values |= {"distribution": "ddp", "supervisor": "launcher"}
    return values


def _taking_over(key: KeyPath, written: dict[str, Any]) -> str:
    """The flags that give the job what the file has there."""
    value: Any = written
    for depth, part in enumerate(key, 1):
        if not isinstance(value, dict) or part not in value:
            if depth > 1 and key[0] in VALUES_MAY_BE_NULL:
                return f"{_flag(key[:1], None)} {_flag(key[:1], written[str(key[0])])}"
            # All of a section that the file lacks, as what is left of it may be invalid, or still act.
            return _flag(key[:depth], None)
        value = value[part]
    return _flag(key, True if key == ("spot",) else value)


def _flag(key: KeyPath, value: Any) -> str:
    return f"--set {shlex.quote(f'{dotted(key)}={_shown(value)}')}"


def _of_the_job(key: KeyPath, flags: str, value: Any) -> str:
    name = "" if f"{dotted(key)}=" in flags else f" {dotted(key)}"
    return f"the job's{name} is {'not set' if value is None else 'another' if '${secret:' in flags else _shown(value)}"


def _shown(value: Any) -> str:
    """As `--set` reads it back. Text that would pass for a number or a list is quoted."""
    is_plain = isinstance(value, str) and value.isprintable() and not value.startswith(("[", "{", '"', "'"))
    return value if is_plain and Unquoted(value).typed() == value else json.dumps(value, ensure_ascii=False)
