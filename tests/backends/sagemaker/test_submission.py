"""Where launch cannot know whether a paid job exists, it says so and keeps the prefix."""

import json
import os
import signal
import subprocess
import threading

import pytest

from launcher.backends.sagemaker.history import submitted as history
from launcher.errors import ServiceError
from tests.support.cloud import PLAIN, run_of, submitted
from tests.support.command import LAUNCH, child_process, launch, write_project
from tests.support.standin.wire import Refusal

pytestmark = pytest.mark.lengthy

CREATE, DESCRIBE = "sagemaker:CreateTrainingJob", "sagemaker:DescribeTrainingJob"
SHARED = "checkpoints: {uri: 's3://${bucket}/runs/a'}\n"


def owner(standin):
    stored = standin.client("s3").get_object(Bucket=standin.bucket, Key="runs/a.launch-owner.json")
    return json.load(stored["Body"])["job"]


def sent_name(standin):
    return standin.made(CREATE)[-1].parameters["TrainingJobName"]


@pytest.mark.parametrize("fault", ["server error", "lost reply, then no quota", "lost reply, then throttling"])
def test_a_create_in_doubt_keeps_the_prefix_and_names_the_job(inert, tmp_path, fault):
    if fault == "server error":
        inert.fail(CREATE, "InternalFailure", status=500)
    else:
        inert.lose_reply(CREATE)
        inert.exceed_quota(limit=1, used=1) if "quota" in fault else inert.throttle(CREATE, times=None)
    inert.throttle(DESCRIBE, times=None)
    with pytest.raises(ServiceError, match="may have been created") as caught:
        submitted(tmp_path, SHARED + "aws: {region: eu-west-1}")
    name = sent_name(inert)
    assert name in str(caught.value) and owner(inert) == name
    assert history()[name].region == "eu-west-1"


@pytest.mark.parametrize("proof", ["refused at once", "not found afterwards"])
def test_a_create_that_surely_failed_gives_the_prefix_back(inert, tmp_path, proof):
    if proof == "refused at once":
        inert.deny(CREATE, DESCRIBE)
    else:
        inert.fail(CREATE, "InternalFailure", status=500)
    with pytest.raises(ServiceError) as caught:
        submitted(tmp_path, SHARED)
    assert "may have been" not in str(caught.value) and owner(inert) is None and not history()


def test_a_walk_does_not_pass_over_a_choice_whose_job_may_exist(inert, tmp_path):
    inert.training.no_capacity(instance_count=1, error=True)
    first = submitted(tmp_path, "spot: true\nresources: {fallback: [{instance_count: 2}, {instance_count: 3}]}")

    def create_and_then_refuse(parameters):
        inert.training.answer("CreateTrainingJob", parameters)
        inert.exceed_quota(limit=2, used=2, times=1)
        inert.throttle(DESCRIBE, times=10)
        raise Refusal("InternalFailure", "injected", 500)

    inert.reply(CREATE, create_and_then_refuse, times=1)
    with pytest.raises(ServiceError, match="may have been created"):
        run_of(first).wait(lambda status: status.name == first.name or pytest.fail(f"went on to {status.name}"))


def test_ctrl_c_while_the_request_is_on_its_way_does_not_say_that_there_is_no_job(inert, tmp_path):
    arrived, left = threading.Event(), threading.Event()

    def slowly(_):
        arrived.set()
        left.wait(240)
        return {}

    inert.reply(CREATE, slowly)
    command = [*LAUNCH, "submit", write_project(tmp_path, PLAIN + SHARED)]
    with child_process(command, stderr=subprocess.PIPE, text=True) as process:
        assert arrived.wait(240)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    left.set()
    name = sent_name(inert)
    assert process.returncode == 130 and f"may have been created: see `launch status {name}`" in said
    assert owner(inert) == name


@pytest.mark.parametrize("flag", ["--json", "--wait"])
def test_a_failure_after_the_create_says_that_the_job_runs(inert, tmp_path, flag):
    inert.throttle(DESCRIBE, times=None)
    done = launch("submit", write_project(tmp_path, PLAIN), flag, expect=3, env=os.environ | {"AWS_MAX_ATTEMPTS": "1"})
    assert f"The job still runs. Reattach with `launch logs -f {sent_name(inert)}`" in done.stderr
