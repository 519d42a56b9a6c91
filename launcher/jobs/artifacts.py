"""Unpacks an archive that a job wrote."""

from __future__ import annotations

import tarfile
import zlib
from pathlib import Path
from typing import IO

from launcher.errors import LaunchError


def unpack(archive: IO[bytes], folder: Path) -> None:
    """Never writes outside `folder`, whatever names and links the archive holds."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tarfile.open(fileobj=archive, mode="r|*") as members:
            members.extractall(folder, filter="data")
    except tarfile.FilterError as error:
        raise LaunchError(f"refused to unpack the rest of the archive into {folder}: {error}.") from None
    except (tarfile.TarError, zlib.error, EOFError) as error:
        raise LaunchError(f"the archive for {folder} is damaged: {error}.") from None
