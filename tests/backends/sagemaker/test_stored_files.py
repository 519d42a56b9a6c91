"""What reaches S3 is whole, and what cannot reach it is named."""

import os

import pytest

from launcher.aws.account import Account
from launcher.aws.objects import Objects
from launcher.backends.sagemaker.uploads import LocalInput
from launcher.errors import LaunchError, UsageError
from launcher.plan.locations import Locations
from launcher.workflows.start import rerun
from tests.support.cloud import resume, submitted
from tests.support.local_runs import here
from tests.support.odd_files import KEYS, LATIN_1, LINKS_ITS_RESULTS, check_linked_results, write_files

WITH_DATA = "inputs: {train: ../data}\n"


def local_input(standin, folder):
    return LocalInput("train", str(folder), Locations.in_bucket(standin.bucket))


@pytest.mark.job
def test_what_the_results_link_to_is_in_sagemakers_archives(standin, tmp_path):
    write_files(tmp_path / "data", {"sample": "1"})
    check_linked_results(submitted(tmp_path / "code", WITH_DATA, train=LINKS_ITS_RESULTS), tmp_path / "out")


def test_an_input_is_uploaded_through_its_links_and_the_rest_is_named(inert, tmp_path, caplog):
    write_files(tmp_path, {f"data/{name}": "" for name in KEYS} | {"far/a": "1"})
    for name, target in {"file": "../far/a", "folder": "../far", "up": ".."}.items():
        (tmp_path / "data" / name).symlink_to(target)
    (tmp_path / "data/nothing").mkdir()
    os.mkfifo(tmp_path / "data/pipe")

    channel, objects = local_input(inert, tmp_path / "data"), Objects(Account())
    channel.upload(objects)

    assert objects.sizes(channel.uri) == dict.fromkeys(KEYS, 0) | {"file": 1, "folder/a": 1}
    assert "leaves out nothing (an empty folder), pipe (a pipe, socket or device), up (a link to a" in caplog.text


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone", "lead nowhere.*: gone"), (LATIN_1, r"UTF-8.*: caf\\xe9.txt"), ("/".join(["n" * 250] * 4), "at most")],
    ids=["dangling", "Latin-1", "long"],
)
def test_an_input_that_s3_would_not_get_whole_is_refused_before_any_upload(inert, tmp_path, name, message):
    write_files(tmp_path / "data", {"real": ""})
    if name == "gone":
        (tmp_path / "data/gone").symlink_to("nowhere")
    else:
        write_files(tmp_path / "data", {name: ""})
    with pytest.raises(UsageError, match=f"inputs.train: .*{message}"):
        submitted(tmp_path / "code", WITH_DATA)
    assert inert.keys() == []


def test_a_stored_input_file_that_is_cut_short_is_sent_again_without_a_listing(inert, tmp_path):
    write_files(tmp_path, {"a": "whole"})
    channel, objects = local_input(inert, tmp_path), Objects(Account())
    objects.write(f"{channel.uri}a", b"wh")
    inert.deny("s3:List*")
    channel.upload(objects)
    assert objects.read(f"{channel.uri}a").body == b"whole"


def test_what_was_added_under_an_inputs_hash_is_named(inert, tmp_path, caplog):
    write_files(tmp_path, {"a": "1"})
    channel, objects = local_input(inert, tmp_path), Objects(Account())
    objects.write(f"{channel.uri}stray", b"")
    channel.upload(objects)
    assert "the job also gets stray," in caplog.text


def test_an_upload_that_fails_leaves_no_changed_file_under_the_old_hash(inert, tmp_path):
    write_files(tmp_path, {"a": "old", "b": "old"})
    channel = local_input(inert, tmp_path)
    (tmp_path / "a").write_text("new")

    def fail_at_the_end(label, sent, total):
        if sent == total:
            raise OSError("the line went down")

    with pytest.raises(LaunchError, match="changed during its upload"):
        channel.upload(Objects(Account()), fail_at_the_end)
    assert inert.keys() == []


def test_a_cached_bundle_that_is_cut_short_is_not_uploaded(inert, tmp_path, launch_home):
    uri, objects = submitted(tmp_path).record.bundle_uri, Objects(Account())
    whole = objects.read(uri).body
    inert.client("s3").delete_object(Bucket=inert.bucket, Key=uri.split("/", 3)[3])
    os.truncate(next(launch_home.glob("bundles/*/*.tar.gz")), len(whole) // 2)
    submitted(tmp_path)
    assert objects.read(uri).body == whole


def test_a_bundle_that_is_cut_short_in_s3_is_not_run_and_a_submit_mends_it(inert, tmp_path, monkeypatch, caplog):
    job, objects = submitted(tmp_path / "code"), Objects(Account())
    job.stop()
    job.wait()
    whole = objects.read(job.record.bundle_uri).body
    objects.write(job.record.bundle_uri, whole[: len(whole) // 2])
    with pytest.raises(LaunchError, match="is damaged in s3://"):
        resume(job)
    monkeypatch.setenv("LAUNCH_HOME", str(tmp_path / "teammate"))
    with pytest.raises(LaunchError, match="is damaged in s3://"):
        rerun(here(), job)

    submitted(tmp_path / "code")

    assert objects.read(job.record.bundle_uri).body == whole
    assert "is damaged, so it is uploaded again" in caplog.text


def test_a_machine_reads_a_stored_bundle_once(inert, tmp_path, monkeypatch):
    submitted(tmp_path / "code")
    monkeypatch.setenv("LAUNCH_HOME", str(tmp_path / "teammate"))
    inert.calls.clear()
    submitted(tmp_path / "code")
    submitted(tmp_path / "code")
    calls = [call.operation for call in inert.made("s3:*") if "/bundles/" in call.path]
    assert (calls.count("s3:GetObject"), calls.count("s3:PutObject")) == (1, 0)
