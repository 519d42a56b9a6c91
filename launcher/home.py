"""Where launch keeps its state on this machine."""

import os
from pathlib import Path

import platformdirs


def home() -> Path:
    """The folder of local jobs, bundles and caches. LAUNCH_HOME moves it."""
    return Path(os.environ.get("LAUNCH_HOME") or platformdirs.user_data_dir("launch")).expanduser().absolute()


def config_file() -> Path:
    """The user's defaults for every spec."""
    folder = home() if os.environ.get("LAUNCH_HOME") else platformdirs.user_config_path("launch")
    return folder / "config.yaml"
