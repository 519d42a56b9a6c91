"""Finds the files that this command's output goes to, so that they are not taken for code or data."""

import os
import stat
from contextlib import suppress
from glob import glob

from launcher.contract.folders import Keep


def not_own_output() -> Keep:
    """False for the file of `> submit.log` and, where there is a /proc to ask, for that of `| tee submit.log`."""
    written = _own_output()
    inodes = {status.st_ino for status in written}

    def keeps(entry: os.DirEntry[str]) -> bool:
        # The inode comes with the listing, which spares a million files their stat.
        if entry.inode() not in inodes:
            return True
        return not any(os.path.samestat(entry.stat(follow_symlinks=False), status) for status in written)

    return keeps


def _own_output() -> list[os.stat_result]:
    outputs = []
    for descriptor in (1, 2):
        with suppress(OSError):
            outputs.append(os.fstat(descriptor))
    followed = set()
    # It grows on the way, down a pipeline such as `| ts | tee`.
    for output in outputs:
        if stat.S_ISFIFO(output.st_mode) and output.st_ino not in followed:
            followed.add(output.st_ino)
            outputs += _written_by_readers(f"pipe:[{output.st_ino}]")
    return [output for output in outputs if stat.S_ISREG(output.st_mode)]


def _written_by_readers(pipe: str) -> list[os.stat_result]:
    found = []
    for stdin in glob("/proc/[0-9]*/fd/0"):
        with suppress(OSError):
            for descriptor in glob(f"{os.path.dirname(stdin)}/*") if os.readlink(stdin) == pipe else ():
                # The link's own mode tells how the file was opened.
                if os.lstat(descriptor).st_mode & (stat.S_IRUSR | stat.S_IWUSR) == stat.S_IWUSR:
                    found.append(os.stat(descriptor))
    return found
