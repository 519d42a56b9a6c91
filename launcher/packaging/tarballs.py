"""Reads a .tar.gz so that damage shows."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

# What reading raises when the archive is cut short or its bytes have changed.
DAMAGE = (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError)


@contextmanager
def checked_tarball(stream: IO[bytes]) -> Iterator[tarfile.TarFile]:
    """tarfile's own gzip takes a stream that ends between two members for a whole one, and checks no checksum."""
    with gzip.GzipFile(fileobj=stream, mode="rb") as plain, tarfile.open(fileobj=plain, mode="r|") as archive:
        yield archive
        # gzip checks its length and checksum only at the very end.
        plain.read()
