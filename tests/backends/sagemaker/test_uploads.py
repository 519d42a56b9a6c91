import os
import random

import pytest

from launcher.aws.account import Account
from launcher.aws.objects import Objects
from launcher.backends.sagemaker.uploads import LocalInput
from launcher.errors import LaunchError, ServiceError, UsageError
from launcher.plan.locations import Locations
from tests.support.cloud import submitted

pytestmark = pytest.mark.lengthy

KEY = "arn:aws:kms:us-east-1:123456789012:key/11111111-2222-3333-4444-555555555555"
WITH_DATA = "inputs: {train: ../data}\n"


@pytest.fixture
def code(tmp_path):
    for name in ("a.txt", "sub/b é.txt", "sub/empty"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).write_text("" if "empty" in name else name)
    return tmp_path / "code"


@pytest.fixture
def default_bucket(inert, monkeypatch):
    """The name of a default bucket that does not exist yet, in a region other than S3's own default."""
    monkeypatch.delenv("LAUNCH_BUCKET")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    name, s3 = "sagemaker-eu-west-1-123456789012", inert.client("s3")
    yield name
    if name in [bucket["Name"] for bucket in s3.list_buckets()["Buckets"]]:
        for key in inert.keys(bucket=name):
            s3.delete_object(Bucket=name, Key=key)
        s3.delete_bucket(Bucket=name)


def content_sent(standin):
    sent = [call.path for call in standin.made("s3:*") if call.operation in ("s3:PutObject", "s3:UploadPart")]
    standin.calls.clear()
    return sorted(path.rpartition("/")[2] for path in sent if "/jobs/" not in path)


@pytest.mark.parametrize("denied", [(), ("s3:List*", "s3:CreateBucket", "s3:HeadBucket", "iam:*")])
def test_what_is_unchanged_sends_no_bytes(inert, code, denied):
    inert.deny(*denied)
    first = submitted(code, WITH_DATA)
    assert len(content_sent(inert)) == 4
    os.utime(code / "../data/a.txt", (1, 1))
    second = submitted(code, WITH_DATA)
    assert content_sent(inert) == []
    assert second.channel_uri("train") == first.channel_uri("train")

    submitted(code, WITH_DATA, train="changed = 1")
    assert content_sent(inert) == ["sourcedir.tar.gz"]
    (code / "../data/a.txt").write_text("other")
    assert submitted(code, WITH_DATA).channel_uri("train") != first.channel_uri("train")


def test_an_upload_that_was_cut_short_sends_only_the_rest(inert, code):
    submitted(code, WITH_DATA)
    [lost] = [key for key in inert.keys("launch/inputs/") if key.endswith("/a.txt")]
    inert.client("s3").delete_object(Bucket=inert.bucket, Key=lost)
    inert.calls.clear()
    submitted(code, WITH_DATA)
    assert content_sent(inert) == ["a.txt"]


def test_a_large_file_goes_in_parts_with_progress(inert, tmp_path):
    content = random.Random(1).randbytes(9 * 2**20)
    (tmp_path / "big.bin").write_bytes(content)
    channel, reports = LocalInput("train", str(tmp_path / "big.bin"), Locations.in_bucket(inert.bucket)), []
    objects = Objects(Account())
    channel.upload(objects, lambda *report: reports.append(report))
    assert len(inert.made("s3:UploadPart")) == 2
    assert reports[-1] == ("inputs.train", len(content), len(content)) and reports[0][1] < len(content)
    assert objects.read(f"{channel.uri}big.bin").body == content


def test_files_that_change_while_they_are_sent_do_not_stay_under_the_old_hash(inert, code):
    channel = LocalInput("train", str(code.parent / "data"), Locations.in_bucket(inert.bucket))
    (code.parent / "data/a.txt").write_text("A.TXT")
    with pytest.raises(LaunchError, match="changed during its upload"):
        channel.upload(Objects(Account()))
    assert inert.keys() == []


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(UsageError, match="holds no files"):
        LocalInput("train", str(tmp_path), Locations.in_bucket("bucket"))


def test_a_kms_key_covers_every_upload_even_of_what_was_there_without_it(inert, code):
    plain = submitted(code, WITH_DATA)
    submitted(code, WITH_DATA, f"aws.kms_key={KEY}")
    keys = [key for key in inert.keys("launch") if plain.name not in key]
    assert len(keys) == 6
    assert {inert.client("s3").head_object(Bucket=inert.bucket, Key=key).get("SSEKMSKeyId") for key in keys} == {KEY}
    inert.calls.clear()
    submitted(code, WITH_DATA, f"aws.kms_key={KEY}")
    assert content_sent(inert) == []


def test_the_default_bucket_is_created_once_in_the_jobs_region(inert, code, default_bucket):
    submitted(code, WITH_DATA)
    submitted(code, WITH_DATA)
    assert len(inert.made("s3:CreateBucket")) == 1
    assert inert.client("s3").get_bucket_location(Bucket=default_bucket)["LocationConstraint"] == "eu-west-1"
    assert {call.headers.get("x-amz-expected-bucket-owner") for call in inert.made("s3:Put*")} == {"123456789012"}


def test_a_default_bucket_of_another_account_gets_nothing(inert, code, default_bucket):
    inert.give_away(default_bucket)
    with pytest.raises(ServiceError, match="belongs to another account"):
        submitted(code, WITH_DATA)
    assert inert.keys(bucket=default_bucket) == []


def test_a_denied_write_to_our_own_default_bucket_is_not_blamed_on_its_owner(inert, code, default_bucket):
    inert.client("s3").create_bucket(Bucket=default_bucket)
    inert.deny("s3:PutObject")
    with pytest.raises(ServiceError, match=r"denied s3:PutObject on s3://sagemaker-.*needs\.$"):
        submitted(code)


def test_a_default_bucket_that_cannot_be_created_says_how_to_name_another(inert, code, default_bucket):
    inert.deny("s3:CreateBucket")
    with pytest.raises(ServiceError, match="LAUNCH_BUCKET"):
        submitted(code)


def test_a_named_bucket_is_never_created(inert, code):
    with pytest.raises(ServiceError, match="misspelt"):
        submitted(code, "aws: {bucket: misspelt}")
    assert not inert.made("s3:CreateBucket")
