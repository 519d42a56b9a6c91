"""The commands that take a JOB, on two finished local jobs."""

import csv
import io
import os
import re
import subprocess
from html.parser import HTMLParser
from unittest.mock import patch

import pytest

from launcher import find_job
from launcher.errors import NoSuchJob, UsageError
from launcher.packaging.bundle import pack
from launcher.workflows.prepare import load
from tests.support.command import LAUNCH, child_process, launch, launch_json
from tests.support.local_runs import launching, plain_project, printed, run

pytestmark = pytest.mark.job

SCRIPT = r"""
    import json, os
    rate = json.loads(os.environ["SM_HPS"])["rate"]
    for step in range(1, 2001):
        print(f"step {step} loss={rate / step} score={step}")
    print("\x1b]0;title\x07[red]plain\x1b[0m, 10%\r100%")
    open(os.environ["SM_MODEL_DIR"] + "/weights", "w").write(str(rate))
"""
SPEC = r"""
    hyperparameters: {rate: 1, same: 5}
    metrics: {loss: 'loss=(\S+)', '=cmd|<script>': 'score=(\d+)'}
"""


@pytest.fixture(scope="module")
def two_jobs(tmp_path_factory):
    home, spec = tmp_path_factory.mktemp("home"), plain_project(tmp_path_factory.mktemp("project"), SCRIPT, SPEC)
    with patch.dict(os.environ, LAUNCH_HOME=str(home)):
        names = [run(spec, "name=run-one").name, run(spec, "name=run-two", "hyperparameters.rate=4", "env.A=<b>").name]
    return home, names


@pytest.fixture
def jobs(two_jobs, monkeypatch):
    monkeypatch.setenv("LAUNCH_HOME", str(two_jobs[0]))
    return two_jobs[1]


def test_a_job_is_found_by_a_unique_prefix_or_as_last(jobs):
    assert [find_job(name).name for name in ("run-o", "last")] == jobs
    with pytest.raises(UsageError, match="several jobs"):
        find_job("run-")
    with pytest.raises(NoSuchJob):
        find_job("../jobs")


def test_someone_without_aws_still_lists_and_gets_exit_5(jobs, monkeypatch):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert [job["name"] for job in launch_json("list")] == jobs[::-1]
    assert "no local job is named nope" in launch("status", "nope", expect=5).stderr
    for typed, meant in (("lats", "last"), (jobs[0].replace("one", "oen"), jobs[0])):
        with pytest.raises(NoSuchJob, match=f"Did you mean {meant}"):
            find_job(typed)


def test_status_wait_and_fetch(jobs, tmp_path):
    status = launch_json("wait", "last")
    assert (status["status"], status["metrics"]["loss"], status["interruptions"]) == ("Completed", 0.002, 0)
    launch("fetch", "last", "-o", tmp_path / "out")
    assert (tmp_path / "out/model/weights").read_text() == "4"


def test_results_that_are_put_beside_the_code_do_not_ship(jobs, tmp_path):
    spec = plain_project(tmp_path, "")
    before = pack(load(spec)).code.sha256
    launch("fetch", "last", cwd=tmp_path)
    launch("metrics", "last", "--tensorboard", "runs", cwd=tmp_path)
    assert pack(load(spec)).code.sha256 == before
    included = pack(load(spec, [f"include=[{jobs[1]}/model]"]))
    assert f"{jobs[1]}/model/weights" in [file.name for file in included.own_files]
    launch("fetch", "last", "-o", tmp_path)
    assert not (tmp_path / ".launchignore").exists()


def test_why_points_to_the_spec_when_the_script_refuses_its_arguments(tmp_path):
    run(plain_project(tmp_path, "import argparse\nargparse.ArgumentParser().parse_args()", "hyperparameters: {lrr: 1}"))
    assert "Mend `hyperparameters` (this job's: lrr)" in launch_json("why", "last")["advice"]


def test_logs_are_filtered_folded_and_harmless(jobs):
    assert launch("logs", "last", "--grep", "step 1", "--tail", 2, "--rank", 0).stdout.splitlines() == [
        f"algo-1 [rank 0] step {step} loss={4 / step} score={step}" for step in (1998, 1999)
    ]
    texts = [line.text for line in find_job("last").logs()]
    assert "[rank 0] 100%" in texts and not any("\x1b" in text or "@launch" in text for text in texts)
    assert "no log lines that match" in launch("logs", "last", "--host", "algo-9").stderr


