import json
import os
import threading
import uuid

import pytest

from launcher.aws.account import Account
from launcher.backends.sagemaker.checks import check_price, check_quota
from launcher.backends.sagemaker.findings import Finding, run_checks
from launcher.backends.sagemaker.prices import cached_prices
from launcher.spec.load import load_spec
from launcher.workflows.doctor import examine
from tests.support.command import launch, launch_json, write_project
from tests.support.price_list import price_list

G5 = "resources.instance_type=ml.g5.xlarge"


def set_quotas(standin, **limits):
    """One quota to a page, after a page of others."""
    names = {"on_demand": "ml.g5.xlarge for training job usage", "spot": "ml.g5.xlarge for spot training job usage"}
    quotas = [{"QuotaName": "ml.g5.xlarge for endpoint usage", "Value": 99.0}]
    quotas += [{"QuotaName": names[kind], "Value": float(limit)} for kind, limit in limits.items()]

    def page(parameters):
        index = int(parameters.get("NextToken", 0))
        return {"Quotas": [quotas[index]]} | ({"NextToken": str(index + 1)} if quotas[index + 1 :] else {})

    standin.reply("servicequotas:ListServiceQuotas", page)


def findings(tmp_path, *overrides):
    return examine(write_project(tmp_path), overrides, Account()).findings


def test_a_sound_account_passes_and_nothing_is_created(standin, tmp_path):
    standin.client("s3").put_object(Bucket=standin.bucket, Key="train/a", Body=b"a")
    secret = uuid.uuid4().hex
    standin.client("secretsmanager").create_secret(Name=secret, SecretString="value")
    standin.reply("ecr:BatchGetImage", {"images": [{"imageId": {"imageDigest": "sha256:1"}}]})
    standin.reply("pricing:GetProducts", price_list)
    set_quotas(standin, on_demand=2)
    spec = write_project(
        tmp_path,
        f"entrypoint: train.py\ninputs: {{train: 's3://${{bucket}}/train/'}}\nsecrets: {{TOKEN: '{secret}'}}\n",
    )

    report = launch_json("doctor", spec, "--set", G5)
    states = {check["name"]: check["state"] for check in report["checks"]}
    assert states.pop("docker") in ("ok", "warning")
    names = ["region", "identity", "role", "bucket", "image", "input train", "secret TOKEN", "quota", "price"]
    assert states == dict.fromkeys(names, "ok")
    assert report["passed"] and set(report["policies"]) == {"user", "role", "trust"}
    assert all(
        call.operation.split(":")[1].startswith(("Get", "Head", "List", "Describe", "BatchGet"))
        for call in standin.made()
    )
    assert not standin.made("*:GetSecretValue")
    assert "1.5" in launch("plan", spec, "--set", G5).stdout


def test_every_problem_is_reported_with_its_remedy(standin, tmp_path):
    set_quotas(standin, on_demand=0)
    spec = write_project(
        tmp_path,
        """entrypoint: train.py
image: {uri: 123456789012.dkr.ecr.us-east-1.amazonaws.com/absent:1}
inputs: {train: 's3://${bucket}/train/'}
secrets: {TOKEN: absent}
aws: {role: absent, bucket: absent-bucket}
""",
    )
    checks = launch_json("doctor", spec, "--set", G5, expect=3)["checks"]
    failed = {check["name"]: check for check in checks if check["state"] == "failed"}
    assert set(failed) == {"role", "bucket", "image", "input train", "secret TOKEN", "quota"}
    assert all(check["remedy"] for check in failed.values())
    assert "'ml.g5.xlarge for training job usage' is 0, and the job needs 1" in failed["quota"]["message"]


def test_a_denied_check_is_unknown(standin, tmp_path):
    standin.deny("iam:*", "s3:*", "ecr:*", "secretsmanager:*")
    spec = write_project(tmp_path, "entrypoint: train.py\ninputs: {a: s3://data/a/}\nenv: {B: '${secret:b}'}\n")
    examination = examine(spec, (), Account())
    unknown = {name for name, finding in examination.findings.items() if finding.state == "unknown"}
    assert unknown == {"${secret:b}", "role", "bucket", "bucket data", "image", "input a", "quota", "price"}
    assert examination.passed


