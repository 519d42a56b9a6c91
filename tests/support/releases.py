"""Earlier releases, installed from git history, and today's code behind the same handle."""

import io
import json
import os
import subprocess
import sys
import sysconfig
import tarfile
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import pytest

from tests.support.command import LAUNCH, REPOSITORY, child_process

# Each release adds its line, and every test in tests/releases/ then runs against it too.
RELEASES = {
    "0.1.0": "e1cafc9e04ae672ce15d6325c98b8ad2114041a4",
}
PROGRAMS = REPOSITORY / "tests/releases/programs"


@dataclass(frozen=True)
class Version:
    """One version of launch, as its user has it. `source` holds its job_specs/ and entrypoints/."""

    python: Path
    command: tuple
    source: Path

    def launch(self, *arguments, **options):
        return _call(*self.command, *arguments, **options)

    def launch_json(self, *arguments, **options):
        return json.loads(self.launch(*arguments, "--json", **options).stdout)

    def run_python(self, script, *arguments, **options):
        return _call(self.python, script, *arguments, **options)

    @contextmanager
    def launching(self, *arguments):
        """The running command, with stderr joined to stdout."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with child_process([*map(str, self.command), *map(str, arguments)], **pipes) as process:
            yield process
            process.kill()


TODAY = Version(Path(sys.executable), tuple(LAUNCH), REPOSITORY)


def install(commit, folder):
    """Installs that commit, offline, in an environment of its own. Skips the test where the clone lacks it."""
    if _call("git", "cat-file", "-e", f"{commit}^{{commit}}", cwd=REPOSITORY, expect=None).returncode:
        pytest.skip(f"this clone lacks the released commit {commit[:7]}. `git fetch --unshallow` brings it.")
    source, environment = folder / "source", folder / "environment"
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(["git", "archive", commit], cwd=REPOSITORY))) as tree:
        tree.extractall(source, filter="data")

    # It borrows torch and the other libraries. A .pth file does not bring the editable checkout.
    _call(sys.executable, "-m", "venv", "--without-pip", environment)
    (site,) = environment.glob("lib/*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    # Its script, since `python -m launcher` would import today's code whenever the repository is the working folder.
    release = Version(environment / "bin/python", (environment / "bin/launch",), source)
    release.run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", source)

    imports = release.launch("schema", cwd=REPOSITORY, env=os.environ | {"PYTHONVERBOSE": "1"}).stderr
    ours = [line for line in imports.splitlines() if "code object from" in line and "/launcher/" in line]
    assert ours and all(str(site) in line for line in ours), "the release imports other code:\n" + "\n".join(ours)
    return release


def read_until(process, text):
    seen = ""
    while text not in seen:
        line = process.stdout.readline()
        assert line, f"it ended without printing {text!r}:\n{seen}"
        seen += line


def bits(path):
    """A state dict in a form that is equal only where every bit is."""
    import torch

    tensors = torch.load(path).items()
    return {name: (each.dtype, each.shape, sha256(each.numpy().tobytes()).hexdigest()) for name, each in tensors}


def _call(*command, expect=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=900, **options)
    assert expect in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done
