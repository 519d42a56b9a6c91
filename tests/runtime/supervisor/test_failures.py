import json
import subprocess

import pytest

from tests.support.hosts import Cluster

pytestmark = pytest.mark.job


def failed(tmp_path, script, name="train.py", **options):
    return Cluster(tmp_path, {name: script}, **options).run(expect=1)


def test_every_host_names_the_one_rank_of_four_that_raised(tmp_path):
    script = """
        import sys, time
        import torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        try:
            if dist.get_rank() == 3:
                print("warning\\n" * 700, file=sys.stderr)
                1 / 0
            dist.barrier()
        finally:
            # Its peers fail first, and only then does its own error leave the script.
            late = dist.get_rank() == 3
            dist.destroy_process_group()
            time.sleep(1 if late else 0)
    """
    job = failed(tmp_path, script, hosts=2, distribution="ddp", processes_per_host=2)
    for host in job.hosts:
        assert host.failure.startswith("ZeroDivisionError: division by zero (train.py:8, rank 3 on algo-2)")
    events = {event["rank"]: event for event in job.events("failure")}
    assert {rank: event["knock_on"] for rank, event in events.items()} == {0: True, 1: True, 2: True, 3: False}
    assert min(events.values(), key=lambda event: event["time"])["rank"] != 3
    assert "1 / 0" in events[3]["traceback"]
    assert "ChildFailedError" not in job.output


def test_the_place_is_the_deepest_frame_in_the_users_code(tmp_path):
    files = {"train.py": "import lib.io\nlib.io.load()", "lib/io.py": "import json\ndef load():\n    json.loads('{')"}
    (event,) = Cluster(tmp_path, files).run(expect=1).events("failure")
    assert (event["type"], event["file"], event["line"], event["exit_code"]) == ("JSONDecodeError", "lib/io.py", 3, 1)
    assert "shim" not in event["traceback"]


@pytest.mark.parametrize(
    ("script", "start", "kind"),
    [
        ("x = 1\ndef broken(:", "SyntaxError: invalid syntax (train.py, line 2) (train.py:2,", None),
        ("import absent", "ModuleNotFoundError: No module named 'absent' (train.py:1,", "import"),
        ("import sys\nsys.exit('no data')", "SystemExit: no data (train.py:2,", None),
        ("import os\nprint('bye')\nos._exit(7)", "exited with code 7 after printing: bye (rank 0 on algo-1)", None),
        (
            "import argparse\nargparse.ArgumentParser().parse_args(['--lr'])",
            "exited with code 2 after printing: train.py: error: unrecognized arguments: --lr (train.py:2,",
            None,
        ),
        ("raise ConnectionResetError('Connection reset by peer')", "ConnectionResetError: Connection reset", None),
    ],
)
def test_the_first_line_says_what_and_where(tmp_path, script, start, kind):
    job = failed(tmp_path, script)
    assert job[0].failure.startswith(start)
    assert [(event["kind"], event["knock_on"]) for event in job.events("failure")] == [(kind, False)]


def test_a_long_message_leaves_room_for_the_place(tmp_path):
    job = failed(tmp_path, "raise ValueError('x' * 1_000_000 + ' the point')")
    assert "the point (train.py:1, rank 0 on algo-1)" in job[0].failure
    assert len(json.dumps(job.events("failure"))) < 12_000


OWN_REASON = """
    import os, sys, time
    path = os.environ["SM_OUTPUT_DIR"] + "/failure"
    def explain():
        with open(path, "ab") as file:
            file.write(b"3 labels are bad: caf\\xe9")
"""


@pytest.mark.parametrize(("ending", "ours"), [("sys.exit(4)", "exited with code 4"), ("1 / 0", "ZeroDivisionError")])
def test_a_reason_that_the_script_wrote_comes_first_on_every_host(tmp_path, ending, ours):
    script = OWN_REASON + f"    if os.environ['SM_CURRENT_HOST'] == 'algo-2': explain(); {ending}\n    time.sleep(999)"
    for host in failed(tmp_path, script, hosts=2).hosts:
        assert host.failure.startswith(f"3 labels are bad: caf\ufffd\n{ours}")


@pytest.mark.parametrize("order", ["explain(); lose_peer()", "lose_peer(); explain()"])
def test_the_scripts_reason_outlasts_a_knock_on_error_that_is_written_first(tmp_path, order):
    rest = f"""
    import signal
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if os.environ["SM_CURRENT_HOST"] == "algo-2":
        while not os.path.exists("{tmp_path}/gone"): time.sleep(0.01)
        raise RuntimeError("gloo: Connection closed by peer")
    def lose_peer():
        open("{tmp_path}/gone", "w").close()
        while not (os.path.exists(path) and b"gloo" in open(path, "rb").read()): time.sleep(0.01)
    {order}
    sys.exit(4)
    """
    (own,) = (each for each in failed(tmp_path, OWN_REASON + rest, hosts=2).events("failure") if each["rank"] == 0)
    assert own["reason"] == "3 labels are bad: caf\ufffd"


