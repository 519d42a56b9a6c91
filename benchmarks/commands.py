"""The time that launch adds before the first step, and the speed of reading a log."""

from __future__ import annotations

import sys
import time

from benchmarks.measure import LAUNCH, cost_of, project, python, race, row, run, scratch, stand_in, with_sdk
from tests.support.cloud import foreign_job

_TWO_CALLS = """
import boto3, os, uuid
bucket = os.environ["LAUNCH_BUCKET"]
boto3.client("s3").put_object(Bucket=bucket, Key="code", Body=b"")
boto3.client("sagemaker").create_training_job(
    TrainingJobName=uuid.uuid4().hex, RoleArn=os.environ["LAUNCH_ROLE"],
    AlgorithmSpecification={"TrainingImage": "image", "TrainingInputMode": "File"},
    OutputDataConfig={"S3OutputPath": f"s3://{bucket}/"}, StoppingCondition={"MaxRuntimeInSeconds": 60},
    ResourceConfig={"InstanceType": "ml.m5.xlarge", "InstanceCount": 1, "VolumeSizeInGB": 1},
)
"""
_FIT = """
import os, sys
from sagemaker.pytorch import PyTorch
PyTorch(
    "train.py", source_dir=sys.argv[1], role=os.environ["LAUNCH_ROLE"], framework_version="2.8.0", py_version="py312",
    instance_type="ml.m5.xlarge", instance_count=1, output_path=f"s3://{os.environ['LAUNCH_BUCKET']}/out",
).fit(wait=False)
"""
_PAGING = """
import boto3
logs, group = boto3.client("logs"), "/aws/sagemaker/TrainingJobs"
for stream in logs.describe_log_streams(logGroupName=group, logStreamNamePrefix="long/")["logStreams"]:
    name, place = stream["logStreamName"], {}
    while True:
        page = logs.get_log_events(logGroupName=group, logStreamName=name, startFromHead=True, **place)
        for event in page["events"]:
            print(event["message"])
        if page["nextForwardToken"] == place.get("nextToken"):
            break
        place = {"nextToken": page["nextForwardToken"]}
"""
_SDK_LOGS = "import sagemaker; sagemaker.Session().logs_for_job('long')"


def help_text() -> None:
    seconds = race({"floor": python("import typer"), "ours": [*LAUNCH, "--help"]}, rounds=15)
    seconds |= race({"importing the SDK's estimator": with_sdk("from sagemaker.pytorch import PyTorch")}, rounds=3)
    row("`launch --help`", seconds, 2.5)


def submit() -> None:
    with scratch() as folder, stand_in() as server:
        server.training.run_jobs = False
        for work, files, target in (
            ("`submit`, small source", 0, 2),
            ("`submit` again, 5,000 files, 50 MB", 5000, 2.5),
        ):
            spec = project(folder / str(files), files=files)
            # Files that are seconds old are hashed each time.
            time.sleep(2)
            run(*LAUNCH, "submit", spec)
            server.calls.clear()
            seconds = race({"floor": python(_TWO_CALLS), "ours": [*LAUNCH, "submit", spec]}, rounds=7)
            uploads = sum("/bundles/" in call.path for call in server.made("s3:*") if "Head" not in call.operation)
            seconds |= race({"the SDK's `fit`": with_sdk(_FIT, spec.parent)}, rounds=1)
            row(work, seconds, target, f"{uploads} bundle uploads")
            server.training.kill()


def local() -> None:
    with scratch() as folder:
        spec = project(folder / "empty", "resources: {processes_per_host: 2}")
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", spec.with_name("train.py")]
        seconds = race({"floor": torchrun, "ours": [*LAUNCH, "local", spec, "--engine", "process"]}, rounds=5)
        row("`local`, process engine, 2 ranks, empty script", seconds, 1.25)


def logs() -> None:
    with scratch(), stand_in() as server:
        cluster = {"InstanceType": "ml.m5.xlarge", "InstanceCount": 16, "VolumeSizeInGB": 1}
        foreign_job(server, "long", ResourceConfig=cluster).end()
        server.logs.generate("long", hosts=16, lines=1_000_000)
        peer = {"the SDK's reader": with_sdk(_SDK_LOGS)}
        seconds = race({"floor": python(_PAGING), "ours": [*LAUNCH, "logs", "long"], **peer}, rounds=1)
        if (lines := run(*LAUNCH, "logs", "long").count("\n")) != 1_000_000:
            raise SystemExit(f"launch printed {lines:,} lines.")
        following = cost_of(*LAUNCH, "logs", "long", "-f")
        row("`logs`, a million lines from 16 hosts", seconds, 1.5, f"`-f` peaks at {following.megabytes:.0f} MB")
