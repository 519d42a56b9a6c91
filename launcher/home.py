"""Where launch keeps its state on this machine."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import platformdirs


def home() -> Path:
    """The folder of local jobs, bundles and caches. LAUNCH_HOME moves it."""
    return Path(os.environ.get("LAUNCH_HOME") or platformdirs.user_data_dir("launch")).expanduser().absolute()


def config_file() -> Path:
    """The user's defaults for every spec."""
    folder = home() if os.environ.get("LAUNCH_HOME") else platformdirs.user_config_path("launch")
    return folder / "config.yaml"


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Readers see the old file or the whole new one, also when several processes write at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with partial.open("wb") as output:
            yield output
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
