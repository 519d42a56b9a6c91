"""Submits small projects to the stand-in from inside the test's own process, which is far cheaper than the command."""

from launcher.aws.account import Account
from launcher.backends.sagemaker.backend import SageMakerBackend
from launcher.jobs.run import Run
from launcher.workflows import start
from launcher.workflows.prepare import load
from tests.support.command import write_project

PLAIN = "entrypoint: train.py\ndistribution: none\n"


def submit(spec, account=None, idempotency_key=None, **options):
    return start.start(SageMakerBackend(account or Account(), **options), spec, idempotency_key)


def resume(job, overrides=()):
    return start.resume(SageMakerBackend(job.account), job, overrides)


def run_of(job):
    return Run(SageMakerBackend(job.account), job)


def submitted(folder, spec="", *overrides, train="", account=None, **options):
    """Writes a torch-free project with `spec` added to its job.yaml, and returns the submitted job."""
    path = write_project(folder, PLAIN + spec, train=train)
    return submit(load(path, overrides), account, **options)


def foreign_job(standin, name, **fields):
    """Creates a job as another tool would, with no record and no bundle."""
    request = {
        "TrainingJobName": name,
        "RoleArn": standin.role,
        "AlgorithmSpecification": {"TrainingImage": "image", "TrainingInputMode": "File"},
        "OutputDataConfig": {"S3OutputPath": f"s3://{standin.bucket}/theirs/"},
        "ResourceConfig": {"InstanceType": "ml.m5.xlarge", "InstanceCount": 1, "VolumeSizeInGB": 1},
        "StoppingCondition": {"MaxRuntimeInSeconds": 3600},
    }
    standin.training.run_jobs = False
    standin.client("sagemaker").create_training_job(**request | fields)
    return standin.job(name)
