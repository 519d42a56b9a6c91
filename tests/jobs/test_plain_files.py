"""`compress_output: false`, and the download of what it stores."""

import fcntl
import random

import pytest
from botocore.exceptions import ResponseStreamingError
from botocore.response import StreamingBody

from launcher.aws.account import Account
from launcher.aws.objects import Objects
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.errors import LaunchError, SpecError
from launcher.jobs.plain_files import download
from launcher.workflows.prepare import load
from tests.support import cloud
from tests.support.archives import files_in, write_archive
from tests.support.local_runs import log_of, plain_project, run

WEIGHTS = random.Random(0).randbytes(1000)
SAVES = """
    import os, pathlib
    model = pathlib.Path(os.environ["SM_MODEL_DIR"])
    (model / "epoch").mkdir()
    (model / "epoch/w.zip").write_text("weights")
    (model / "best").symlink_to("epoch")
    (model / "last.zip").symlink_to("best/w.zip")
    pathlib.Path(os.environ["SM_OUTPUT_DATA_DIR"], "empty").touch()
"""
SAVED = {f"model/{name}": b"weights" for name in ("epoch/w.zip", "best/w.zip", "last.zip")} | {"output/empty": b""}


@pytest.fixture
def stored(inert, monkeypatch):
    """Another tool's job, whose model has a file of ten parts, and a way to store more for it."""
    monkeypatch.setattr("launcher.jobs.plain_files.PART_BYTES", 100)
    name, root = f"plain-{inert.bucket}", f"s3://{inert.bucket}/out"
    cloud.foreign_job(inert, name, OutputDataConfig={"S3OutputPath": root, "CompressionType": "NONE"}).end()
    objects, job = Objects(Account()), SageMakerJob(Account(), name)

    def store(key, body):
        objects.write(f"{root}/{name}/output/{key}", body)

    store("model/weights", WEIGHTS)
    job.wait()
    return job, store


def fetched(job, folder):
    job.fetch(folder)
    return {name: body for name, body in files_in(folder).items() if name != ".launchignore"}


def interrupt(standin, job, folder, parts):
    """Returns the file of those that have arrived."""
    standin.fail("s3:GetObject", "InvalidObjectState", status=403, after=parts, times=None)
    with pytest.raises(LaunchError, match="Fetch again to go on"):
        job.fetch(folder)
    standin.faults.clear()
    standin.calls.clear()
    assert not (folder / "model").exists()
    return max((folder / ".model.partial").iterdir(), key=lambda path: len(path.name))


@pytest.mark.job
@pytest.mark.parametrize("where", ["local", "sagemaker"])
def test_plain_files_are_fetched_and_feed_the_next_job(standin, tmp_path, where):
    def start(path):
        job = run(path) if where == "local" else cloud.submit(load(path))
        assert job.wait().status == "Completed", log_of(job)
        return job

    plain = (
        "compress_output: false" if where == "local" else "aws: {request: {OutputDataConfig: {CompressionType: NONE}}}"
    )
    first = start(plain_project(tmp_path / "prep", SAVES, f"name: plain\n{plain}"))
    assert fetched(first, tmp_path / "out") == SAVED

    reads = "import os; print('read', open(os.environ['SM_CHANNEL_W'] + '/last.zip').read())"
    second = start(plain_project(tmp_path / "next", reads, "inputs: {w: {uri: '${job:plain.model}', unpack: true}}"))
    assert second.record.spec["inputs"]["w"]["uri"].endswith(f"/{first.name}/output/model/")
    assert "read weights" in log_of(second)


def test_a_fetch_goes_on_and_takes_again_what_was_damaged_meanwhile(inert, stored, tmp_path):
    job, _ = stored
    partial = interrupt(inert, job, tmp_path, 7)
    arrived = bytearray(partial.read_bytes())
    whole = [at for at in range(0, 1000, 100) if arrived[at : at + 100] == WEIGHTS[at : at + 100]]
    arrived[whole[0]] ^= 1
    partial.write_bytes(arrived)
    assert fetched(job, tmp_path) == {"model/weights": WEIGHTS}
    ranges = [call for call in inert.made("s3:GetObject") if call.path.endswith("/weights")]
    assert len(ranges) == 10 - len(whole) + 1 < 10


def test_a_connection_that_breaks_within_a_part_is_taken_up_where_it_broke(stored, tmp_path, monkeypatch):
    read, broken = StreamingBody.read, []

    def breaks_after_sixty_bytes(body, size=None):
        if size is None:
            return read(body)
        if not body.tell():
            return read(body, 60)
        if rest := read(body, size):
            broken.append(rest)
            raise ResponseStreamingError(error="reset by peer")
        return rest

    monkeypatch.setattr(StreamingBody, "read", breaks_after_sixty_bytes)
    assert fetched(stored[0], tmp_path) == {"model/weights": WEIGHTS}
    assert len(broken) == 10


def test_parts_of_a_file_that_was_replaced_are_never_mixed_in(inert, stored, tmp_path):
    job, store = stored
    interrupt(inert, job, tmp_path, 7)
    listed = job.plain_files("model")
    store("model/weights", WEIGHTS[::-1])
    with pytest.raises(LaunchError, match="weights was replaced during the download"):
        download(listed, tmp_path / "model")
    assert fetched(job, tmp_path) == {"model/weights": WEIGHTS[::-1]}


def test_nothing_lands_outside_the_folder_and_the_output_may_still_be_an_archive(stored, tmp_path, caplog):
    job, store = stored
    store("model/../outside", b"1")
    store("model/linked/inner", b"2")
    store("output.tar.gz", write_archive(tmp_path / "output.tar.gz", {"notes": b"3"}).read_bytes())
    (tmp_path / "out/model").mkdir(parents=True)
    (tmp_path / "out/model/linked").symlink_to(tmp_path)
    assert fetched(job, tmp_path / "out") == {
        "model/weights": WEIGHTS,
        "model/linked/inner": b"2",
        "output/notes": b"3",
    }
    assert "../outside" in caplog.text and not (tmp_path / "inner").exists()


def test_two_fetches_do_not_share_a_folder(inert, stored, tmp_path):
    job, _ = stored
    with interrupt(inert, job, tmp_path, 1).with_name("parts").open() as journal:
        fcntl.flock(journal, fcntl.LOCK_EX)
        with pytest.raises(LaunchError, match="another fetch is writing"):
            job.fetch(tmp_path)


def test_the_key_and_the_request_may_not_disagree(tmp_path):
    path = plain_project(tmp_path, "", "compress_output: false")
    with pytest.raises(SpecError, match="contradicts compress_output"):
        load(path, ["aws.request.OutputDataConfig.CompressionType=GZIP"])
