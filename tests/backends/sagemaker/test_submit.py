import json
import os
import signal
import subprocess
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from launcher.aws.account import Account
from launcher.errors import ServiceError, SpecError, UsageError
from launcher.workflows.prepare import load
from tests.support.cloud import PLAIN, submit, submitted
from tests.support.command import LAUNCH, child_process, launch, launch_json, write_project
from tests.support.price_list import price_list

pytestmark = pytest.mark.lengthy

CREATE = "sagemaker:CreateTrainingJob"


def new_jobs(standin):
    mine = f"s3://{standin.bucket}/"
    return [
        job
        for job in standin.training.jobs.values()
        if job.request["OutputDataConfig"]["S3OutputPath"].startswith(mine)
    ]


def test_submit_prints_the_name_alone_and_says_what_it_starts(inert, tmp_path):
    spec = write_project(tmp_path, PLAIN + "name: my_net.v2\nspot: true\nresources: {instance_count: 2}\n")
    done = launch("submit", spec)
    [job] = new_jobs(inert)
    assert done.stdout == f"{job.name}\n"
    assert job.name.startswith("my-net-v2-")
    assert "2 x ml.m5.xlarge on spot" in done.stderr
    assert job.request["CheckpointConfig"]["S3Uri"] in done.stderr
    assert launch_json("status", "last")["name"] == job.name


def test_json_is_one_status_document(inert, tmp_path):
    status = launch_json("submit", write_project(tmp_path, PLAIN))
    assert (status["name"], status["status"]) == (new_jobs(inert)[0].name, "InProgress")
    assert {"failure_reason", "metrics", "checkpoint_step", "interruptions"} <= status.keys()


def test_a_dry_run_writes_nothing_and_shows_the_request_that_is_then_sent(inert, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text("a")
    spec = write_project(tmp_path / "code", PLAIN + "inputs: {train: ../data}\n")
    key = uuid.uuid4().hex
    shown = launch_json("submit", spec, "--dry-run", "--idempotency-key", key)["request"]
    assert (inert.keys(), new_jobs(inert)) == ([], [])
    assert inert.job(submit(load(spec), idempotency_key=key).name).request == shown


def test_throttling_and_a_lost_reply_make_exactly_one_job(inert, tmp_path):
    inert.throttle(CREATE, times=3)
    inert.lose_reply(CREATE)
    inert.lose_reply("s3:PutObject", path="job.json")
    inert.lose_reply("s3:PutObject", path="launch-owner")
    job = submitted(tmp_path)
    assert [each.name for each in new_jobs(inert)] == [job.name]
    assert len(inert.made(CREATE)) == 5


def test_a_retry_that_meets_the_quota_which_its_own_job_uses_is_a_success(inert, tmp_path):
    inert.lose_reply(CREATE)
    inert.exceed_quota(limit=1, used=1)
    assert submitted(tmp_path).name == new_jobs(inert)[0].name


def test_when_every_reply_is_lost_the_error_names_the_job_that_may_exist(inert, tmp_path):
    inert.lose_reply("sagemaker:*", times=None)
    with pytest.raises(ServiceError, match="may have been created") as caught:
        submitted(tmp_path)
    assert new_jobs(inert)[0].name in str(caught.value)


def test_an_idempotency_key_gives_one_job_at_once_and_later(inert, tmp_path, caplog):
    spec, key, account = load(write_project(tmp_path, PLAIN)), uuid.uuid4().hex, Account()
    with ThreadPoolExecutor(4) as pool:
        names = set(pool.map(lambda _: submit(spec, account=account, idempotency_key=key).name, range(4)))
    assert names == {job.name for job in new_jobs(inert)} and len(names) == 1

    inert.calls.clear()
    assert submitted(tmp_path / "another-checkout", idempotency_key=key, account=account).name in names
    assert "other code" not in caplog.text
    assert submitted(tmp_path, train="changed = 1", idempotency_key=key, account=account).name in names
    assert "other code" in caplog.text
    assert not inert.made("s3:Put*") and not inert.made(CREATE)


def test_a_key_whose_first_submit_failed_can_be_used_again(inert, tmp_path):
    key = uuid.uuid4().hex
    inert.exceed_quota(limit=0, times=1)
    with pytest.raises(ServiceError):
        submitted(tmp_path, idempotency_key=key)
    assert submitted(tmp_path, idempotency_key=key).name == new_jobs(inert)[0].name


def test_an_empty_key_is_refused(inert, tmp_path):
    with pytest.raises(UsageError, match="empty"):
        submitted(tmp_path, idempotency_key="")


def test_submits_in_one_second_get_names_of_their_own_and_share_one_upload(inert, tmp_path):
    spec, account = load(write_project(tmp_path, PLAIN + f"name: {'n' * 70}\n")), Account()
    with ThreadPoolExecutor(4) as pool:
        names = set(pool.map(lambda _: submit(spec, account=account).name, range(4)))
    assert len(names) == 4
    assert sum("/bundles/" in call.path for call in inert.made("s3:PutObject")) == 1


@pytest.mark.parametrize(
    ("limit", "used", "advice", "not_advice"), [(0, 0, "Ask for more", "Wait"), (4, 4, "Wait for", "Ask for more")]
)
def test_a_quota_error_tells_asking_from_waiting(inert, tmp_path, limit, used, advice, not_advice):
    inert.exceed_quota(limit, used)
    with pytest.raises(ServiceError) as caught:
        submitted(tmp_path)
    message = str(caught.value)
    assert "ml.m5.xlarge for training job usage" in message and "us-east-1" in message
    assert advice in message and not_advice not in message


def test_a_missing_role_or_an_empty_input_stops_it_before_any_upload(inert, tmp_path, monkeypatch):
    with pytest.raises(ServiceError, match="holds no files"):
        submitted(tmp_path, "inputs: {train: 's3://${bucket}/nothing/'}")
    with pytest.raises(ServiceError, match="no role named absent"):
        submitted(tmp_path, "aws: {role: absent}")
    monkeypatch.delenv("LAUNCH_ROLE")
    said = launch("submit", write_project(tmp_path, PLAIN), expect=2).stderr
    assert "sagemaker.amazonaws.com" in said and f"arn:aws:s3:::{inert.bucket}/launch/" in said
    assert "LAUNCH_ROLE" in said.splitlines()[-1]
    assert inert.keys() == [] and not inert.made("iam:Create*")


def test_a_budget_asks_for_its_price_again_straight_after_a_failure(inert, tmp_path):
    spec = "resources: {instance_type: ml.g5.xlarge, max_cost: 3}"
    with pytest.raises(SpecError, match="is unknown"):
        submitted(tmp_path, spec)
    inert.reply("pricing:GetProducts", price_list)
    assert submitted(tmp_path, spec).description["StoppingCondition"] == {"MaxRuntimeInSeconds": 7200 - 120}


def test_a_budget_that_a_later_choice_cannot_keep_is_refused_now(inert, tmp_path):
    spec = "spot: true\nresources: {max_cost: 5, hourly_price: 1, fallback: [{instance_type: ml.c5.xlarge}]}"
    with pytest.raises(SpecError, match=r"price of ml\.c5\.xlarge is unknown"):
        submitted(tmp_path, spec)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, "no AWS credentials"),
        ({"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}, "could not reach 127.0.0.1:9"),
        ({}, "credentials have expired"),
    ],
)
def test_trouble_with_access_is_one_line_and_exit_3(inert, tmp_path, changes, expected):
    inert.expire()
    environment = {name: value for name, value in (os.environ | changes).items() if value}
    done = launch("submit", write_project(tmp_path, PLAIN), expect=3, env=environment)
    assert done.stdout == ""
    assert len(done.stderr.splitlines()) == 1 and expected in done.stderr


