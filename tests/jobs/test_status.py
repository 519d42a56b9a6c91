"""What a status could not read, or did not, is said."""

import json
import os

import pytest

from launcher.aws.account import Account
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.errors import ServiceError
from launcher.jobs.metrics import RECENT_LINES
from launcher.workflows.find import find_run
from tests.support.cloud import resume, run_of, submitted
from tests.support.command import launch, launch_json
from tests.support.price_list import price_list

pytestmark = pytest.mark.lengthy


@pytest.fixture
def ended(inert, tmp_path):
    job = submitted(tmp_path, "resources: {instance_type: ml.g5.xlarge, hourly_price: 10}")
    inert.job(job.name).wait_for_phase("Training")
    inert.job(job.name).end()
    inert.logs.write(f"{job.name}/algo-1-1700000000", "metrics: step=1 accuracy=0.5")
    return SageMakerJob(Account(), job.name)


def test_throttling_is_said_beside_valid_json_and_the_checkpoints_are_still_listed(inert, ended):
    inert.throttle("logs:*", times=None)
    inert.calls.clear()
    done = launch("status", ended.name, "--json", env=os.environ | {"AWS_MAX_ATTEMPTS": "1"})
    assert json.loads(done.stdout)["status"] == "Completed"
    assert done.stderr.startswith(f"warning: the metrics of {ended.name} are not known: AWS kept throttling logs:")
    assert inert.made("s3:ListObjects*")


def test_checkpoints_that_cannot_be_listed_are_said_once(inert, ended, caplog):
    inert.deny("s3:ListObjects*")
    assert ended.status().metrics == ended.status().metrics == {"accuracy": 0.5}
    assert caplog.text.count(f"the checkpoints of {ended.name} are not known") == 1


def test_the_list_price_does_not_stand_in_for_a_price_that_could_not_be_read(inert, ended, caplog):
    inert.reply("pricing:GetProducts", price_list)
    inert.throttle("s3:GetObject", times=None)
    assert ended.status().cost is None
    assert f"the cost of {ended.name} is not known" in caplog.text


def test_a_resume_says_when_it_cannot_tell_where_it_starts(inert, ended, caplog):
    inert.throttle("s3:ListObjects*", times=None)
    resume(ended)
    assert "cannot tell which checkpoint" in caplog.text


def test_a_wait_that_may_not_read_the_fallback_list_says_so(inert, ended, caplog):
    inert.deny("s3:GetObject")
    assert run_of(ended).wait() is ended and "neither walked nor followed" in caplog.text


def test_results_come_from_the_whole_log_and_status_says_that_it_read_the_end(inert, ended):
    for _ in range(RECENT_LINES):
        inert.logs.write(f"{ended.name}/algo-1-1700000000", "metrics: step=2 loss=1")
    whole = {"accuracy": 0.5, "loss": 1}
    waited = launch("wait", ended.name, "--json")
    assert json.loads(waited.stdout)["metrics"] == whole and "Reading the long log" in waited.stderr
    assert launch_json("compare", ended.name)["jobs"][0]["metrics"] == whole
    done = launch("status", ended.name, "--json")
    assert json.loads(done.stdout)["metrics"] == {"loss": 1} and "last 10,000 lines" in done.stderr


def test_the_values_that_were_read_before_a_throttle_are_kept(ended, monkeypatch, caplog):
    def throttled(lines=ended.lines_backwards):
        yield from lines()
        raise ServiceError("AWS kept throttling")

    monkeypatch.setattr(ended, "lines_backwards", throttled)
    assert ended.status().metrics == {"accuracy": 0.5}
    assert "only from the end of its log: AWS kept throttling" in caplog.text


def test_an_unknown_name_with_sagemaker_out_of_reach_is_said_to_be_no_local_job():
    with pytest.raises(ServiceError, match=r"no local job is named lats, and .*could not reach.*Did you mean last"):
        find_run("lats", Account())


def test_a_prefix_that_was_matched_without_sagemaker_is_said(inert, ended, caplog):
    inert.throttle("sagemaker:ListTrainingJobs", times=None)
    assert find_run(ended.name[:-1], Account()).job.name == ended.name
    assert "among the jobs started from this machine" in caplog.text
