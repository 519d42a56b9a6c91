"""Starts launch's supervisor as the script of AWS's toolkit, for a tuning job, whose request has no entrypoint."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[2])
    from launcher.runtime.supervisor import main

    sys.exit(main())
