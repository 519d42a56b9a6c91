"""The `launch` command: parse, call, render.

Command modules import what they call inside the command, so that `launch --help` loads only Typer.
"""

from __future__ import annotations

import logging
import os
import sys

from launcher.cli.app import app
from launcher.cli.terminal import NoticeHandler, say
from launcher.errors import Exit, LaunchError


def main() -> None:
    notices = logging.getLogger("launcher")
    notices.addHandler(NoticeHandler())
    notices.setLevel(logging.INFO)
    notices.propagate = False
    try:
        app(prog_name="launch")
    except LaunchError as error:
        say(str(error))
        sys.exit(error.exit_code)
    except BrokenPipeError:
        # The reader, such as `head`, has what it wanted. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        say(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        sys.exit(Exit.FAILED)
