"""What only containers have: a network, an image, and files of another owner."""

import json
import logging
import os

import pytest

from launcher.backends.local.folder import JobFolder
from launcher.errors import ServiceError, SpecError, UsageError
from launcher.packaging.docker import docker
from launcher.packaging.image import remove_image, stale_images
from launcher.workflows.start import rerun
from tests.support.command import launch, launch_json
from tests.support.docker import small_image
from tests.support.local_runs import here, launching, log_of, plain_project, printed, run

pytestmark = pytest.mark.docker

LOOKS_AT_THE_CONTAINER = """
    import json, os, pathlib, shutil, socket
    host = socket.gethostname()
    # As runtime.init() would. Without it, direct sync fails the job as soon as one host has finished.
    pathlib.Path(os.environ["LAUNCH_SIGNAL_DIR"], "runtime").touch()
    store = json.load(open("/opt/ml/input/data/launch-job/job.json"))["settings"]["checkpoints"]["uri"]
    for folder in ("/opt/ml/model", store.removeprefix("file://")):
        path = pathlib.Path(folder, host)
        path.touch(0o600)
        os.chown(path, 4321, 4321)
    print(json.dumps({
        "host": host,
        "addresses": len({socket.gethostbyname(name) for name in ("algo-1", "algo-2")}),
        "shared_memory": shutil.disk_usage("/dev/shm").total > 2**28,
        "key": os.environ.get("AWS_SECRET_ACCESS_KEY"),
    }))
"""


@pytest.fixture
def small(monkeypatch):
    monkeypatch.setenv("LAUNCH_BASE_IMAGE", small_image())


def test_hosts_meet_by_name_and_their_files_end_up_the_users_own(small, tmp_path, monkeypatch, caplog):
    owner = os.getuid()
    # Root needs no files handed over, and the tests may run as root.
    monkeypatch.setattr(os, "getuid", lambda: 1000)
    spec = plain_project(tmp_path, LOOKS_AT_THE_CONTAINER, "checkpoints: {sync: direct}", hosts=2)
    (tmp_path / "unused.py").write_text("from launcher import runtime\nruntime.init().loop([])")
    (tmp_path / "train.py").write_text((tmp_path / "train.py").read_text() + "if not host:\n    import unused\n")

    with caplog.at_level(logging.INFO):
        job = run(spec, engine="auto")

    assert job.status().status == "Completed", log_of(job)
    seen = json.loads(next(job.logs(rank=1)).text.partition("] ")[2])
    assert seen == {"host": "algo-2", "addresses": 2, "shared_memory": True, "key": None}
    assert [path.stat().st_uid for path in (JobFolder(job.name).root / "checkpoints").iterdir()] == [owner, owner]
    assert "docker engine" in caplog.text
    assert "--exact-image runs the one that SageMaker runs" in caplog.text


def test_a_rank_that_the_kernel_kills_for_memory_is_diagnosed(small, tmp_path):
    script = """
        import os, time
        print("ready", flush=True)
        while not os.path.exists("/opt/ml/output/data/go"):
            time.sleep(0.05)
        hoard = [b"x" * 2**24 for _ in range(64)]
    """
    with launching("local", plain_project(tmp_path, script), "--engine", "docker") as (process, job):
        printed(job, "ready")
        container = f"launch-{job.name}-algo-1"
        try:
            docker("update", "--memory=200m", "--memory-swap=200m", container)
        except ServiceError as error:
            pytest.xfail(f"this engine cannot limit memory: {error}")
        docker("exec", container, "touch", "/opt/ml/output/data/go")
        assert process.wait() == 1
    assert launch_json("why", job.name)["kind"] == "host-memory"


def test_an_image_is_built_again_only_when_it_changes(small, tmp_path, caplog):
    script = "import os; print(open('/built').read(), os.environ['AWS_SECRET_ACCESS_KEY'])"
    spec = plain_project(tmp_path, script, "image: {dockerfile: Dockerfile}\nhyperparameters: {weights: s3://b/k}")
    mark = os.urandom(4).hex()

    def image_after(step):
        (tmp_path / "Dockerfile").write_text(f"ARG BASE_IMAGE\nFROM $BASE_IMAGE\n{step}\n")
        caplog.clear()
        with caplog.at_level(logging.INFO):
            job = run(spec, engine="docker")
        return job.record.image, f"from {tmp_path}" in caplog.text, next(job.logs(rank=0)).text

    first = image_after(f"RUN printf {mark} > /built")
    again = image_after(f"RUN printf {mark} > /built")
    (tmp_path / "note").write_text("copied")
    changed = image_after("COPY note /built")

    assert first[1:] == (True, f"[rank 0] {mark} testing")
    assert again == (first[0], False, first[2])
    assert changed[1:] == (True, "[rank 0] copied testing")
    assert {first[0], changed[0]} <= {image.tag for image in stale_images()}
    remove_image(first[0])
    remove_image(changed[0])
    assert not docker("images", "--quiet", first[0])


@pytest.mark.job
def test_a_rerun_takes_the_jobs_image_and_not_the_dockerfile_as_it_is_now(small, tmp_path):
    spec = plain_project(tmp_path, "print(open('/built').read())", "image: {dockerfile: Dockerfile}")
    dockerfile, mark = tmp_path / "Dockerfile", os.urandom(4).hex()
    dockerfile.write_text(f"FROM {small_image()}\nRUN printf {mark} > /built\n")
    job = run(spec, engine="docker")
    assert "would free up to" in launch("clean", "--older-than", "0", "--dry-run").stderr

    def printed_by_a_rerun():
        again = rerun(here(engine="docker"), job)
        return again.record.image, next(again.logs(rank=0)).text

    dockerfile.unlink()
    assert printed_by_a_rerun() == (job.record.image, f"[rank 0] {mark}")

    dockerfile.write_text(f"FROM {small_image()}\nRUN printf {mark}-edited > /built\n")
    assert printed_by_a_rerun() == (job.record.image, f"[rank 0] {mark}")

    remove_image(job.record.image)
    image, line = printed_by_a_rerun()
    remove_image(image)
    assert line == f"[rank 0] {mark}-edited"


def test_what_is_wrong_with_an_image_is_said(small, tmp_path):
    spec = plain_project(tmp_path, "")
    (tmp_path / "Dockerfile").write_text(f"FROM {small_image()}\nRUN echo no such tool; exit 7\n")
    with pytest.raises(ServiceError, match="docker build failed"):
        run(spec, f"image.dockerfile={tmp_path}/Dockerfile", engine="docker")
    with pytest.raises(SpecError, match=r"image\.base: Dockerfile must take it"):
        run(spec, f"image.dockerfile={tmp_path}/Dockerfile", f"image.base={small_image()}", engine="docker")
    with pytest.raises(UsageError, match="has no such command"):
        run(spec, "supervisor=toolkit", engine="docker")


def test_exact_image_runs_the_specs_own_uri(tmp_path):
    job = run(plain_project(tmp_path, "", f"image: {{uri: '{small_image()}'}}"), engine="docker", exact_image=True)
    assert (job.status().status, job.record.image) == ("Completed", small_image())
