"""Runs commands on a disk that is really small or really read-only, whoever runs the tests."""

import os
import shlex
import subprocess

import pytest

from tests.support.command import LAUNCH

_OWN_MOUNTS = ["unshare", "--user", "--map-root-user", "--mount"]


def in_own_mounts(script, cwd):
    """The output of a bash script that has `launch`, and whose mounts end with it."""
    try:
        subprocess.run([*_OWN_MOUNTS, "mount", "-t", "tmpfs", "none", cwd], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this system gives no mounts to a user")
    return shell(script, cwd, _OWN_MOUNTS)


def shell(script, cwd, prefix=()):
    script = f'set -eo pipefail\nlaunch() {{ {shlex.join(LAUNCH)} "$@"; }}\n{script}'
    done = subprocess.run([*prefix, "bash", "-c", script], cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    output = os.fsdecode(done.stdout)
    assert done.returncode == 0, output[-5000:]
    return output


def on_small_home(script, cwd, megabytes=12):
    return in_own_mounts(f'mount -t tmpfs -o size={megabytes}m none "$LAUNCH_HOME"\n{script}', cwd)
