"""`launch inspect` on jobs that really run."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest

import launcher
from launcher.aws.account import Account
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.contract.events import AttemptEvent, ParkedEvent, RankSample, SampleEvent, WatchingEvent, format_event
from launcher.errors import LaunchError
from launcher.workflows import inspect
from launcher.workflows.doctor import examine
from launcher.workflows.inspect import inspect_job
from tests.support.cloud import foreign_job, submitted
from tests.support.command import launch, launch_json, write_project
from tests.support.local_runs import ENGINES, launching, log_of, plain_project, printed, until, use_small_image

# Every rank works longest on line 11. Only line 13 sets the slow one apart.
ONE_SLOW_RANK = """\
import os, sys, time
import torch
import torch.distributed as dist

dist.init_process_group("gloo")
print("ready")
flags = torch.zeros(2)
while not flags[1]:
    if flags[0]:
        print("evened")
    time.sleep(0.3)
    if dist.get_rank() == 1 and not flags[0]:
        time.sleep(0.25)
    flags = torch.tensor([float(os.path.exists(f"{sys.argv[1]}/{name}")) for name in ("even", "end")])
    dist.all_reduce(flags)
dist.destroy_process_group()
"""


@pytest.mark.job
def test_the_one_slow_rank_of_three_is_named_with_its_line_and_none_once_it_keeps_up(tmp_path):
    keys = f"entrypoint: train.py\nargs: [{tmp_path}]\nlocal: {{resources: {{processes_per_host: 3}}}}"
    spec = write_project(tmp_path / "code", keys, train=ONE_SLOW_RANK)
    with launching("local", spec, "--engine=process") as (process, job):
        printed(job, "ready", 3)
        found = launch_json("inspect", job.name)
        assert found["slowest_rank"] == 1, found
        assert [(each["rank"], each["host"], each["file"]) for each in found["ranks"]] == [
            (rank, "algo-1", "train.py") for rank in range(3)
        ]
        assert [(each["state"], each["line"]) for each in found["ranks"]] == [
            ("waiting", 15),
            ("working", 13),
            ("waiting", 15),
        ]
        assert found["finding"] == "2 ranks wait for rank 1 on algo-1. It spends the time at train.py:13."

        (tmp_path / "even").touch()
        printed(job, "evened", 3)
        even = launcher.find_job(job.name).inspect()
        assert (even.slowest_rank, [each.line for each in even.ranks]) == (None, [11] * 3)
        (tmp_path / "end").touch()
        process.communicate()
    assert job.describe().status == "Completed"
    assert sum('"event":"sample"' in line.text for line in job.lines()) == 2
    with pytest.raises(LaunchError, match="is Completed, so it has no ranks"):
        inspect_job(job)


# PyDLL keeps the GIL, and C's sleep returns early on any signal that its thread handles.
HUNG = """
    import ctypes, os, signal, threading, time
    from launcher.runtime.heartbeat import HeartbeatFile
    HeartbeatFile(0).beat(7)
    print("ready with", threading.active_count(), "thread")
    if os.environ["SM_CURRENT_HOST"] == "algo-1":
        ctypes.PyDLL(None).sleep(999)
    elif os.environ["SM_CURRENT_HOST"] == "algo-2":
        os.kill(os.getpid(), signal.SIGSTOP)
    else:
        ctypes.CDLL(None).sleep(999)
    print("disturbed")