@pytest.mark.job
def test_follow_shows_phases_and_the_log_and_exits_with_the_outcome(standin, tmp_path):
    spec = write_project(tmp_path, PLAIN, train="print('hello from the job')\n1 / 0\n")
    done = launch("submit", spec, "--follow", expect=1)
    assert done.stdout == f"{new_jobs(standin)[0].name}\n"
    assert done.stderr.count("hello from the job") == 1
    assert "InProgress" in done.stderr
    assert "ZeroDivisionError" in done.stderr.rpartition("Failed")[2]


@pytest.mark.parametrize(("limit", "key"), [("MaxRuntimeExceeded", "max_run"), ("MaxWaitTimeExceeded", "max_wait")])
def test_wait_names_the_limit_and_the_resume_command(inert, tmp_path, limit, key):
    command = [*LAUNCH, "submit", write_project(tmp_path, PLAIN + "spot: true\n"), "--wait"]
    with child_process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        name = process.stdout.readline().strip()
        inert.job(name).time_out(limit)
        said = process.communicate()[1]
    assert process.returncode == 4
    assert limit in said and key in said and f"launch resume {name}" in said


@pytest.mark.parametrize("lines", [1, 1_000_000], ids=["a quiet log", "in mid-log"])
def test_ctrl_c_detaches_and_says_how_to_stop(inert, tmp_path, lines):
    command = [*LAUNCH, "submit", write_project(tmp_path, PLAIN), "--follow"]
    with child_process(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        name = process.stdout.readline().strip()
        inert.logs.generate(name, hosts=1, lines=lines)
        assert any("line 0" in line for line in process.stderr)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
    assert process.returncode == 130
    assert "still runs" in said and said.endswith(f"launch stop {name}\n") and "Traceback" not in said
    assert inert.job(name).status == "InProgress"


@pytest.mark.timeout(120)
def test_follow_says_when_only_the_log_is_out_of_reach(inert, tmp_path):
    inert.expire("logs:*")
    command = [*LAUNCH, "submit", write_project(tmp_path, PLAIN), "--follow"]
    with child_process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        name = process.stdout.readline().strip()
        try:
            assert any("the log is not shown" in line for line in process.stderr)
        finally:
            inert.job(name).end()
        process.communicate()
    assert process.returncode == 0


def test_the_record_keeps_no_path_of_a_local_input(inert, tmp_path):
    (tmp_path / "data.bin").write_bytes(b"1")
    job = submitted(tmp_path / "code", "inputs: {train: ../data.bin}")
    stored = inert.client("s3").get_object(Bucket=inert.bucket, Key=f"launch/jobs/{job.name}/record/job.json")
    assert json.load(stored["Body"])["spec"]["inputs"]["train"]["uri"] == job.channel_uri("train")
