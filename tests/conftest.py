"""Keeps every test, and every process that it starts, away from real credentials and outside addresses."""

import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support import job_guard, scheduling
from tests.support.docker import require_engine
from tests.support.offline import sitecustomize as offline
from tests.support.standin.fixtures import inert, module_standin, standin, standin_server  # noqa: F401

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")

_SUPPORT = Path(__file__).parent / "support"
_KEPT = ("LAUNCH_BASE_IMAGE", "LAUNCH_SMALL_IMAGE", "LAUNCH_REQUIRE_DOCKER")

for _name in [name for name in os.environ if name.startswith(("AWS_", "LAUNCH_", "SM_", "SAGEMAKER_"))]:
    if _name not in _KEPT:
        del os.environ[_name]
os.environ.update(
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    # A closed loopback port, until a fixture points this at a server of its own.
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    SAGEMAKER_USER_CONFIG_OVERRIDE=str(_SUPPORT / "sdk_without_telemetry.yaml"),
    SAGEMAKER_SUPPRESS_V2_WARNING="1",
    # A thread that spins for its sibling takes the core from another test.
    OMP_WAIT_POLICY="PASSIVE",
    OPENBLAS_NUM_THREADS="1",
    PIP_NO_INDEX="1",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    MLFLOW_DISABLE_TELEMETRY="true",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
    PYTHONPATH=str(_SUPPORT / "offline"),
)
offline.refuse_outside_addresses()
job_guard.install()
# A shell starts a background command with Ctrl-C ignored, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def launch_home(tmp_path_factory, monkeypatch):
    """An empty LAUNCH_HOME for each test."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("LAUNCH_HOME", str(home))
    return home


@pytest.fixture(autouse=True)
def signals_left_unblocked():
    """The commands of later tests would inherit the mask, and never hear their Ctrl-C."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    yield
    assert signal.pthread_sigmask(signal.SIG_SETMASK, before) == before


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    return scheduling.scheduler(config, log) if config.getvalue("dist") == "loadfile" else None


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        scheduling.put_longest_first(items)


def pytest_collection_finish():
    # As in the command. Searching torch's and botocore's many lasting objects for cycles took a sixth of the time.
    gc.freeze()
    gc.set_threshold(200_000)


def pytest_itemcollected(item):
    if item.get_closest_marker("docker") or item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.job)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    job_guard.watch(item)
    require_engine(item)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    with job_guard.watching_standin(item):
        return (yield)
