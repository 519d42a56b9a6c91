"""Has living ranks dump their stacks, and puts those in the log."""

from __future__ import annotations

import time

from launcher.contract.lines import rank_label
from launcher.runtime.supervisor import probe, processes, stacks
from launcher.runtime.supervisor.console import Console
from launcher.runtime.supervisor.ranks import Rank


class StackRequest:
    """Making one asks every Python process of the ranks, and does not block."""

    def __init__(self, ranks: list[Rank]) -> None:
        table = processes.living_processes()
        self._asked = {
            rank: [each.pid for each in processes.family(table, [rank.group or -1]) if each.pid in rank.pythons]
            for rank in ranks
        }
        for pids in self._asked.values():
            for pid in pids:
                processes.send_signal(pid, probe.DUMP_SIGNAL)

    def wait(self, seconds: float) -> None:
        """Until all have finished writing, or for that long."""
        deadline, previous = time.monotonic() + seconds, None
        while True:
            time.sleep(0.05)
            texts = [text for rank in self._asked for text in self._read(rank)]
            if (all(texts) and texts == previous) or time.monotonic() > deadline:
                return
            previous = texts

    def show(self, rank: Rank, console: Console) -> list[str]:
        """Logs what each of the rank's processes has dumped so far, and returns it masked."""
        dumps = [console.mask(text) for text in self._read(rank)]
        console.write(rank_label(rank.number), [line for dump in dumps for line in dump.splitlines()])
        return dumps

    def _read(self, rank: Rank) -> list[str]:
        return [stacks.read_dump(rank.folder, pid) for pid in self._asked[rank]]
