"""Odd terminals and odd numbers."""

import os
import subprocess
from unittest.mock import patch

import pytest

from launcher import find_job
from launcher.errors import SpecError, UsageError
from launcher.workflows.prepare import load
from tests.support.cloud import foreign_job
from tests.support.command import LAUNCH, launch, launch_json, write_project
from tests.support.local_runs import plain_project

SCRIPT = "print('50%|██|')\nprint('metrics: step=1 größe=2')\nprint('metrics: step=2 größe=1')"


@pytest.fixture(scope="module")
def in_ascii(tmp_path_factory):
    home, spec = tmp_path_factory.mktemp("home"), plain_project(tmp_path_factory.mktemp("project"), SCRIPT)
    with patch.dict(os.environ, LAUNCH_HOME=str(home), PYTHONIOENCODING="ascii"):
        return home, launch("local", spec, "--engine", "process", expect=None)


@pytest.fixture
def done(in_ascii, monkeypatch):
    monkeypatch.setenv("LAUNCH_HOME", str(in_ascii[0]))
    return in_ascii[1]


@pytest.mark.job
def test_a_stdout_that_is_not_utf8_shows_what_it_can_and_the_log_keeps_all(done, monkeypatch):
    assert done.returncode == 0 and "50%|??|" in done.stdout
    assert "50%|██|" in launch("logs", "last").stdout
    monkeypatch.setenv("PYTHONIOENCODING", "latin-1")
    for command, shown in (("logs", "50%|??|"), ("metrics", "größe: 1 at step 2")):
        assert shown in launch(command, "last", encoding="latin-1").stdout


@pytest.mark.job
@pytest.mark.parametrize(
    ("command", "code"), [("wait last", 0), ("status last --json", 0), ("metrics last --csv", 0), ("status no.job", 5)]
)
def test_a_closed_pipe_does_not_change_the_exit_code(done, command, code):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        assert subprocess.run([*LAUNCH, *command.split()], stdout=pipe, stderr=pipe).returncode == code


@pytest.mark.job
@pytest.mark.parametrize("pattern", ["a{99999999999}", "(" * 3000 + ")" * 3000, "(?a)(?u)x"], ids=range(3))
def test_a_pattern_that_cannot_be_compiled_is_refused(done, tmp_path, pattern):
    with pytest.raises(UsageError, match="--grep: not a regular expression"):
        list(find_job("last").logs(grep=pattern))
    with pytest.raises(SpecError, match=r"metrics\.a: not a regular expression"):
        load(write_project(tmp_path), [f"metrics.a='{pattern}'"])


def test_such_a_pattern_in_another_tools_job_is_passed_over(inert):
    metrics = [{"Name": "a", "Regex": "(a{99999999999})"}]
    algorithm = {"TrainingImage": "image", "TrainingInputMode": "File", "MetricDefinitions": metrics}
    assert find_job(foreign_job(inert, "odd-pattern", AlgorithmSpecification=algorithm).name).status().metrics == {}


def test_huge_options_work_or_are_refused(inert):
    name = foreign_job(inert, "huge-options").name
    assert name in [job["name"] for job in launch_json("list", "--limit", "9" * 20)]
    assert "--since" in launch("logs", name, "--since", "9" * 305 + "s", expect=2).stderr


@pytest.mark.parametrize(
    "setting",
    [
        "resources.max_run=1.7e308",
        "resources.max_cost=1.7e308",
        "resources.hourly_price=5e-324",
        "scaling.base_lr=1.7e308",
        f"checkpoints.every={'9' * 400}d",
        f"resources.instance_count={'9' * 20}",
        f"resources.processes_per_host={'9' * 20}",
        f"resources.fallback=[{{instance_count: {'9' * 20}}}]",
    ],
    ids=lambda setting: setting.partition("=")[0],
)
def test_a_number_that_cannot_be_computed_with_is_refused_by_its_key(tmp_path, setting):
    spec = write_project(tmp_path, "entrypoint: train.py\nspot: true\nresources: {max_cost: 9, hourly_price: 1}")
    with pytest.raises(SpecError) as caught:
        load(spec, [setting])
    assert [problem.key.startswith(setting.partition("=")[0]) for problem in caught.value.problems] == [True]
