"""launch as a user gets it: built, installed, and run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support.command import REPOSITORY

pytestmark = pytest.mark.job


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_init_then_local_trains(tmp_path, origin):
    source = tmp_path / "source"
    shutil.copytree(REPOSITORY / "launcher", source / "launcher", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, source)
    if origin == "wheel":
        call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path / "dist", source)
        (package,) = (tmp_path / "dist").glob("*.whl")
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "all"],
        ):
            call("git", *command, cwd=source)
        package = f"git+{source.as_uri()}"

    # A new environment that borrows torch and the other libraries. A .pth file does not bring the editable checkout.
    environment = tmp_path / "environment"
    call(sys.executable, "-m", "venv", "--without-pip", environment)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    python, command = environment / "bin/python", environment / "bin/launch"
    call(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package)
    shutil.rmtree(source)
    os.mkdir(work := tmp_path / "work")
    assert call(python, "-c", "import launcher; print(launcher.__file__)", cwd=work).startswith(str(site))

    call(command, "init", "demo", cwd=work)
    hosts = f"resources.instance_count={2 if origin == 'wheel' else 1}"
    status = json.loads(
        call(command, "local", "demo/job.yaml", "--engine", "process", "--set", hosts, "--json", cwd=work)
    )
    assert status["metrics"]["accuracy"] > 0.95
    call(command, "report", "last", cwd=work)
    assert (site / "launcher/packaging/Dockerfile").is_file()
