import json

import pytest

from launcher.aws.account import Account
from launcher.aws.objects import Objects
from launcher.backends.sagemaker import ownership
from launcher.backends.sagemaker.ownership import Claim
from launcher.contract.record import CheckpointSettings, Code, JobRecord, Settings
from launcher.errors import ServiceError, UsageError
from tests.support.cloud import resume, submitted

SHARED = "checkpoints: {uri: 's3://${bucket}/runs/a'}\n"
OWNER = "runs/a.launch-owner.json"


def put(standin, key, body=b"weights"):
    standin.client("s3").put_object(Bucket=standin.bucket, Key=key, Body=body)


def owner(standin):
    return json.load(standin.client("s3").get_object(Bucket=standin.bucket, Key=OWNER)["Body"])


def claim_for(standin, name):
    settings = Settings(checkpoints=CheckpointSettings(f"s3://{standin.bucket}/runs/a/"))
    return Claim(Objects(Account()), JobRecord(name, name, Code("0", "train.py"), settings))


def test_another_runs_prefix_is_refused_before_any_upload(inert, tmp_path):
    first = submitted(tmp_path, SHARED)
    assert inert.keys("runs/") == [OWNER]
    inert.calls.clear()
    with pytest.raises(UsageError, match=f"still writing.*launch resume {first.name}"):
        submitted(tmp_path, SHARED, train="other = 1")
    inert.job(first.name).end("Stopped")
    with pytest.raises(UsageError, match=f"belongs to the run.*launch resume {first.name}"):
        submitted(tmp_path, SHARED, train="other = 1")
    assert not inert.made("s3:Put*")


def test_a_run_that_failed_keeps_its_prefix_only_if_it_saved_something(inert, tmp_path):
    inert.job(submitted(tmp_path, SHARED).name).end("Failed", "AlgorithmError: a typing mistake")
    second = submitted(tmp_path, SHARED, train="mended = 1")
    assert owner(inert)["run"] == second.name
    put(inert, "runs/a/last.pt")
    inert.job(second.name).end("Failed", "AlgorithmError: later")
    with pytest.raises(UsageError, match="belongs to the run"):
        submitted(tmp_path, SHARED)


def test_a_submit_that_fails_gives_the_prefix_back(inert, tmp_path):
    put(inert, "runs/a/from-another-tool.pt")
    inert.exceed_quota(limit=0, times=1)
    with pytest.raises(ServiceError):
        submitted(tmp_path, SHARED)
    first = submitted(tmp_path, SHARED)
    inert.job(first.name).end("Stopped")

    inert.exceed_quota(limit=0, times=1)
    with pytest.raises(ServiceError):
        resume(first)
    assert owner(inert)["job"] == first.name
    second = resume(first)
    assert owner(inert) == {"format": 1, "run": first.name, "job": second.name, "region": "us-east-1"}


def test_of_two_claims_that_both_found_it_free_only_one_wins(inert):
    one, other = claim_for(inert, "one"), claim_for(inert, "other")
    one.check()
    other.check()
    one.take()
    with pytest.raises(UsageError, match="just taken"):
        other.take()
    other.release()
    assert owner(inert)["job"] == "one"


def test_the_claim_of_a_client_that_was_killed_lapses(inert, monkeypatch):
    claim_for(inert, "killed").take()
    with pytest.raises(UsageError, match="try again in"):
        claim_for(inert, "next").check()
    monkeypatch.setattr(ownership, "CLAIM_SECONDS", -1)
    claim = claim_for(inert, "next")
    claim.check()
    claim.take()
    assert owner(inert)["job"] == "next"


@pytest.mark.parametrize(("body", "message"), [(b'{"format": 2}', "Upgrade launch"), (b"[", "damaged")])
def test_an_owner_file_that_cannot_be_read_is_not_overwritten(inert, body, message):
    put(inert, OWNER, body)
    with pytest.raises(UsageError, match=message):
        claim_for(inert, "job").check()


def test_a_whole_bucket_is_no_prefix(inert, tmp_path):
    with pytest.raises(UsageError, match="whole bucket"):
        submitted(tmp_path, "checkpoints: {uri: 's3://${bucket}'}")
