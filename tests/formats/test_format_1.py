"""What users stored with format 1 must open in every release. Never regenerate the files in 1/: add a folder."""

import shutil
import tarfile
from pathlib import Path

import pytest

from launcher.backends.sagemaker.history import submitted as history
from launcher.contract.record import JobRecord
from launcher.errors import UsageError
from launcher.spec.load import respec
from tests.support.cloud import submitted
from tests.support.command import launch, launch_json
from tests.support.ranks import Run, largest_difference

SAMPLES = Path(__file__).parent / "1"
(JOB,) = (SAMPLES / "home/jobs").iterdir()


@pytest.fixture
def stored_home(launch_home):
    shutil.copytree(SAMPLES / "home", launch_home, dirs_exist_ok=True)
    record = launch_home / "jobs" / JOB.name / "record/job.json"
    record.write_text(record.read_text().replace("/sample/home", str(launch_home)))


def test_a_spec_gives_the_same_job():
    plan = launch_json("plan", SAMPLES / "job.yaml")
    request = plan["request"]

    assert (plan["world_size"], plan["scaling"]["accumulation"], plan["scaling"]["lr"]) == (16, 1, 0.12)
    assert ":2.10" in request["AlgorithmSpecification"]["TrainingImage"]
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 43200, "MaxWaitTimeInSeconds": 86400}
    assert [request["HyperParameters"][key] for key in ("rate", "answer", "cap")] == ["0.0003", '"no"', "null"]


def test_a_job_record_gives_its_settings_and_its_spec():
    record = JobRecord.from_json((JOB / "record/job.json").read_bytes())

    assert (record.run, record.code.entrypoint, record.settings.checkpoints.every_steps) == (JOB.name, "train.py", 100)
    assert respec(record.spec).scaling.global_batch == 8


def test_a_local_job_gives_its_status_log_curve_and_model(stored_home, tmp_path):
    status = launch_json("status", JOB.name)
    launch("fetch", JOB.name, "-o", tmp_path)

    assert (status["status"], status["checkpoint_step"], status["metrics"]) == ("Completed", 4, {"loss": 0.4856596589})
    assert "Pausing after 4 of 12 steps" in launch("logs", JOB.name).stdout
    assert len(launch("metrics", JOB.name, "--csv").stdout.splitlines()) == 1 + 4
    assert (tmp_path / "model/model.pt").is_file()


def test_submitted_jobs_keep_their_region_and_profile(stored_home):
    assert [job[:3] for job in history().values()] == [("sent-261225-090300-77aa", "eu-west-1", "team")]


def test_an_owner_keeps_its_prefix(inert, tmp_path):
    owner = (SAMPLES / "owner.json").read_bytes()
    inert.client("s3").put_object(Bucket=inert.bucket, Key="runs/a.launch-owner.json", Body=owner)

    with pytest.raises(UsageError, match="claimed for sent-261225-101500-03c1"):
        submitted(tmp_path, "checkpoints: {uri: 's3://${bucket}/runs/a'}\n")


@pytest.mark.job
def test_a_checkpoint_resumes_to_the_weights_that_its_own_release_reached(tmp_path):
    import torch

    run = Run(tmp_path, script=SAMPLES / "train.py", scaling={"global_batch": 8, "device_batch": 4, "base_lr": 0.05})
    shutil.copytree(JOB / "checkpoints", run.bucket)
    resumed = run.start(run=JOB.name).finish()

    with tarfile.open(SAMPLES / "undisturbed-model.tar.gz") as archive:
        undisturbed = torch.load(archive.extractfile("model.pt"))
    assert resumed.steps_of("loop") == [4]
    assert largest_difference(resumed.weights(), undisturbed) < 1e-5