def test_an_empty_account_is_set_up_from_the_printed_policies(standin):
    del os.environ["LAUNCH_ROLE"], os.environ["LAUNCH_BUCKET"]
    os.environ["AWS_DEFAULT_REGION"] = "eu-west-3"
    printed = launch("doctor", expect=3).stdout
    assert "no execution role is set" in printed and "iam:PassRole" in printed and "sts:AssumeRole" in printed
    assert "sagemaker-eu-west-3-123456789012, which the first submit will create" in printed
    assert not standin.made("*:Create*")

    iam, name = standin.client("iam"), uuid.uuid4().hex
    iam.create_role(RoleName=name, AssumeRolePolicyDocument=launch("doctor", "--policy", "trust").stdout)
    iam.put_role_policy(RoleName=name, PolicyName="launch", PolicyDocument=launch("doctor", "--policy", "role").stdout)
    os.environ["LAUNCH_ROLE"] = name
    examination = examine(None, (), Account())
    assert examination.passed and examination.findings["role"].state == "ok"


def test_without_credentials_the_policies_are_still_printed(monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    report = launch_json("doctor", expect=3)
    assert [check["name"] for check in report["checks"]] == ["region", "identity", "docker"]
    assert "aws configure" in report["checks"][1]["message"]
    assert "arn:aws:iam::ACCOUNT:role/launch-training" in json.dumps(report["policies"])


def test_without_a_region_that_is_the_first_finding(monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    region = examine(None, (), Account()).findings["region"]
    assert region.state == "failed" and "--region" in region.message


@pytest.mark.parametrize("key", ["aws.bucket={}", "inputs.train=s3://{}/a/", "checkpoints.uri=s3://{}/a/"])
def test_a_bucket_in_another_region_fails_wherever_it_is_named(standin, tmp_path, key):
    bucket = f"far-{uuid.uuid4().hex}"
    standin.client("s3").create_bucket(Bucket=bucket, CreateBucketConfiguration={"LocationConstraint": "eu-west-1"})
    found = findings(tmp_path, key.format(bucket))
    finding = found.get(f"bucket {bucket}", found["bucket"])
    assert finding.state == "failed" and "--region eu-west-1" in finding.remedy


def test_a_role_that_sagemaker_cannot_assume_fails(standin, tmp_path):
    name = uuid.uuid4().hex
    standin.client("iam").create_role(RoleName=name, AssumeRolePolicyDocument='{"Statement": []}')
    role = findings(tmp_path, f"aws.role={name}")["role"]
    assert role.state == "failed" and "update-assume-role-policy" in role.remedy


@pytest.mark.parametrize(
    ("overrides", "state"),
    [
        (["resources.instance_count=2"], "ok"),
        (["resources.instance_count=3"], "failed"),
        (["spot=true"], "failed"),
        (["spot=true", "resources.fallback=[{spot: false}]"], "failed"),
        (["resources.fallback=[{spot: true}]"], "warning"),
        (["resources.instance_type=ml.g6.xlarge"], "unknown"),
    ],
)
def test_the_quota_fails_only_if_the_first_choice_does_not_fit(standin, tmp_path, overrides, state):
    set_quotas(standin, on_demand=2, spot=0)
    spec = load_spec(write_project(tmp_path), [G5, *overrides])
    assert check_quota(Account(), spec, required=True).state == state


def test_a_price_in_the_spec_leaves_those_of_the_fallbacks_to_be_looked_up(standin, tmp_path):
    standin.reply("pricing:GetProducts", price_list)
    overrides = ["resources.hourly_price=2", "resources.fallback=[{instance_type: ml.g5.xlarge}]"]
    assert "$2 an hour" in check_price(Account(), load_spec(write_project(tmp_path), overrides)).message
    assert cached_prices("us-east-1", ["ml.g5.xlarge"]) == {"ml.g5.xlarge": 1.5}


def test_docker_is_required_only_by_a_spec_that_builds(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert findings(tmp_path)["docker"].state == "warning"
    assert findings(tmp_path, "image.base=mine:1")["docker"].state == "failed"


def test_checks_run_side_by_side():
    everyone = threading.Barrier(3)
    found = run_checks(dict.fromkeys("abc", lambda: Finding("ok", str(everyone.wait(60)))), 60)
    assert sorted(finding.message for finding in found.values()) == ["0", "1", "2"]


def test_a_check_that_never_answers_is_unknown():
    released = threading.Event()
    assert run_checks({"slow": released.wait}, 0.01)["slow"].state == "unknown"
    released.set()
