"""`python -m tests.support.standin [--port N] [--inert]` prints the variables that point `launch` at it, and serves."""

import argparse
import signal
import sys
from contextlib import closing, suppress

from tests.support.standin.server import StandIn

parser = argparse.ArgumentParser(description="A stand-in for SageMaker on this machine.")
parser.add_argument("--port", type=int, default=0)
parser.add_argument("--inert", action="store_true", help="accept jobs without running them")
options = parser.parse_args()

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
with closing(StandIn(options.port)) as standin, standin.in_use(), suppress(KeyboardInterrupt):
    standin.training.run_jobs = not options.inert
    print("export", *(f"{name}={value}" for name, value in standin.environment().items()), flush=True)
    signal.pause()
