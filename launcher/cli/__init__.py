"""The `launch` command: parse, call, render.

Command modules import what they call inside the command, so that `launch --help` loads only Typer.
"""

import atexit
import gc
import io
import logging
import sys

from launcher.cli.app import app
from launcher.cli.terminal import NoticeHandler, say
from launcher.errors import Exit, LaunchError


def main() -> None:
    # botocore's models are many small objects that live to the end. Searching them for cycles as they load, and
    # again at exit, took a quarter of a submit's time.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    notices = logging.getLogger("launcher")
    notices.addHandler(NoticeHandler())
    notices.setLevel(logging.INFO)
    notices.propagate = False
    try:
        app(prog_name="launch")
    except LaunchError as error:
        say(str(error))
        sys.exit(error.exit_code)
    except OSError as error:
        say(f"{error.filename}: {error.strerror}." if error.filename else str(error))
        sys.exit(Exit.FAILED)
