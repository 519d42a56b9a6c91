import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.runtime.supervisor.console import Console, Stream
from tests.support.hosts import Cluster


class Recorder(Console):
    def __init__(self):
        super().__init__()
        self.lines = []

    def write(self, label, masked_lines):
        self.lines += masked_lines


def lines_of(*chunks, secret=None):
    console = Recorder()
    if secret:
        console.hide(secret)
    stream = Stream(console, "")
    for chunk in chunks:
        stream.feed(chunk)
    stream.flush()
    return console.lines


@given(st.integers(1, 12))
def test_lines_do_not_depend_on_how_the_bytes_arrive(size):
    data = "é one\r\n\nkey=hunter2!\nlast".encode()
    chunks = [data[at : at + size] for at in range(0, len(data), size)]
    assert lines_of(*chunks, secret="hunter2!") == ["é one", "", "key=***", "last"]


def test_redraws_are_folded_to_the_first_and_the_last():
    assert lines_of(*(b"\r%d" % step for step in range(5000)), b"\nnext\n") == ["0", "4999", "next"]
    assert lines_of(*(b"%d\r" % step for step in range(5000))) == ["0", "4999"]


def test_nested_progress_bars_are_folded():
    assert len(lines_of(*(b"\n\r%d\x1b[A" % step for step in range(5000)))) <= 3


def test_a_line_with_no_end_is_cut_without_losing_text_or_showing_a_secret():
    lines = lines_of(*[b"x" * 1000 + b"hunt", b"er2!"] * 300, secret="hunter2!")
    assert "".join(lines) == ("x" * 1000 + "***") * 300
    assert max(map(len, lines)) <= 60_000


def test_bytes_that_are_not_text_are_replaced():
    assert lines_of(b"a\xff\n") == ["a\ufffd"]


def test_parts_and_spellings_of_a_secret_are_masked():
    key = "-----BEGIN-----\nabc'\"def\n-----END-----"
    assert lines_of(f"{key}\n{key!r}\n{json.dumps(key)}".encode(), secret=key) == ["***", "'***'", '"***"']
    assert lines_of(b"bad password p@ss-word", secret="https://me:p%40ss-word@host/") == ["bad password ***"]


@pytest.mark.job
def test_output_of_c_code_and_child_processes_is_labelled_in_whole_lines(tmp_path):
    script = """
        import ctypes, os, subprocess
        os.write(1, b"half ")
        os.write(2, b"a warning\\n")
        os.write(1, b"and half\\n")
        ctypes.CDLL(None).puts(b"from C")
        subprocess.run(["echo", "from a child"])
        for number in range(50_000):
            print(number)
        os.write(1, b"no new line")
    """
    job = Cluster(tmp_path, {"train.py": script}, hosts=2).run()
    printed = [line.removeprefix("[rank 1] ") for line in job[1].output.splitlines() if line.startswith("[rank 1] ")]
    printed.remove("a warning")
    assert printed == ["half and half", "from C", "from a child", *map(str, range(50_000)), "no new line"]


@pytest.mark.job
@pytest.mark.parametrize("uses_runtime", [True, False])
def test_ddps_advice_on_unused_parameters_is_shown_only_to_a_script_that_can_take_it(tmp_path, uses_runtime):
    script = f"""
        import os, pathlib, sys
        if {uses_runtime}:
            pathlib.Path(os.environ["LAUNCH_SIGNAL_DIR"], "runtime").touch()
        print("[W reducer.cpp] Warning: find_unused_parameters=True was specified in DDP constructor", file=sys.stderr)
    """
    with Cluster(tmp_path, {"train.py": script}, distribution="none") as cluster:
        cluster.run()
    assert ("find_unused_parameters" in cluster.output) != uses_runtime


@pytest.mark.job
@pytest.mark.parametrize("stdout", ["closed pipe", "full disk"])
def test_a_log_that_cannot_be_written_does_not_change_how_the_host_ends(tmp_path, stdout):
    job = Cluster(tmp_path, {"train.py": "print('a line')"})
    breaking = {"closed pipe": "r, w = os.pipe(); os.close(r)", "full disk": "w = os.open('/dev/full', os.O_WRONLY)"}
    start = f"import os, sys; {breaking[stdout]}; os.dup2(w, 1); os.execv(sys.argv[1], sys.argv[1:])"
    job.start(job[0], prefix=["env", "-u", "PYTHONUNBUFFERED", sys.executable, "-c", start])
    job.run()
