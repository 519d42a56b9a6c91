import pytest

from launcher.backends.local.folder import JobFolder
from launcher.workflows.clean import find_leftovers
from launcher.workflows.start import resume
from tests.support.local_runs import here, plain_project, run


@pytest.mark.job
def test_a_job_that_is_left_alone_keeps_its_runs_checkpoints_and_its_code(tmp_path, monkeypatch, caplog):
    resumed = resume(here(), run(plain_project(tmp_path, "")))
    JobFolder(resumed.name).state.write_text("{")
    monkeypatch.setenv("PATH", "")
    assert find_leftovers(0) == [] and "left alone" in caplog.text
