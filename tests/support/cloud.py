"""Submits small projects to the stand-in from inside the test's own process, which is far cheaper than the command."""

from launcher.aws.account import Account
from launcher.backends.sagemaker.submit import submit
from launcher.workflows.prepare import load
from tests.support.command import write_project

PLAIN = "entrypoint: train.py\ndistribution: none\n"


def submitted(folder, spec="", *overrides, train="", account=None, **options):
    """Writes a torch-free project with `spec` added to its job.yaml, and returns the submitted job."""
    path = write_project(folder, PLAIN + spec, train=train)
    return submit(load(path, overrides), account=account or Account(), **options)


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
