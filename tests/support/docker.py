"""Tests marked `docker` use whatever engine answers. Without one they skip, or fail under LAUNCH_REQUIRE_DOCKER=1."""

import os
from functools import cache

import pytest

from launcher.errors import ServiceError
from launcher.packaging.docker import docker, engine_info, inspect_image


@cache
def _why_not():
    try:
        engine_info()
    except ServiceError as error:
        return str(error)
    return None


def _unavailable(reason):
    if os.environ.get("LAUNCH_REQUIRE_DOCKER") == "1":
        pytest.fail(f"LAUNCH_REQUIRE_DOCKER is set, but {reason}", pytrace=False)
    pytest.skip(reason)


def require_engine(item):
    if item.get_closest_marker("docker") and _why_not():
        _unavailable(_why_not())


def _image(variable, holding):
    """Tests reach no registry, so their images must be on the machine already."""
    name = os.environ.get(variable)
    if not (name and inspect_image(name)):
        _unavailable(f"{variable} names no image on this machine. It needs one with {holding}.")
    return name


def small_image():
    return _image("LAUNCH_SMALL_IMAGE", "Python, pip and boto3")


def torch_image():
    return _image("LAUNCH_BASE_IMAGE", "Python, pip, boto3, torch and torchvision")


def leftovers(job):
    """The containers and networks of a local job."""
    label = f"--filter=label=launch.job={job}"
    return docker("ps", "--all", "--quiet", label).split() + docker("network", "ls", "--quiet", label).split()
