"""What torchrun starts for each rank: a shim, which forks the rank and stays as its parent to report its exit code.

torchrun answers the end of one worker by signalling the others' whole process groups, and kills them 30 seconds later.
The shim never ends, so torchrun does neither, and the supervisor alone decides who is signalled and when.
"""

from __future__ import annotations

import os
import signal
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import NoReturn

from launcher.contract.layout import STOPPED_EXIT_CODE
from launcher.runtime.supervisor import probe


def main(scratch: str) -> None:
    folder = os.path.join(scratch, os.environ.get("LOCAL_RANK", "0"))
    argv = probe.read_orders(scratch)["argv"]
    # A script may signal its own group, as `kill 0` does.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if rank := os.fork():
        _report_exit_and_stay(folder, rank)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        pipe = os.open(os.path.join(folder, name), os.O_WRONLY)
        os.dup2(pipe, descriptor)
        os.close(pipe)
    probe.report(folder, "started", group=os.getpgrp())
    if argv[0].endswith(".sh"):
        _run_shell(folder, argv)
    _run_python(folder, argv)


def _report_exit_and_stay(folder: str, rank: int) -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    probe.report(folder, "exited", code=os.waitstatus_to_exitcode(os.waitpid(rank, 0)[1]))
    while True:
        signal.pause()


def _run_shell(folder: str, argv: list[str]) -> NoReturn:
    hooks = os.path.join(os.path.dirname(__file__), "hooks")
    os.environ["PYTHONPATH"] = hooks + os.pathsep + os.environ["PYTHONPATH"]
    os.environ[probe.FOLDER_VARIABLE] = folder
    # Python ignores these, and a program that it starts would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    # Read here so that the file needs no execute bit, which a checkout on Windows does not have.
    with open(argv[0], "rb") as script:
        first_line = os.fsdecode(script.readline())
    if first_line.endswith("\r\n"):
        sys.exit(f"{argv[0]} has Windows line ends, which a shell cannot read. Save it with LF line ends.")
    interpreter = first_line[2:].strip().split(None, 1) if first_line.startswith("#!") else ["bash"]
    try:
        os.execvp(interpreter[0], [*interpreter, *argv])
    except OSError as error:
        sys.exit(f"cannot run {argv[0]} with {interpreter[0]}: {error.strerror}")


def _run_python(folder: str, argv: list[str]) -> None:
    """As `python script` would. runpy cannot keep argv[0] relative while __file__ is absolute."""
    pid, path = os.getpid(), os.path.abspath(argv[0])
    probe.install(folder)
    script = ModuleType("__main__")
    script.__file__ = path
    script.__loader__ = SourceFileLoader("__main__", path)
    sys.modules["__main__"], sys.argv, sys.path[0] = script, argv, os.path.dirname(path)
    try:
        with open(path, "rb") as source:
            code = compile(source.read(), path, "exec", dont_inherit=True)
        exec(code, vars(script))
    except SystemExit as leaving:
        if leaving.code not in (None, 0, STOPPED_EXIT_CODE) and os.getpid() == pid:
            # Hydra and many scripts catch the real error, print it and exit. argparse's own says less than its output.
            cause = leaving.__context__
            leaving.__traceback__ = leaving.__traceback__ and leaving.__traceback__.tb_next
            informative = cause and not isinstance(leaving.code, str) and type(cause).__module__ != "argparse"
            probe.report_exception(folder, cause if cause and informative else leaving)
        raise
    except BaseException as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
        if os.getpid() == pid:
            probe.report_exception(folder, error)
        # As the interpreter would, so that exit handlers can tell that the script failed.
        sys.last_value = error
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
