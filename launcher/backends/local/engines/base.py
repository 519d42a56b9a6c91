"""What the cluster asks of an engine."""

import subprocess
from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from launcher.contract.layout import Layout


@dataclass(frozen=True)
class LocalHost:
    name: str
    tree: Layout
    environment: dict[str, str]
    gpus: list[str]


class RunningHosts(Protocol):
    """Hosts that have been started."""

    # Each host's output is its process's stdout, which closes when nothing of the host is left.
    processes: dict[str, subprocess.Popen[bytes]]

    def terminate(self, names: Collection[str]) -> None:
        """SIGTERM to each host's first process. A host that has ended is no error."""

    def kill(self) -> None:
        """SIGKILL to every process of every host."""


class Engine(Protocol):
    """Runs one job's hosts."""

    name: str
    interface: str
    sees_all_files: bool  # whether a host can follow a link to anywhere on this machine

    def address(self, index: int) -> str:
        """The name under which the other hosts know this one."""

    def link(self, tree: Layout, source: Path, place: Path) -> None:
        """Shows a file or folder of this machine at `place` in a host's tree."""

    def reclaim(self) -> None:
        """Makes the files that the hosts wrote this user's own."""

    def start(self, hosts: list[LocalHost], lock: int) -> AbstractContextManager[RunningHosts]:
        """Nothing of the hosts outlives the block, or this process; `lock` stays open until they are gone."""


def host_name(index: int) -> str:
    return f"algo-{index + 1}"