def test_logs_piped_into_head_is_quiet(jobs):
    with child_process([*LAUNCH, "logs", "last"], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_metrics_as_a_plot_csv_json_and_tensorboard(jobs, tmp_path):
    plotted = launch("metrics", "last", "--metric", "loss").stdout
    assert plotted.startswith("loss: 0.002 at step 2,000 (2,000 points)") and re.search("[\u2801-\u28ff]", plotted)
    rows = list(csv.DictReader(io.StringIO(launch("metrics", "last", "--csv").stdout)))
    assert (len(rows), {row["metric"] for row in rows}) == (4000, {"loss", "'=cmd|<script>"})
    points = launch_json("metrics", "last", "--metric", "loss", "--tensorboard", tmp_path)["metrics"]["loss"]
    assert [(point["step"], point["value"]) for point in points[:2]] == [(1, 4.0), (2, 2.0)]
    (events,) = tmp_path.glob("*/events.out.tfevents.*")
    assert events.read_bytes().count(b"\x04loss") == 2000


def test_compare_shows_only_what_differs(jobs):
    assert launch_json("compare", *jobs)["differences"] == {
        "name": ["run-one", "run-two"],
        "hyperparameters.rate": [1, 4],
        "env.A": [None, "<b>"],
    }
    assert re.search(r"^loss +0.0005 +0.002$", launch("compare", *jobs).stdout, re.MULTILINE)


def test_the_report_is_one_page_in_which_names_stay_text(jobs, tmp_path):
    launch("report", *jobs, "-o", tmp_path / "report.html")
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    parser.feed((tmp_path / "report.html").read_text())
    assert not {"script", "b"} & {tag for tag, _ in tags}
    assert not {"src", "href"} & {name for _, attributes in tags for name, _ in attributes}
    assert {"=cmd|<script>", "<b>", "attempt 1", "500", "1,000", "1,500"} <= set(texts)
    assert [tag for tag, _ in tags].count("polyline") == 4


def test_a_job_with_no_metrics_gets_a_plain_answer(tmp_path):
    run(plain_project(tmp_path, ""))
    assert "has logged no metrics" in launch("metrics", "last").stderr
    launch("report", "last", "-o", tmp_path / "report.html")
    assert "No metrics were logged" in (tmp_path / "report.html").read_text()


def test_watch_shows_progress_until_the_job_is_stopped(tmp_path):
    script = """
        import time
        from launcher.contract.events import ProgressEvent, format_event
        facts = dict(samples_per_second=640, steps_per_second=10, data_wait=0.25, gpu=0.9)
        print(format_event(ProgressEvent(step=400, total=1000, **facts)), "\\nready", flush=True)
        time.sleep(9999)
    """
    with launching("local", plain_project(tmp_path, script), "--engine", "process") as (_, job):
        printed(job, "ready")
        with child_process([*LAUNCH, "status", job.name, "--watch"], stderr=subprocess.PIPE, text=True) as watch:
            screen = " ".join("".join(iter(watch.stderr.readline, "\n")).split())
            launch("stop", job.name)
            watch.communicate()
    assert (
        "step 400 of 1,000 (40%) throughput 640.0 samples/s, 10 steps/s ETA 1m waiting for data 25% GPU use 90%"
        in screen
    )
    assert (watch.returncode, job.status().status) == (0, "Stopped")


def test_clean_shows_first_and_spares_what_is_recent_or_running(tmp_path, launch_home):
    old = run(plain_project(tmp_path / "old", "")).name
    with launching(
        "local",
        plain_project(tmp_path / "new", "print('ready', flush=True)\nimport time\ntime.sleep(9999)"),
        "--engine",
        "process",
    ) as (_, running):
        printed(running, "ready")
        without_docker = os.environ | {"PATH": ""}
        assert launch_json("clean", "--yes", env=without_docker)["items"] == []
        shown = launch("clean", "--older-than", "0", env=without_docker, stdin=subprocess.DEVNULL)
        assert old in shown.stdout and (launch_home / "jobs" / old).exists()
        removed = launch_json("clean", "--older-than", "0", "--yes", env=without_docker)["items"]
        assert [item["kind"] for item in removed] == ["job", "bundle"]
        assert os.listdir(launch_home / "jobs") == [running.name]
        assert os.listdir(launch_home / "bundles") == [running.record.code.sha256]
