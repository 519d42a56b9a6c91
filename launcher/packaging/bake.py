"""Bakes a job's requirements and its bundle into an image."""

import json
import logging
import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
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
import os, shutil, sys, tempfile
with tempfile.TemporaryDirectory() as code:
    shutil.unpack_archive("/{BUNDLE_FILE}", code)
    os.remove("/{BUNDLE_FILE}")
    sys.path[0] = code
    import launcher
    sys.path.append(sys.path.pop(0))
    from launcher.runtime.supervisor.baking import main
    sys.exit(main(code))
"""


def bake_image(base: str, bundle: Bundle, *, pip_variables: Mapping[str, str], as_written: Mapping[str, str]) -> str:
    """The tag of `base`, from `build_image`, with the requirements installed and the bundle at BAKED_BUNDLE.

    `pip_variables` may hold passwords, which end up in no layer, setting or history. The requirements have a layer of
    their own, so a change to the code alone installs none of them again. `as_written` has those variables as the spec
    gives them: a secret by its name, so that a new token installs nothing again either.
    """
    found = json.loads(docker("image", "inspect", "--", base))[0]
    installed = _with_requirements(base, found["Id"], bundle, pip_variables, as_written)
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
            build(tag, CLOUD_PLATFORM, context)
    return tag


def _with_requirements(
    base: str, base_id: str, bundle: Bundle, variables: Mapping[str, str], as_written: Mapping[str, str]
) -> str:
    code = bundle.code
    wanted = [*code.requirements, *code.wheel_paths]
    arguments = [*(["--requirement", code.requirements_file] if code.requirements_file else []), "--", *wanted]
    # Without the logins in URLs, which change with every token.
    indexes = {name: value.rpartition("@")[2] for name, value in variables.items() if name.startswith("PIP_")}
    deciding = indexes | {name: text for name, text in as_written.items() if name not in indexes}
    orders = {"arguments": arguments, "variables": dict(variables), "project": None}
    if wanted or code.requirements_file:
        tag = tag_for(base_id, arguments, _requirements_hash(bundle), deciding)
        base = base_id = _committed(tag, "the requirements", base_id, bundle, orders)
    if code.project and not code.project.in_requirements:
        project = asdict(code.project)
        tag = tag_for(base_id, project, code.sha256, deciding)
        base = _committed(tag, "the project", base_id, bundle, {**orders, "project": project})
    return base


def _committed(tag: str, what: str, base: str, bundle: Bundle, orders: Mapping[str, object]) -> str:
    if inspect_image(tag):
        return tag
    logger.info("Installing %s, as %s.", what, tag)
    options = ["--interactive", "--user=0", "--entrypoint=python3", *platform_option(CLOUD_PLATFORM)]
    container = docker("create", *options, base, "-c", _INSTALL)
    try:
        docker("cp", str(bundle.archive()), f"{container}:/{BUNDLE_FILE}")
        docker_aloud("start", "--attach", "--interactive", container, given=json.dumps(orders))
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
