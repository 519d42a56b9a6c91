"""A local run reads from S3 and never writes there."""

import json

import pytest

from launcher.backends.local.job import LocalJob, local_names
from launcher.errors import UsageError
from launcher.workflows.start import rerun
from tests.support.cloud import submitted
from tests.support.local_runs import here, log_of, plain_project, run

LISTS_ITS_CHANNELS = """
import json, os, pathlib
seen = {}
for name in json.loads(os.environ["SM_CHANNELS"]):
    folder = pathlib.Path(os.environ["SM_CHANNEL_" + name.upper()])
    seen[name] = sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
print(json.dumps(seen))
pathlib.Path(os.environ["SM_MODEL_DIR"], "model").touch()
pathlib.Path(os.environ["SM_MODEL_DIR"], "../checkpoints/last").touch()
"""


def seen_by(job, rank):
    return json.loads(next(job.logs(rank=rank)).text.partition("] ")[2])


def keys(standin):
    return [item["Key"] for item in standin.client("s3").list_objects_v2(Bucket=standin.bucket)["Contents"]]


@pytest.mark.job
def test_s3_inputs_are_matched_and_dealt_by_key_and_nothing_is_written_back(standin, tmp_path, caplog):
    caplog.set_level("INFO", "launcher")
    for key in ("set/part-1", "set/part-2", "set/deep/part-3", "set/empty/"):
        standin.client("s3").put_object(Bucket=standin.bucket, Key=key, Body=b"x")
    root, before = f"s3://{standin.bucket}", keys(standin)
    spec = f"""
        inputs:
          dealt: {{uri: "{root}/set/", sharded: true}}
          bare: {root}/set/deep
          one: {root}/set/part-1
          stem: {root}/set/part
        checkpoints: {{uri: "{root}/checkpoints/"}}
        aws: {{output_uri: "{root}/output/"}}
    """

    job = run(plain_project(tmp_path, LISTS_ITS_CHANNELS, spec, hosts=2))

    both = {"bare": ["part-3"], "one": ["part-1"], "stem": ["part-1", "part-2"]}
    assert seen_by(job, 0) == both | {"dealt": ["deep/part-3", "part-2"]}
    assert seen_by(job, 1) == both | {"dealt": ["part-1"]}
    assert keys(standin) == before
    assert f"inputs.dealt: downloading 0.0 MB from {root}/set/." in caplog.text


@pytest.mark.parametrize(("key", "message"), [("other", "nothing is stored"), ("set/../../out", "would leave")])
def test_an_s3_input_that_cannot_be_delivered_is_named(standin, tmp_path, key, message):
    standin.client("s3").put_object(Bucket=standin.bucket, Key=key, Body=b"x")
    with pytest.raises(UsageError, match=f"inputs.train: .*{message}"):
        run(plain_project(tmp_path, "", f"inputs: {{train: s3://{standin.bucket}/set/}}"))
    assert LocalJob(*local_names()).status().status == "Failed"


@pytest.mark.job
def test_a_sagemaker_job_is_run_again_here_with_no_copy_of_its_code(inert, tmp_path, monkeypatch):
    (tmp_path / "data.txt").write_text("1")
    job = submitted(tmp_path / "code", "inputs: {train: ../data.txt}", train=LISTS_ITS_CHANNELS)
    (tmp_path / "code/train.py").unlink()
    (tmp_path / "data.txt").unlink()
    monkeypatch.setenv("LAUNCH_HOME", str(tmp_path / "teammate"))

    again = rerun(here(), job)

    assert again.status().status == "Completed", log_of(again)
    assert seen_by(again, 0) == {"train": ["data.txt"]}
