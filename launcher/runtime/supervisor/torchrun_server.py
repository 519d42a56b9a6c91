"""Imports torchrun once, and forks one for each byte on its input. That saves every restart an import of torch."""

from __future__ import annotations

import os
import sys

from launcher.runtime.supervisor.torchrun import imported

EXIT_CODE_FILE = "torchrun-exit"


def main(scratch: str, *arguments: str) -> None:
    torchrun = imported()
    while os.read(0, 1):
        if not (child := os.fork()):
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            sys.exit(torchrun.main(list(arguments)))
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with open(os.path.join(scratch, EXIT_CODE_FILE), "a") as file:
            file.write(f"{code}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
