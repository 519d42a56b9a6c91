import os
import shutil

import pytest

from launcher.runtime.supervisor import processes


@pytest.mark.skipif(not shutil.which("ps") or not os.path.isdir("/proc"), reason="needs both ps and /proc")
def test_ps_tells_what_proc_tells():
    """ps is the only source on macOS."""
    by_ps, by_proc = (
        next(each for each in table() if each.pid == os.getpid()) for table in (processes.from_ps, processes.from_proc)
    )
    assert (by_ps.parent, by_ps.group, by_ps.name) == (by_proc.parent, by_proc.group, by_proc.name)
    assert by_ps.cpu_seconds == pytest.approx(sum(os.times()[:2]), abs=2)
