"""Runs clean-up commands once its input closes, which also happens when launch is killed.

Run as a script: cleanup.py COMMANDS, a JSON list of argument lists. One that fails, because what it removes was never
made, does not keep the next from running.
"""

import json
import subprocess
import sys

if __name__ == "__main__":
    sys.stdin.read()
    for command in json.loads(sys.argv[1]):
        subprocess.run(command, capture_output=True)
