import logging

import pytest

from launcher.aws.account import Account
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.errors import LaunchError, SpecError, UsageError
from tests.support.cloud import foreign_job, resume, submitted


@pytest.fixture
def stopped(inert, tmp_path):
    (tmp_path / "data.txt").write_text("1")
    job = submitted(tmp_path / "code", "inputs: {train: ../data.txt}\nhyperparameters: {epochs: 3, code: '007'}")
    inert.job(job.name).end("Stopped")
    inert.calls.clear()
    return job


def test_a_resume_sends_the_same_request_but_for_its_name_and_what_was_set(inert, stopped, monkeypatch):
    monkeypatch.setenv("LAUNCH_BUCKET", "a-teammates-bucket")
    second = resume(stopped, ["hyperparameters.epochs=5", "resources.instance_count=3"])
    before, after = inert.job(stopped.name).request, inert.job(second.name).request
    changed = {key for key in before | after if before.get(key) != after.get(key)}
    assert changed == {"TrainingJobName", "HyperParameters", "ResourceConfig", "InputDataConfig"}
    assert dict(after["HyperParameters"].items() - before["HyperParameters"].items()) == {
        "epochs": "5",
        "sagemaker_job_name": f'"{second.name}"',
    }
    assert second.channel_uri("train") == stopped.channel_uri("train")
    assert all("/jobs/" in call.path for call in inert.made("s3:Put*"))

    inert.job(second.name).end("Failed")
    third = resume(second).record
    assert (third.run, third.parent, third.spec["hyperparameters"]["epochs"]) == (stopped.name, second.name, 5)


def test_a_resume_on_gpus_takes_the_gpu_image(inert, stopped):
    assert "cpu" in stopped.record.image
    assert "cpu" not in resume(stopped, ["resources.instance_type=ml.g5.xlarge"]).record.image


def test_what_would_change_the_code_or_lose_the_checkpoints_is_refused(inert, stopped, tmp_path):
    (tmp_path / "code/other.py").touch()
    changes = {
        "entrypoint": tmp_path / "code/other.py",
        "requirements": "[numpy]",
        "supervisor": "toolkit",
        "checkpoints.uri": "s3://other/place",
        "checkpoints.sync": "direct",
        "aws.region": "eu-west-1",
    }
    with pytest.raises(SpecError) as caught:
        resume(stopped, [f"{key}={value}" for key, value in changes.items()])
    assert {problem.key for problem in caught.value.problems} == changes.keys()
    assert not inert.made("s3:Put*")


def test_a_run_never_has_two_jobs_at_once(inert, stopped):
    second = resume(stopped)
    with pytest.raises(UsageError, match="launch stop"):
        resume(second)
    with pytest.raises(UsageError, match=f"{second.name} is still writing"):
        resume(stopped)


def test_starting_from_nothing_is_announced(inert, stopped, caplog):
    with caplog.at_level(logging.WARNING):
        resume(stopped)
    assert "starts from the beginning" in caplog.text


def test_a_deleted_bundle_is_named(inert, stopped):
    [bundle] = inert.keys("launch/bundles/")
    inert.client("s3").delete_object(Bucket=inert.bucket, Key=bundle)
    with pytest.raises(LaunchError, match=f"gone from .*{bundle}"):
        resume(stopped)


def test_a_job_of_another_tool_cannot_be_resumed(inert):
    foreign_job(inert, "not-ours-to-resume").end("Stopped")
    with pytest.raises(UsageError, match="launch did not submit it"):
        resume(SageMakerJob(Account(), "not-ours-to-resume"))
