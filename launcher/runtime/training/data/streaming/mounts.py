"""Reads part of a file that may be on a mount of S3."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache


def is_on_fuse(path: str) -> bool:
    """As a FastFile channel is. There the kernel drops a file's cached pages whenever anyone opens it."""
    return _is_fuse(os.stat(path).st_dev)


@lru_cache(maxsize=64)
def _is_fuse(device: int) -> bool:
    number = b"%d:%d" % (os.major(device), os.minor(device))
    with suppress(OSError), open("/proc/self/mountinfo", "rb") as mounts:
        for line in mounts:
            if line.split()[2] == number:
                return line.partition(b" - ")[2].startswith((b"fuse ", b"fuse."))
    return False


def read_range(path: str, offset: int, size: int) -> bytes:
    """Short only at the file's end. It opens the file anew, as a mount of S3 has a connection for each opening."""
    if is_on_fuse(path):
        # Past the kernel's cache, which would read on into another rank's block, and again what an opening drops.
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", buffering=0) as direct:
            if len(data := os.pread(direct.fileno(), size, offset)) == size:
                return data
    with open(path, "rb") as file:
        file.seek(offset)
        return file.read(size)
