"""Calls the `docker` command, which knows the user's contexts and credential helpers."""

import json
import logging
import os
import re
import shutil
import subprocess
from collections import deque
from typing import Any

from launcher.errors import ServiceError

logger = logging.getLogger(__name__)

_ANSWER_SECONDS = 20
_LOGIN_IN_URL = re.compile(r"://[^/\s]+@")
_LINES_IN_ERROR = 15


def engine_info() -> dict[str, Any]:
    """What `docker info` says. Raises ServiceError with the cause where no engine answers."""
    if not shutil.which("docker"):
        raise ServiceError("there is no `docker` command on PATH")
    try:
        done = subprocess.run(
            ["docker", "info", "--format", "{{json .}}"], capture_output=True, text=True, timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ServiceError(f"the Docker engine did not answer within {_ANSWER_SECONDS} s") from None
    try:
        info = json.loads(done.stdout)
    except ValueError:
        info = {}
    if done.returncode or not info.get("ServerVersion"):
        cause = " ".join(info.get("ServerErrors") or done.stderr.split())
        raise ServiceError(f"no Docker engine answers: {cause.rstrip('.?') or 'docker info failed'}")
    return info


def docker(*arguments: str, **options: Any) -> str:
    """The command's output. `options` go to subprocess.run."""
    done = subprocess.run(["docker", *arguments], capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        raise _failure(arguments[0], (done.stdout + done.stderr).splitlines())
    return done.stdout.strip()


def docker_aloud(*arguments: str, given: str = "") -> None:
    """For builds and pulls, which take minutes: logs each line as it comes. `given` is the command's input."""
    last: deque[str] = deque(maxlen=3)
    pipe = subprocess.PIPE
    # An attestation holds the time of its build, so an unchanged image would get a new id and be pushed again.
    variables = {"BUILDX_NO_DEFAULT_ATTESTATIONS": "1", **os.environ}
    with subprocess.Popen(
        ["docker", *arguments],
        env=variables,
        stdin=pipe,
        stdout=pipe,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                process.stdin.write(given)
        except BrokenPipeError:
            pass  # it has failed already, and its output says why
        for line in filter(str.strip, process.stdout):
            # Some of pip's errors quote the index's URL with its password.
            last.append(_LOGIN_IN_URL.sub("://***@", line.rstrip()))
            logger.info("  %s", last[-1])
    if process.returncode:
        raise _failure(arguments[0], list(last))


def inspect_image(name: str) -> dict[str, Any] | None:
    """None for an image that is not on this machine."""
    done = subprocess.run(["docker", "image", "inspect", "--", name], capture_output=True, text=True)
    return None if done.returncode else json.loads(done.stdout)[0]


def log_in(registry: str, user: str, password: str) -> None:
    docker("login", "--username", user, "--password-stdin", registry, input=password)


def _failure(verb: str, lines: list[str]) -> ServiceError:
    return ServiceError(f"docker {verb} failed: " + "\n".join(lines[-_LINES_IN_ERROR:]).strip())