"""


@pytest.mark.job
@pytest.mark.parametrize("engine", ENGINES)
def test_ranks_that_hold_the_gil_or_are_stopped_are_found_and_left_as_they_are(engine, tmp_path, monkeypatch):
    use_small_image(engine, monkeypatch)
    monkeypatch.setenv("LAUNCH_GRACE_SECONDS", "1")
    spec = plain_project(tmp_path, HUNG.lstrip("\n"), hosts=3)
    with launching("local", spec, f"--engine={engine}") as (process, job):
        printed(job, "ready with 1 thread", 3)
        rows = [row.split() for row in launch("inspect", job.name).stdout.splitlines()]
        assert rows[:4] == [
            ["RANK", "HOST", "STEP", "STATE", "WAITING", "AT"],
            ["0", "algo-1", "7", "native", "0%", "train.py:6"],
            ["1", "algo-2", "7", "stopped", "-", "-"],
            ["2", "algo-3", "7", "working", "0%", "train.py:10"],
        ]
        assert "disturbed" not in log_of(job)
        job.stop()
        process.communicate()


@pytest.mark.job
def test_a_cloud_job_is_asked_through_s3_and_one_that_cannot_be_asked_answers_anyway(standin, tmp_path):
    script = "import time\nprint('ready')\ntime.sleep(999)"
    keys = {"asked": "resources: {instance_count: 2}", "isolated": "aws: {network_isolation: true}"}
    asked, isolated = jobs = [submitted(tmp_path / name, spec, train=script) for name, spec in keys.items()]
    printed(asked, "ready", 2)
    printed(isolated, "ready")
    with ThreadPoolExecutor() as pool:
        found = list(pool.map(inspect_job, jobs))
    assert [[(each.host, each.file, each.line) for each in one.ranks] for one in found] == [
        [("algo-1", "train.py", 3), ("algo-2", "train.py", 3)],
        [("algo-1", "train.py", 3)],
    ]
    assert sum('"event":"sample"' in line.text for line in asked.lines()) == 2
    keys = [each["Key"] for each in standin.client("s3").list_objects_v2(Bucket=standin.bucket)["Contents"]]
    assert [key for key in keys if key.endswith("/inspect")] == [f"launch/jobs/{asked.name}/inspect"]


def logged(standin, job, host, *events):
    for event in events:
        standin.logs.write(f"{job.name}/{host}-1700000000", f"[launch] {format_event(event)}")


def refusal(job):
    with pytest.raises(LaunchError) as error:
        inspect_job(job)
    return str(error.value)


def test_a_job_that_cannot_answer_is_not_asked_and_says_why(inert, tmp_path):
    job = submitted(tmp_path)
    until(lambda: job.describe().phase == "Training")
    assert "has not started its ranks yet" in refusal(job)
    logged(inert, job, "algo-1", AttemptEvent("algo-1", 2, 2, 0), WatchingEvent())
    logged(inert, job, "algo-2", AttemptEvent("algo-2", 2, 2, 1))
    assert "algo-2 may be installing requirements" in refusal(job)
    logged(inert, job, "algo-2", WatchingEvent(), ParkedEvent())
    assert "waits to be restarted" in refusal(job)
    record = job.record
    job.record = replace(record, code=replace(record.code, runtime=1))
    assert "an earlier release packed" in refusal(job)
    job.record = replace(record, spec=record.spec | {"supervisor": "toolkit"})
    assert "AWS's toolkit" in refusal(job)
    theirs = SageMakerJob(Account(), foreign_job(inert, "not-inspectable").name)
    until(lambda: theirs.describe().phase == "Training")
    assert "launch did not submit" in refusal(theirs)
    inert.training.no_capacity()
    assert "only a job that trains" in refusal(submitted(tmp_path))
    assert not [call for call in inert.made("s3:PutObject") if call.path.endswith("/inspect")]


def test_an_old_sample_is_no_answer_and_a_silent_host_is_named(inert, tmp_path, monkeypatch):
    job = submitted(tmp_path)
    until(lambda: job.describe().phase == "Training")
    old = SampleEvent("old", ["algo-1", "algo-2"], "algo-1", 5, [RankSample(0, "running", 1)])
    logged(inert, job, "algo-1", WatchingEvent(), old)
    monkeypatch.setattr(inspect, "_OTHER_HOSTS_SECONDS", 0)
    with monkeypatch.context() as hurried:
        hurried.setattr(inspect, "_ANSWER_SECONDS", 0.5)
        assert "did not answer in" in refusal(job)
    new = replace(old, window="new", ranks=[RankSample(0, "running", 2)])
    monkeypatch.setattr(job, "request_sample", lambda: logged(inert, job, "algo-1", new))
    found = inspect_job(job)
    assert ([each.step for each in found.ranks], found.silent_hosts) == ([2], ["algo-2"])


def test_the_policies_let_the_user_ask_and_the_job_hear(inert, tmp_path):
    inbox = submitted(tmp_path).record.inbox_uri.replace("s3://", "arn:aws:s3:::")
    policies = examine(tmp_path / "job.yaml", (), Account()).policies
    for who, action in (("user", "s3:PutObject"), ("role", "s3:GetObject")):
        allowed = [each["Resource"] for each in policies[who]["Statement"] if action in each["Action"]]
        assert any(fnmatchcase(inbox, pattern) for patterns in allowed for pattern in patterns)