def test_a_kill_is_named_with_its_likely_cause(tmp_path):
    job = failed(tmp_path, "import os\nos.kill(os.getpid(), 9)")
    assert job[0].failure.startswith("killed by SIGKILL (rank 0 on algo-1)")
    assert "memory" in job[0].failure


def test_a_crash_in_native_code_has_a_line(tmp_path):
    job = failed(tmp_path / "dossier é", "import ctypes\n\nctypes.string_at(0)")
    assert job[0].failure.startswith("killed by SIGSEGV (train.py:3, rank 0 on algo-1)")
    assert "[rank 0] Fatal Python error: Segmentation fault" in job.output


def test_a_rank_that_raises_and_never_exits_still_ends_the_job(tmp_path):
    script = "import threading, time\nthreading.Thread(target=time.sleep, args=(999,)).start()\nraise KeyError('k')"
    assert failed(tmp_path, script)[0].failure.startswith("KeyError: 'k' (train.py:3,")


def test_the_error_of_a_program_under_a_shell_script_is_found(tmp_path):
    files = {"run.sh": "python -c '1/0'\npython train.py\n", "train.py": "x = 1\nraise KeyError('k')"}
    assert Cluster(tmp_path, files).run(expect=1)[0].failure.startswith("KeyError: 'k' (train.py:2,")


def test_an_error_that_a_shell_script_survived_is_not_blamed(tmp_path):
    job = failed(tmp_path, "python -c '1/0' || true\nno-such-command\n", name="run.sh")
    assert job[0].failure.startswith("exited with code 127 after printing: run.sh: line 2: no-such-command")


def test_a_shell_script_with_a_missing_interpreter_says_so(tmp_path):
    assert "/no/such/shell" in failed(tmp_path, "#!/no/such/shell\n", name="run.sh")[0].failure


def test_a_shell_script_with_windows_line_ends_says_so(tmp_path):
    assert "line ends" in failed(tmp_path, b"#!/bin/bash\r\nset -e\r\necho\r\n", name="run.sh")[0].failure


@pytest.mark.parametrize("read", ["os.environ['SM_CHANNEL_TRAINING']", "os.environ.get('SM_CHANNEL_TRAINING')"])
def test_a_missing_channel_lists_those_that_exist(tmp_path, read):
    job = failed(tmp_path, f"import os\nfolder = {read}\nos.path.join(folder, 'x')", channels=["train"])
    assert "The job's channels: train (SM_CHANNEL_TRAIN)." in job[0].failure


def test_no_space_names_the_path_and_the_volume(tmp_path):
    job = failed(tmp_path, "raise OSError(28, 'No space left on device', '/opt/ml/model/w.pt')", volume_gb=30)
    assert "No space is left for /opt/ml/model/w.pt. The job's volume has 30 GB" in job[0].failure
    assert job.events("failure")[0]["kind"] == "disk"


def test_a_really_full_volume_still_gets_its_failure_file(tmp_path):
    private = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    script = "import os\nopen(os.environ['SM_OUTPUT_DATA_DIR'] + '/big', 'wb').write(bytes(2 << 20))"
    job = Cluster(tmp_path, {"train.py": script})
    small = 'mount -t tmpfs -o size=1m tmpfs output; "$@"; code=$?; cp output/failure kept; exit $code'
    job.start(job[0], prefix=[*private, "sh", "-c", small, "sh"])
    job.run(expect=1)
    assert f"No space is left for {job[0].layout.output_data}" in (job[0].layout.root / "kept").read_text()


def test_a_peers_error_ends_hosts_that_would_never_notice(tmp_path):
    script = "import os, time\nassert os.environ['SM_CURRENT_HOST'] != 'algo-3', 'bad disk'\ntime.sleep(999)"
    job = failed(tmp_path, script, hosts=3)
    assert {host.failure.splitlines()[0] for host in job.hosts} == {
        "AssertionError: bad disk (train.py:2, rank 2 on algo-3)"
    }


def test_a_rank_that_left_early_is_named_when_the_others_lose_it(tmp_path):
    script = """
        import os, time
        if os.environ["SM_CURRENT_HOST"] == "algo-1":
            raise RuntimeError("[gloo/transport/tcp/pair.cc:534] Connection closed by peer")
    """
    assert "Rank 1 had already exited with code 0" in failed(tmp_path, script, hosts=2)[0].failure


def test_a_value_that_no_process_can_be_given_is_refused(tmp_path):
    assert "hyperparameter" in failed(tmp_path, "", hyperparameters={"name": "a\0b"})[0].failure


def test_a_record_from_a_later_release_is_refused(tmp_path):
    job = Cluster(tmp_path, {"train.py": ""})
    job[0].layout.record.write_text('{"format": 99}')
    assert "Upgrade launch" in job.run(expect=1)[0].failure
