"""Builds a spec's image, from launch's Dockerfile or the user's, and only when something in it has changed."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from launcher.errors import ServiceError, SpecError
from launcher.packaging.docker import docker, docker_aloud, engine_info, inspect_image
from launcher.spec.model import JobSpec

logger = logging.getLogger(__name__)

BASE_VARIABLE = "LAUNCH_BASE_IMAGE"
DOCKERFILE = Path(__file__).with_name("Dockerfile")
CPU_BASE = "python:3.12-slim"
CUDA_BASE = "nvidia/cuda:13.0.1-base-ubuntu24.04"

_REPOSITORY = "launch-image"
_FROM = re.compile(r"^\s*FROM\s+(?:--\S+\s+)*([^\s$-][^\s$]*)(?:\s|$)", re.IGNORECASE | re.MULTILINE)
_COPIES = re.compile(r"^\s*(COPY|ADD)\s|--mount=", re.IGNORECASE | re.MULTILINE)

# Called with an image's name before it is pulled, so that a higher layer can log in to its registry.
BeforePull = Callable[[str], None]


class BuiltImage(NamedTuple):
    tag: str
    size: int  # bytes, shared layers included
    created: float  # seconds since the epoch


def named_base(spec: JobSpec) -> str | None:
    """The base that the user chose, if any. LAUNCH_BASE_IMAGE stands only for that of launch's own Dockerfile."""
    return spec.image.base or (None if spec.image.dockerfile else os.environ.get(BASE_VARIABLE)) or None


def leaves_base_open(spec: JobSpec) -> bool:
    """Whether the user's Dockerfile starts with a bare `ARG BASE_IMAGE`, which asks launch for a base."""
    text = Path(spec.image.dockerfile).read_text(encoding="utf-8", errors="replace") if spec.image.dockerfile else ""
    head = re.split(r"(?im)^\s*FROM\s", text)[0]
    return bool(re.search(r"(?im)^\s*ARG\s+BASE_IMAGE\s*$", head))


def build_image(
    spec: JobSpec,
    *,
    gpu: bool,
    before_pull: BeforePull,
    platform: str | None = None,
    default_base: str | None = None,
) -> str:
    """The name of the spec's image, now on this machine, without its code or requirements.

    `default_base`, such as AWS's image, stands in for launch's own bases where the user names none.
    """
    if spec.image.uri:
        ensure_pulled(spec.image.uri, before_pull, platform)
        return spec.image.uri
    dockerfile = Path(spec.image.dockerfile or DOCKERFILE)
    text = dockerfile.read_text(encoding="utf-8", errors="replace")
    base, arguments = _build_arguments(spec, text, gpu, default_base)
    if base:
        ensure_pulled(base, before_pull, platform)
    parents = {name: inspect_image(name) for name in ([base] if base else []) + _FROM.findall(text)}

    # Where a build reads other files, only Docker's own cache can tell whether they have changed.
    reads_files = bool(_COPIES.search(text))
    parent_ids = [found["Id"] for found in parents.values() if found]
    tag = tag_for(text, arguments, parent_ids, platform, str(dockerfile) if reads_files else "")
    if reads_files or not inspect_image(tag):
        logger.info("Building the image %s from %s.", tag, dockerfile)
        for name in (name for name, found in parents.items() if not found):
            before_pull(name)
        options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        source = ["--file", str(dockerfile), str(dockerfile.parent)] if reads_files else ["-"]
        build(tag, platform, *options, *source, given="" if reads_files else text)
    return tag


def _build_arguments(
    spec: JobSpec, text: str, gpu: bool, default_base: str | None
) -> tuple[str | None, dict[str, str]]:
    """The base that the user or the caller names, if any, and the arguments that go with it."""
    if not spec.image.dockerfile:
        if base := named_base(spec) or default_base:
            return base, {"BASE_IMAGE": base, "TORCH": ""}
        version = spec.image.pytorch + ("" if spec.image.pytorch.count(".") > 1 else ".*")
        return None, {"BASE_IMAGE": CUDA_BASE if gpu else CPU_BASE, "TORCH": f"torch=={version}"}
    name, is_open = Path(spec.image.dockerfile).name, leaves_base_open(spec)
    base = spec.image.base or (default_base if is_open else None)
    if base and not re.search(r"(?im)^\s*ARG\s+BASE_IMAGE\b", text):
        raise SpecError([spec.problem("image.base", f"{name} must take it: `ARG BASE_IMAGE`, `FROM $BASE_IMAGE`.")])
    if is_open and not base:
        raise SpecError([spec.problem("image.base", f"is needed, because {name} gives BASE_IMAGE no default.")])
    return base, {"BASE_IMAGE": base} if base else {}


def build(tag: str, platform: str | None, *arguments: str, given: str = "") -> None:
    docker_aloud("build", "--force-rm", "--tag", tag, *platform_option(platform), *arguments, given=given)


def ensure_pulled(name: str, before_pull: BeforePull, platform: str | None = None) -> None:
    """An image that is here already is not asked for again."""
    found = inspect_image(name)
    if not found or platform not in (None, f"{found['Os']}/{found['Architecture']}"):
        before_pull(name)
        logger.info("Pulling %s.", name)
        docker_aloud("pull", *platform_option(platform), "--", name)


def platform_option(platform: str | None) -> list[str]:
    return [f"--platform={platform}"] if platform else []


def tag_for(*ingredients: object) -> str:
    return f"{_REPOSITORY}:{hashlib.sha256(json.dumps(ingredients).encode()).hexdigest()[:16]}"


def stale_images() -> list[BuiltImage]:
    """The images that launch built and that no container uses, newest first; none where no engine answers."""
    try:
        engine_info()
    except ServiceError:
        return []
    used = docker("ps", "--all", "--format", "{{.Image}}").split()
    tags = docker("images", _REPOSITORY, "--format", "{{.Repository}}:{{.Tag}}").split()
    return [
        BuiltImage(tag, found["Size"], datetime.fromisoformat(found["Created"]).timestamp())
        for tag in tags
        if tag not in used and (found := inspect_image(tag))
    ]


def remove_image(tag: str) -> None:
    docker("image", "rm", "--", tag)
