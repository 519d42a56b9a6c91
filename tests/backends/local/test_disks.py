"""A disk that fills up or cannot be written, and faults in the cluster itself."""

import json
import os
import shlex
import sys
import textwrap

import pytest

from launcher.analysis.diagnosis import diagnose
from launcher.backends.local.folder import JobFolder
from launcher.backends.local.job import LocalJob, local_names
from launcher.errors import LaunchError
from launcher.workflows.start import resume
from tests.support.disks import in_own_mounts, on_small_home
from tests.support.local_runs import here, log_of, plain_project, run

pytestmark = pytest.mark.job

IN_CHECKPOINTS = 'args: ["${checkpoint_dir}"]'
SAVES_7_MB = """
    import os, pathlib, sys, time
    pathlib.Path(sys.argv[1], "weights.bin").write_bytes(os.urandom(7 * 2**20))
"""


def test_a_checkpoint_that_fits_only_once_is_stored_all_the_same(tmp_path, launch_home):
    waits = f"""
    while "Trying again" not in open({str(tmp_path / "said")!r}).read():
        time.sleep(0.05)
    """
    plain_project(tmp_path / "job", SAVES_7_MB + waits, IN_CHECKPOINTS + "\nresources: {max_run: 2m}")
    on_small_home(
        'launch local job/job.yaml --engine process >said 2>&1; cp "$LAUNCH_HOME"/jobs/*/checkpoints/weights.bin .',
        tmp_path,
    )
    said = (tmp_path / "said").read_text()
    assert f"No space left on device. They are still in {launch_home}/jobs/" in said
    assert "Completed" in said
    assert (tmp_path / "weights.bin").stat().st_size == 7 * 2**20


def test_a_model_that_cannot_be_packed_is_kept_and_can_be_fetched(tmp_path, launch_home):
    plain_project(tmp_path / "job", SAVES_7_MB, 'args: ["${model_dir}"]')
    said = on_small_home("launch local job/job.yaml --engine process || true\nlaunch fetch last -o out", tmp_path)
    assert f"No space left on device. They are still in {launch_home}/jobs/" in said
    assert (tmp_path / "out/model/weights.bin").stat().st_size == 7 * 2**20


def test_a_model_whose_link_cannot_be_copied_does_not_read_completed(tmp_path):
    (tmp_path / "cached").write_bytes(bytes(13 * 2**20))
    script = f"import os\nos.symlink({str(tmp_path / 'cached')!r}, os.environ['SM_MODEL_DIR'] + '/weights.bin')"
    plain_project(tmp_path / "job", script)
    on_small_home("launch local job/job.yaml --engine process || true\nlaunch why last --json >why || true", tmp_path)
    why = json.loads((tmp_path / "why").read_text())
    assert (why["status"], why["kind"]) == ("Failed", "disk")
    assert why["message"].startswith("weights.bin in the model folder is a link")


def test_a_log_that_fills_the_disk_is_named_and_the_advice_works(tmp_path):
    script = """
        import os, pathlib, sys
        saved = pathlib.Path(sys.argv[1], "saved")
        if saved.exists():
            sys.exit(print("resumed"))
        saved.write_text("1")
        while True:
            print("x" * 10000)
    """
    plain_project(tmp_path / "job", script, IN_CHECKPOINTS)
    commands = """
        launch local job/job.yaml --engine process >/dev/null || true
        launch why last --json >why || true
        rm "$LAUNCH_HOME"/jobs/*/log.tsv
        launch status last --json >status || true
        launch resume last
    """
    said = on_small_home(commands, tmp_path, megabytes=4)
    why = json.loads((tmp_path / "why").read_text())
    assert why["kind"] == "disk"
    assert "/log.tsv (" in why["message"] and "No space left on device" in why["message"]
    assert "delete it: `launch resume`" in why["message"] and "launch clean" in why["advice"]
    assert json.loads((tmp_path / "status").read_text())["status"] == "Failed"
    assert "] resumed" in said and "Traceback" not in said


def test_checkpoints_that_cannot_be_stored_are_kept_and_their_place_is_named(tmp_path):
    script = """
        import os, pathlib, sys
        folder = pathlib.Path(sys.argv[1])
        (folder.parents[3] / "checkpoints/last/in-the-way").mkdir(parents=True)
        (folder / "last").write_text("the only copy")
    """
    with pytest.raises(LaunchError, match="cannot copy the checkpoints"):
        run(plain_project(tmp_path, script, IN_CHECKPOINTS))
    job = LocalJob(*local_names())
    place = JobFolder(job.name).hosts / "algo-1/checkpoints"
    assert job.status().status == "Failed"
    assert f"They are still in {place}." in job.status().failure_reason
    assert (place / "last").read_text() == "the only copy"


def test_folders_that_cannot_be_read_are_not_taken_for_empty_ones(tmp_path):
    script = """
        import pathlib, sys
        for folder in map(pathlib.Path, sys.argv[1:]):
            (folder / "locked").mkdir()
            (folder / "locked/weights").touch()
            (folder / "locked").chmod(0)
    """
    plain_project(tmp_path / "job", script, 'args: ["${checkpoint_dir}", "${model_dir}"]')
    # In a user namespace with no mapping, root has no more rights than any owner.
    commands = """
        launch() { unshare --user "$PYTHON" -m launcher "$@"; }
        launch local job/job.yaml --engine process || launch status last --json >status || true
    """
    in_own_mounts(f"PYTHON={shlex.quote(sys.executable)}\n{commands}", tmp_path)
    reason = json.loads((tmp_path / "status").read_text())["failure_reason"]
    assert "checkpoints/locked'. They are still in" in reason and "model/locked'. They are still in" in reason


def test_an_exception_in_the_cluster_is_a_failure_with_its_cause(tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(plain_project(tmp_path, "import time; time.sleep(600)"), on_line=lambda line: 1 / 0)
    found = diagnose(LocalJob(*local_names()))
    assert (found.status, found.message) == ("Failed", "launch itself failed: ZeroDivisionError: division by zero")


def test_a_job_on_a_read_only_disk_with_a_crashs_nul_bytes_in_its_log_can_be_read(tmp_path):
    script = "import os\nprint('first')\nprint('second')\nopen(os.environ['SM_MODEL_DIR'] + '/w', 'w')"
    folder = JobFolder(run(plain_project(tmp_path / "job", script)).name)
    rows = folder.log.read_bytes().splitlines(keepends=True)
    folder.log.write_bytes(b"\0\0\0".join([b"\0\0\xff of a line\n", *rows, b""]))
    commands = """
        mount --bind -o ro "$LAUNCH_HOME" "$LAUNCH_HOME"
        if touch "$LAUNCH_HOME/written"; then exit 1; fi
        launch logs last --follow >log
        launch status last
        launch why last
        launch list --local
        launch plan job/job.yaml
        launch fetch last -o out
    """
    said = in_own_mounts(textwrap.dedent(commands), tmp_path)
    assert "] first\n" in (tmp_path / "log").read_text() and "] second\n" in (tmp_path / "log").read_text()
    assert f"{folder.log} has damaged lines" in said
    assert os.listdir(tmp_path / "out/model") == ["w"]


def test_a_resume_does_not_run_a_bundle_that_was_cut_short(tmp_path, launch_home):
    spec = plain_project(tmp_path, "print('whole')")
    job = run(spec)
    [bundle] = launch_home.glob("bundles/*/*.tar.gz")
    os.truncate(bundle, 1000)
    with pytest.raises(LaunchError, match=r"code of .* which is damaged"):
        resume(here(), job)
    assert "] whole" in log_of(run(spec))
