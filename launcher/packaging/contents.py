"""Hashes files by content, and remembers the hashes so that unchanged files are not read again."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from launcher.contract.storage import replacing
from launcher.errors import UsageError
from launcher.home import home

# A file this fresh could change again without its timestamp moving.
_SETTLED_NANOSECONDS = 2_000_000_000


class File(NamedTuple):
    name: str  # relative, with forward slashes
    path: str
    size: int
    executable: bool = False
    stamp: str = ""  # changes whenever the content may have
    changed: int = 0
    content: bytes | None = None  # for a file that exists only in a bundle

    @classmethod
    def at(cls, path: str, name: str, status: os.stat_result | None = None) -> File:
        status = status or os.stat(path)
        stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} {status.st_ino}"
        return cls(name, path, status.st_size, bool(status.st_mode & stat.S_IXUSR), stamp, status.st_ctime_ns)

    @classmethod
    def generated(cls, name: str, text: str) -> File:
        return cls(name, "", len(text.encode()), content=text.encode())


Keep = Callable[[os.DirEntry[str]], bool]


def walk(folder: str, prefix: str = "", keep: Keep | None = None, above: tuple[str, ...] = ()) -> Iterator[File]:
    """Regular files, through links. A link that is broken, or that leads back up the tree, is passed over."""
    real = os.path.realpath(folder)
    if any(os.path.join(each, "").startswith(os.path.join(real, "")) for each in above):
        return
    with os.scandir(folder) as entries:
        kept = list(filter(keep, entries))
    for entry in kept:
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/", keep, (*above, real))
        elif os.path.isfile(entry) if entry.is_symlink() else entry.is_file():
            yield File.at(entry.path, prefix + entry.name, entry.stat())


def list_files(path: str | Path) -> list[File]:
    """All the files of a folder, or one file, sorted by name."""
    path = os.fspath(path)
    return sorted(walk(path)) if os.path.isdir(path) else [File.at(path, os.path.basename(path))]


def digest(files: Sequence[File]) -> str:
    """One hash of the names, contents and executable bits. Times, owners and places do not count."""
    first_path = next((file.path for file in files if file.path), "")
    cache = home() / "cache" / "hashes-1" / hashlib.sha256(os.fsencode(first_path)).hexdigest()[:24]
    known: dict[str, str] = {}
    with suppress(OSError, ValueError):
        known = json.loads(cache.read_bytes())
    settled: dict[str, str] = {}
    settled_before = time.time_ns() - _SETTLED_NANOSECONDS
    total = hashlib.sha256()
    for file in files:
        key = f"{file.path} {file.stamp}"
        content = known.get(key) or _content_hash(file)
        if file.path and file.changed < settled_before:
            settled[key] = content
        total.update(os.fsencode(f"{file.name}\0{file.executable:d}{content}"))
    if settled != known:
        with suppress(OSError), replacing(cache) as unfinished:
            unfinished.write_text(json.dumps(settled))
    return total.hexdigest()


def _content_hash(file: File) -> str:
    if file.content is not None:
        return hashlib.sha256(file.content).hexdigest()
    try:
        with open(file.path, "rb", buffering=0) as opened:
            return hashlib.file_digest(opened, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"cannot read {file.path}: {error.strerror}.") from None
