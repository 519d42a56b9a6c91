"""Commands follow a run through its fallbacks, from the name that `submit` printed."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import launcher
from launcher.backends.sagemaker import logs
from launcher.contract.record import CapacityChoice
from launcher.jobs import run as runs
from tests.support.cloud import resume, run_of, submitted
from tests.support.command import launch, launch_json

pytestmark = pytest.mark.lengthy

TWO_CHOICES = """
spot: true
resources: {wait: 1h, fallback: [{instance_type: ml.c5.xlarge, spot: false}]}
"""


def say(standin, name, text):
    standin.logs.write(f"{name}/algo-1-1700000000", text)


def ending(standin, status, reason=None):
    """An `on_change` under which the job that finds hosts logs a metric and ends."""

    def on_change(now):
        if now.phase == "Training":
            say(standin, now.name, "metrics: step=2 loss=0.5")
            standin.job(now.name).end(status, reason)

    return on_change


@pytest.fixture
def refused(inert, tmp_path):
    """A job that found no capacity, in a region that only its spec names."""
    inert.training.no_capacity(spot=True, error=True)
    first = submitted(tmp_path, TWO_CHOICES + "aws: {region: eu-west-1}")
    inert.job(first.name).wait()
    say(inert, first.name, "metrics: step=1 loss=0.9")
    return first


def test_the_record_holds_the_resolved_choices(refused):
    assert refused.record.choices == [CapacityChoice("ml.m5.xlarge", 3600), CapacityChoice("ml.c5.xlarge", None)]


def test_status_logs_metrics_and_why_follow_the_run_and_say_so_once(inert, refused):
    last = run_of(refused).wait(ending(inert, "Failed", "AlgorithmError: No module named 'timm'"))
    status, log = launch("status", refused.name, "--json"), launch("logs", refused.name, "--tail", "5")

    assert (json.loads(status.stdout)["name"], json.loads(status.stdout)["instance_type"]) == (
        last.name,
        "ml.c5.xlarge",
    )
    assert [line.split()[-1] for line in log.stdout.splitlines()] == ["loss=0.9", "loss=0.5"]
    assert status.stderr == log.stderr == f"{refused.name} found no capacity, and the run went on as {last.name}.\n"
    assert [point["value"] for point in launch_json("metrics", refused.name)["metrics"]["loss"]] == [0.9, 0.5]
    assert launch_json("why", refused.name)["kind"] == "import"


def test_the_python_job_speaks_of_itself_and_stops_the_run(inert, refused):
    last = run_of(refused).wait(ending(inert, "Completed"))
    job = launcher.find_job(refused.name)

    assert (job.status().status, job.wait().name, len(list(job.logs()))) == ("Failed", refused.name, 1)
    assert job.stop().name == last.name


def test_a_follower_waits_for_the_client_that_starts_the_next_job(inert, refused, monkeypatch):
    monkeypatch.setattr(logs, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(logs, "POLL_SECONDS", 0.05)
    inert.calls.clear()
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(lambda: [line.text for line in run_of(refused).logs(follow=True)])
        while len({call.parameters["TrainingJobName"] for call in inert.made("*:DescribeTrainingJob")}) < 2:
            assert not following.done()
            time.sleep(0.05)
        run_of(refused.sibling(refused.name)).wait(ending(inert, "Completed"))
        assert following.result() == ["metrics: step=1 loss=0.9", "metrics: step=2 loss=0.5"]


def test_a_follower_starts_nothing_and_gives_up_where_no_client_is_attached(inert, refused, monkeypatch):
    monkeypatch.setattr(runs, "HANDOVER_SECONDS", 1)
    assert [job.name for job in run_of(refused).jobs(patient=True)] == [refused.name]
    assert len(inert.made("*:CreateTrainingJob")) == 1


def test_a_resume_is_not_followed_but_knows_what_it_continues(refused):
    resumed = resume(refused)
    assert run_of(refused).latest().name == refused.name
    assert [job.name for job in runs.lineage(resumed)] == [refused.name, resumed.name]


def test_where_later_jobs_may_not_be_seen_a_reader_is_warned_and_a_stop_fails(inert, refused, caplog):
    inert.deny("sagemaker:DescribeTrainingJob", after=1, times=1)
    assert run_of(refused).latest().name == refused.name
    assert "cannot tell whether the run went on" in caplog.text
    inert.deny("sagemaker:DescribeTrainingJob", after=1, times=1)
    assert launch("stop", refused.name, expect=3).stdout == ""
