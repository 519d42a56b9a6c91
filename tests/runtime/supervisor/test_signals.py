import os
import signal
import subprocess

import psutil
import pytest

from launcher.contract.layout import GRACE_VARIABLE, STOPPED_EXIT_CODE
from tests.support.hosts import Cluster, wait_until

pytestmark = pytest.mark.job

SAVER = """
    import os, signal, subprocess, sys, time
    worker = subprocess.Popen(["sleep", "999"])

    def save(*_):
        time.sleep(float(os.environ.get("SAVE_SECONDS_" + os.environ.get("RANK", ""), 0.3)))
        print("saved, with the worker", "alive" if worker.poll() is None else "dead")
        sys.exit(int(os.environ.get("CODE", 143)))

    signal.signal(signal.SIGTERM, save)
    print("ready")
    time.sleep(999)
"""
SLEEPER = "import time\nprint('ready')\ntime.sleep(999)"
SAVED = "saved, with the worker alive"


def ready(job):
    for host in job.hosts:
        host.wait_for("ready")
    return job


def test_a_handler_that_needs_40_seconds_gets_them_after_its_sibling_has_left(tmp_path):
    # The variable makes this torchrun as impatient as those that have no such setting.
    env = {"SAVE_SECONDS_1": "40", "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "30"}
    with Cluster(tmp_path, {"train.py": SAVER}, distribution="ddp", processes_per_host=2, env=env) as job:
        job[0].wait_for("ready", count=2)
        job[0].process.terminate()
        job.wait(STOPPED_EXIT_CODE)
    assert f"[rank 0] {SAVED}" in job.output
    assert f"[rank 1] {SAVED}" in job.output
    assert not job.events("failure")
    assert not job[0].layout.failure.exists()


@pytest.mark.parametrize(
    "command", ["python train.py\necho went on", "exec python train.py", "python train.py | tee log", "sh inner.sh"]
)
def test_sigterm_reaches_the_program_under_a_shell_script(tmp_path, command):
    with Cluster(tmp_path, {"run.sh": command, "inner.sh": "python train.py\ntrue", "train.py": SAVER}) as job:
        ready(job)[0].process.terminate()
        job.wait(STOPPED_EXIT_CODE)
    assert SAVED in job.output
    assert "went on" not in job.output


@pytest.mark.parametrize("code", ["0", "1"])
def test_a_stop_on_one_host_stops_all_whatever_the_handlers_exit_with(tmp_path, code):
    with Cluster(tmp_path, {"train.py": SAVER}, hosts=3, env={"CODE": code}) as job:
        ready(job)[2].process.terminate()
        job.wait(STOPPED_EXIT_CODE)
    assert job.output.count(SAVED) == 3
    assert not job.events("failure")


def test_the_stopped_exit_code_of_a_rank_is_a_stop(tmp_path):
    script = "import os, time\ntime.sleep(600 * (os.environ['SM_CURRENT_HOST'] == 'algo-1'))\nraise SystemExit(143)"
    job = Cluster(tmp_path, {"train.py": script}, hosts=2).run(expect=STOPPED_EXIT_CODE)
    assert not job.events("failure")
    assert job[0].failure == job[1].failure
    assert "not told to stop (rank 1 on algo-2)" in job[0].failure


def test_a_loop_that_had_ended_completes_in_spite_of_sigterm(tmp_path):
    script = "import os\nopen(os.environ['LAUNCH_SIGNAL_DIR'] + '/loop', 'w')\n" + SAVER.replace("\n    ", "\n")
    with Cluster(tmp_path, {"train.py": script}, env={"CODE": "0"}) as job:
        ready(job)[0].process.terminate()
        job.wait(0)


def test_a_save_that_fails_during_a_stop_is_a_failure(tmp_path):
    with Cluster(tmp_path, {"train.py": SAVER}, env={"CODE": "not a number"}) as job:
        ready(job)[0].process.terminate()
        job.wait(1)
    assert job[0].failure.startswith("ValueError")


@pytest.mark.parametrize("shell", [{}, {"run.sh": "python train.py\ntrue"}], ids=["python", "shell"])
def test_a_rank_that_outstays_the_grace_period_is_killed_and_named_with_its_stacks(tmp_path, shell):
    with Cluster(tmp_path, {**shell, "train.py": SAVER}, env={"SAVE_SECONDS_": "999", GRACE_VARIABLE: "4"}) as job:
        ready(job)[0].process.terminate()
        job.wait(STOPPED_EXIT_CODE)
    assert "rank 0 was still running at the end of the grace period, at train.py:" in job.output
    assert any(line.startswith("[rank 0]") and line.endswith(" in save") for line in job.output.splitlines())
    assert len(job.events("overdue")) == 1


def test_sigterm_while_waiting_for_a_peer_stops_at_once(tmp_path):
    job = Cluster(tmp_path, {"train.py": ""}, hosts=2)
    del job.hosts[1]
    with job:
        job[0].wait_for('"attempt"')
        job[0].process.terminate()
        job.wait(STOPPED_EXIT_CODE)


def test_spot_hosts_park_after_saving_and_do_not_exit(tmp_path):
    with Cluster(tmp_path, {"train.py": SAVER}, hosts=2, spot=True) as job:
        ready(job)[1].process.terminate()
        for host in job.hosts:
            host.wait_for('"parked"')
            assert host.output.index(SAVED) < host.output.index('"parked"')
            with pytest.raises(subprocess.TimeoutExpired):
                host.process.wait(timeout=0.5)
    assert job.output.count("this spot attempt saved no checkpoint") == 1


@pytest.mark.parametrize("lost", [0, 2])
def test_spot_peers_of_a_vanished_host_park_too(tmp_path, lost):
    with Cluster(tmp_path, {"train.py": SAVER}, hosts=3, spot=True) as job:
        ready(job)[lost].process.kill()
        job[1].wait_for('"parked"')
        assert SAVED in job[1].output
        assert not job[1].layout.failure.exists()


def test_a_parked_host_gives_up_when_the_platform_never_acts(tmp_path):
    with Cluster(tmp_path, {"train.py": SLEEPER}, hosts=2, spot=True, env={GRACE_VARIABLE: "1"}) as job:
        ready(job)[1].process.kill()
        assert job[0].process.wait() == 1
    assert "algo-2 went away" in job[0].failure


def test_an_error_in_a_spot_job_fails_without_parking(tmp_path):
    assert not Cluster(tmp_path, {"train.py": "1 / 0"}, hosts=2, spot=True).run(expect=1).events("parked")


def test_a_vanished_host_fails_an_on_demand_job_by_name(tmp_path):
    with Cluster(tmp_path, {"train.py": SLEEPER}, hosts=2) as job:
        ready(job)[1].process.kill()
        assert job[0].process.wait() == 1
    assert job[0].failure.startswith("algo-2 went away")


@pytest.mark.parametrize("end", ["finishes", "is killed"])
def test_nothing_outlives_the_supervisor(tmp_path, end):
    script = """
        import os, subprocess, time
        subprocess.Popen(["sleep", "999"], env={})
        daemon = subprocess.check_output("sleep 999 >/dev/null & echo $!", shell=True, start_new_session=True)
        print("daemon", int(daemon), "ready")
        while not os.path.exists("go"):
            time.sleep(0.05)
    """
    with Cluster(tmp_path, {"train.py": script}) as job:
        host = ready(job)[0]
        family = psutil.Process(host.process.pid).children(recursive=True)
        family.append(psutil.Process(int(host.output.split("daemon ")[1].split()[0])))
        assert len(family) >= 5
        if end == "finishes":
            (host.layout.code / "go").touch()
        else:
            os.kill(host.process.pid, signal.SIGKILL)
        host.process.wait()
        wait_until(lambda: not any(map(alive, family)))
    assert not list(host.layout.root.glob("supervisor-*"))


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_orphans_are_reaped_when_the_supervisor_is_pid_1(tmp_path):
    private = ["unshare", "--map-root-user", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*private, "true"], capture_output=True).returncode:
        pytest.skip("needs a PID namespace")
    script = """
        import os, subprocess, time
        orphan = int(subprocess.check_output("sleep 0.2 >/dev/null & echo $!", shell=True))
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.05)
        print("pid 1 is", open("/proc/1/cmdline").read().split("\\0")[-2])
    """
    job = Cluster(tmp_path, {"train.py": script})
    job.start(job[0], prefix=private)
    assert "pid 1 is input/data/launch-bundle" in job.run().output
