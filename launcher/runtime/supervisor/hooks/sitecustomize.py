"""On the path of a shell entrypoint, so that the Python programs which it starts carry the probe too."""

import atexit
import contextlib
import importlib
import os
import sys


def _install_probe() -> None:
    from launcher.runtime.supervisor import probe

    folder, pid = os.environ[probe.FOLDER_VARIABLE], os.getpid()
    probe.install(folder)

    # Python keeps an uncaught exception here, whichever excepthook printed it.
    @atexit.register
    def report_uncaught() -> None:
        error = getattr(sys, "last_value", None)
        if error and os.getpid() == pid:
            probe.report_exception(folder, error)


def _run_the_hidden_sitecustomize() -> None:
    sys.path.remove(os.path.dirname(__file__))
    this = sys.modules.pop("sitecustomize")
    with contextlib.suppress(ImportError):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", this)


if __name__ == "sitecustomize":
    _run_the_hidden_sitecustomize()
    # A shell script may start another Python, too old for the probe or with a cleared environment.
    with contextlib.suppress(ImportError, SyntaxError, TypeError, KeyError):
        _install_probe()
