"""The file names of SageMaker's container contract, and the few that launch adds to it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

# AWS's toolkit reads the same variable, so one setting moves /opt/ml for both supervisors.
ROOT_VARIABLE = "SAGEMAKER_BASE_DIR"
DEFAULT_ROOT = "/opt/ml"

# Set where all hosts are processes on one machine: their names do not resolve, the ranks meet at 127.0.0.1 on this
# port, and the Python environment is the user's own, so nothing may be installed into it.
SHARED_MACHINE_PORT_VARIABLE = "LAUNCH_SHARED_MACHINE_PORT"

# Seconds from SIGTERM to SIGKILL, where the platform gives other than SageMaker's.
GRACE_VARIABLE = "LAUNCH_GRACE_SECONDS"
DEFAULT_GRACE_SECONDS = 120

# Seconds that a host waits for its peers to start, where that is not the usual.
JOIN_VARIABLE = "LAUNCH_JOIN_SECONDS"

# The folder in which ranks leave marks for their supervisor, such as that the loop has begun.
SIGNAL_VARIABLE = "LAUNCH_SIGNAL_DIR"
# The spec's `framework`, for each Python process of the script.
FRAMEWORK_VARIABLE = "LAUNCH_FRAMEWORK"
# The drill sets it to have a script's optimizers traced.
UPDATES_VARIABLE = "LAUNCH_TRACE_UPDATES"
# The checkpoint prefix where the record cannot name it: that of a pipeline's execution, or one set on an estimator.
CHECKPOINT_PREFIX_VARIABLE = "LAUNCH_CHECKPOINT_PREFIX"

# Exit code of a rank, and of a container, that was asked to stop and did not finish its training.
STOPPED_EXIT_CODE = 143

BUNDLE_CHANNEL = "launch-bundle"
RECORD_CHANNEL = "launch-job"
HIDDEN_CHANNELS = (BUNDLE_CHANNEL, RECORD_CHANNEL)
BUNDLE_FILE = "sourcedir.tar.gz"
RECORD_FILE = "job.json"
INBOX_FILE = "inspect"
# Outside /opt/ml, because SageMaker may hide what an image has there.
BAKED_BUNDLE = f"/opt/launch/{BUNDLE_FILE}"

# SageMaker allows 256 characters in one item of ContainerEntrypoint.
_BOOTSTRAP = (
    f"import os,shutil,sys;r=os.environ.get('{ROOT_VARIABLE}','{DEFAULT_ROOT}');c=r+'/code';"
    "shutil.unpack_archive(os.path.join(r,sys.argv[1]),c);sys.path[0]=c;"
    "from launcher.runtime.supervisor import main;sys.exit(main())"
)


def container_entrypoint(*, baked: bool) -> list[str]:
    """The fixed command that unpacks the bundle and becomes the supervisor."""
    return ["python3", "-c", _BOOTSTRAP, BAKED_BUNDLE if baked else f"input/data/{BUNDLE_CHANNEL}/{BUNDLE_FILE}"]


def results_uri(checkpoints: str) -> str:
    """Where a plain script's results are mirrored. Beside the checkpoints, as scripts take all in there for theirs."""
    return f"{checkpoints.rstrip('/')}.launch-results/"


@dataclass(frozen=True)
class Layout:
    """One host's /opt/ml tree, wherever it is rooted."""

    root: Path

    @classmethod
    def current(cls) -> Layout:
        return cls(Path(os.environ.get(ROOT_VARIABLE, DEFAULT_ROOT)))

    @property
    def code(self) -> Path:
        return self.root / "code"

    @property
    def input(self) -> Path:
        return self.root / "input"

    @property
    def config(self) -> Path:
        return self.input / "config"

    @property
    def hyperparameters(self) -> Path:
        return self.config / "hyperparameters.json"

    @property
    def resource_config(self) -> Path:
        return self.config / "resourceconfig.json"

    @property
    def input_config(self) -> Path:
        return self.config / "inputdataconfig.json"

    @property
    def checkpoint_config(self) -> Path:
        return self.config / "checkpointconfig.json"

    def channel(self, name: str) -> Path:
        return self.input / "data" / name

    @property
    def record(self) -> Path:
        return self.channel(RECORD_CHANNEL) / RECORD_FILE

    @property
    def inbox(self) -> Path:
        return self.root / INBOX_FILE

    @property
    def model(self) -> Path:
        return self.root / "model"

    @property
    def output(self) -> Path:
        return self.root / "output"

    @property
    def output_data(self) -> Path:
        return self.output / "data"

    @property
    def failure(self) -> Path:
        return self.output / "failure"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"


def grace_seconds(environment: Mapping[str, str] = os.environ) -> float:
    """From a SIGTERM to the SIGKILL."""
    return float(environment.get(GRACE_VARIABLE, DEFAULT_GRACE_SECONDS))
