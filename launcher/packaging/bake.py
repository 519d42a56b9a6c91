"""Bakes a job's requirements and its bundle into an image."""

import json
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from pathlib import Path

from launcher.contract.layout import BAKED_BUNDLE, BUNDLE_FILE
from launcher.packaging.bundle import Bundle
from launcher.packaging.contents import digest
from launcher.packaging.docker import docker, docker_aloud, inspect_image
from launcher.packaging.image import build, platform_option, tag_for

logger = logging.getLogger(__name__)

CLOUD_PLATFORM = "linux/amd64"

# pip runs in a container that is then committed, and its settings come on stdin. A build argument would stay in the
# image's history, and a build secret needs BuildKit, which not every engine has.
_INSTALL = f"""
import json, os, shutil, subprocess, sys, tempfile
variables = dict(os.environ, PIP_BREAK_SYSTEM_PACKAGES="1", PIP_ROOT_USER_ACTION="ignore", PIP_NO_INPUT="1")
variables.update(json.load(sys.stdin))
with tempfile.TemporaryDirectory() as code:
    shutil.unpack_archive("/{BUNDLE_FILE}", code)
    os.remove("/{BUNDLE_FILE}")
    pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check"]
    sys.exit(subprocess.call(pip + sys.argv[1:], cwd=code, env=variables))
"""


def bake_image(
    base: str, bundle: Bundle, *, pip_variables: Mapping[str, str] | None = None, platform: str = CLOUD_PLATFORM
) -> str:
    """The tag of `base`, from `build_image`, with the requirements installed and the bundle at BAKED_BUNDLE.

    `pip_variables` may hold passwords, which end up in no layer, setting or history. The requirements have a layer of
    their own, so a change to the code alone installs nothing again.
    """
    found = json.loads(docker("image", "inspect", "--", base))[0]
    installed = _with_requirements(base, found["Id"], bundle, pip_variables or {}, platform)
    settings = found["Config"]
    dockerfile = f"FROM {installed}\nCOPY {BUNDLE_FILE} {BAKED_BUNDLE}\n"
    if installed != base:
        # The commit took these from the container that ran pip.
        dockerfile += (
            f"ENTRYPOINT {json.dumps(settings.get('Entrypoint') or [])}\n"
            f"CMD {json.dumps(settings.get('Cmd') or [])}\n"
            f"USER {settings.get('User') or 'root'}\n"
        )
    tag = tag_for(dockerfile, found["Id"], bundle.code.sha256)
    if not inspect_image(tag):
        logger.info("Adding the code, as %s.", tag)
        with tempfile.TemporaryDirectory() as context:
            Path(shutil.copyfile(bundle.archive(), Path(context, BUNDLE_FILE))).chmod(0o644)
            Path(context, "Dockerfile").write_text(dockerfile)
            build(tag, platform, context)
    return tag


def _with_requirements(base: str, base_id: str, bundle: Bundle, variables: Mapping[str, str], platform: str) -> str:
    code = bundle.code
    wanted = [*code.requirements, *(f"./{wheel}" for wheel in code.wheels)]
    if not (wanted or code.requirements_file):
        return base
    arguments = [*(["--requirement", code.requirements_file] if code.requirements_file else []), "--", *wanted]
    # Without the logins in URLs, which change with every token.
    indexes = {name: value.rpartition("@")[2] for name, value in variables.items() if name.startswith("PIP_")}
    tag = tag_for(base_id, arguments, _requirements_hash(bundle), indexes)
    if inspect_image(tag):
        return tag
    logger.info("Installing the requirements, as %s.", tag)
    options = ["--interactive", "--user=0", "--entrypoint=python3", *platform_option(platform)]
    container = docker("create", *options, base_id, "-c", _INSTALL, *arguments)
    try:
        docker("cp", str(bundle.archive()), f"{container}:/{BUNDLE_FILE}")
        docker_aloud("start", "--attach", "--interactive", container, given=json.dumps(dict(variables)))
        docker("commit", container, tag)
    finally:
        subprocess.run(["docker", "rm", "--force", "--volumes", container], capture_output=True)
    return tag


def _requirements_hash(bundle: Bundle) -> str:
    code = bundle.code
    files = [file for file in bundle.files if file.name in (*code.wheels, code.requirements_file)]
    texts = (file.content or Path(file.path).read_bytes() for file in files if file.name == code.requirements_file)
    # A line such as `./lib` installs other files of the bundle.
    return code.sha256 if any(b"./" in text for text in texts) else digest(files)
