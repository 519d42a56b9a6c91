"""`supervisor: toolkit`, with AWS's real toolkit packages in charge of each host."""

import json
import re

import pytest

from tests.support.cloud import submitted
from tests.support.command import launch, write_project

pytestmark = pytest.mark.job

SPEC = """supervisor: toolkit
resources: {instance_count: 2}
hyperparameters: {widths: [8, 4], epochs: 2}
env: {STAGE: dev}
inputs: {train: data}
"""
REPORTS = """
import json, os, sys
import sibling
seen = {
    "argv": sys.argv[1:],
    "hosts": len(json.loads(os.environ["SM_HOSTS"])),
    "files": os.listdir(os.environ["SM_CHANNEL_TRAIN"]),
    **{name: os.environ[name] for name in ("SM_HPS", "STAGE", "MASTER_PORT")},
}
print("SEEN " + json.dumps(seen))  # in one piece: the toolkit makes a line of each write
open(os.path.join(os.environ["SM_MODEL_DIR"], "weights"), "w").close()
"""
EXPECTED = {
    "argv": ["--epochs", "2", "--widths", "[8, 4]"],
    "hosts": 2,
    "files": ["rows.txt"],
    "SM_HPS": '{"epochs":2,"widths":[8,4]}',
    "STAGE": "dev",
    "MASTER_PORT": "7777",
}


def test_the_toolkit_gives_a_script_the_same_job_here_and_on_sagemaker(standin, tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/rows.txt").write_text("1")
    (tmp_path / "sibling.py").write_text("")
    job = submitted(tmp_path, SPEC, train=REPORTS)
    cloud = standin.job(job.name)
    assert cloud.wait() == "Completed", cloud.text()
    assert "ContainerEntrypoint" not in cloud.request["AlgorithmSpecification"]
    assert job.fetch(tmp_path / ".fetched") and (tmp_path / ".fetched/model/weights").exists()

    here = launch("local", tmp_path / "job.yaml", "--engine", "process")
    for log in (cloud.text(), here.stdout + here.stderr):
        assert "sagemaker-training-toolkit" in log and "[launch]" not in log
        assert [json.loads(line) for line in re.findall(r"SEEN (.*)", log)] == [EXPECTED, EXPECTED], log[-3000:]


def test_the_runtime_finds_its_scaling_under_the_toolkits_torchrun(standin, tmp_path):
    script = "from launcher import runtime\njob = runtime.init()\njob.log(lr=job.scaling.lr, ranks=job.world_size)\n"
    keys = "supervisor: toolkit\nscaling: {device_batch: 8, base_lr: 0.1, base_batch: 4, rule: linear}\n"
    job = submitted(tmp_path, keys, "distribution=ddp", train=script)
    status = job.wait()
    assert "torchrun --nnodes 1" in standin.job(job.name).text()
    assert (status.status, status.metrics) == ("Completed", {"lr": 0.2, "ranks": 1})


def test_a_scripts_error_under_the_toolkit_is_the_failure_reason(standin, tmp_path):
    status = submitted(tmp_path, "supervisor: toolkit\n", train="raise KeyError('label')").wait()
    assert status.status == "Failed" and "label" in status.failure_reason


def test_smddp_runs_here_as_plain_ddp_with_a_notice(tmp_path):
    spec = write_project(
        tmp_path,
        "entrypoint: train.py\ndistribution: smddp\nimage: {pytorch: 2.2}\n"
        "resources: {instance_type: ml.p4d.24xlarge}\n",
        train="import os; print('rank', os.environ['RANK'], os.environ['SM_FRAMEWORK_PARAMS'])",
    )
    done = launch("local", spec, "--engine", "process")
    assert "here it runs as plain DDP" in done.stderr
    (line,) = re.findall(r"rank 0 \{.*", done.stdout + done.stderr)
    assert "torch_distributed" in line and "dataparallel" not in line
