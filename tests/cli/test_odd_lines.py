"""A script can print anything, and the commands that read its log must still work."""

import json
import re
from dataclasses import asdict
from types import SimpleNamespace

import pytest

from launcher.aws.account import Account
from launcher.cli import watch
from launcher.contract.events import AttemptEvent, CheckpointEvent, Failure, LoopEvent, ProgressEvent, format_event
from launcher.jobs.logs import LogLine, readable
from launcher.workflows.find import find_run
from tests.support.cloud import foreign_job
from tests.support.command import launch, launch_json
from tests.support.local_runs import plain_project, run

EVENTS = {
    "attempt": AttemptEvent("algo-1", 1, 1, 0),
    "failure": Failure("algo-1", "quoted from another log", time=0),
    "loop": LoopEvent(0, 8, 8, 1, False),
    "checkpoint": CheckpointEvent(4, 0.1),
    "progress": ProgressEvent(4, 8, 1, 1, 0),
}
ODD_VALUES = (None, "text", "\ud800", [], {}, True, -1, 10**400, 1e308, float("nan"), 5e-324)
LINES = [
    *(
        "@launch/1 " + json.dumps({"event": name, **asdict(event), key: value})
        for name, event in EVENTS.items()
        for key in ("event", *asdict(event))
        for value in ODD_VALUES
    ),
    "@launch/1 " + "[" * 50_000,
    "@launch/1 " + '{"event":' * 5000,
    '@launch/1 {"event":"parked"}',
    *(f"metrics: step={step} odd_step=1" for step in ("1e300", "nan", "inf", "-5", "x", "9" * 5000, "9e18")),
    *(f"metrics: step={step} wide={value}" for step, value in enumerate(("1.7e308", "-1.7e308", "nan", "1e999"))),
    *(f"metrics: step={step} narrow={value}" for step, value in enumerate(("5e-324", "0"))),
    "metrics: never_finite=nan",
    "metrics: = =1 a= step=",
]
# Where no supervisor labels the lines, a script's own text begins them.
UNLABELLED = [
    f"[rank {'9' * 5000}] metrics: a=1 \x1b[0m",
    f"[rank{'9' * 5000}]: text",
    "Traceback (most recent call last):",
    f'  File "train.py", line {"9" * 5000}',
    "ValueError: the real one",
]


@pytest.mark.job
def test_no_line_ends_a_local_job_or_a_command_that_reads_it(tmp_path):
    script = f"print(*{LINES!r}, sep='\\n')\nraise ValueError('the real one')"
    name = run(plain_project(tmp_path, script)).name
    assert launch_json("why", name)["message"] == "ValueError: the real one"
    assert "wide" in launch_json("status", name)["metrics"]
    assert [point["step"] for point in launch_json("metrics", name)["metrics"]["odd_step"]] == [-5, 9 * 10**18]
    launch("metrics", name)
    launch("metrics", name, "--tensorboard", tmp_path / "board")
    launch("report", name, "-o", tmp_path / "report.html")
    assert not re.search(r'="[^"]*\b(nan|inf)\b', (tmp_path / "report.html").read_text())


@pytest.mark.parametrize("lines", [LINES, UNLABELLED], ids=["events", "labels"])
def test_no_line_of_a_job_without_launchs_supervisor_ends_a_command(inert, tmp_path, lines):
    job = foreign_job(inert, f"odd-{len(lines)}")
    for line in lines:
        inert.logs.write(f"{job.name}/algo-1-1", line)
    job.end("Failed", "AlgorithmError: ")
    launch("why", job.name)
    launch("logs", job.name)
    launch("report", job.name, "-o", tmp_path / "report.html")


def test_a_pace_too_slow_for_an_eta_is_watched_without_one(inert, capsys, monkeypatch):
    job = foreign_job(inert, "odd-pace")
    job.wait_for_phase("Training")
    inert.logs.write("odd-pace/algo-1-1", format_event(ProgressEvent(4, 8, 1, 5e-324, 0)))
    monkeypatch.setattr(watch, "time", SimpleNamespace(sleep=lambda _: job.end()))
    watch.watch_job(find_run(job.name, Account()).job)
    shown = capsys.readouterr().err
    assert "4 of 8" in shown and "ETA" not in shown


@pytest.mark.parametrize(
    ("before", "shown"),
    [
        ("[rank 0] took step 115.", "[rank 0] took step 115."),
        ("[rank 0] \x1b[31mred", "[rank 0] red"),
        ("[launch] ", None),
        ("[1,mpirank:0,algo-1]<stdout>:", None),
        ("", None),
        ("[rank 0] ", None),
        ("[rank 0] \r 40%|####  |", None),
    ],
)
def test_an_event_hides_none_of_the_scripts_line_that_it_came_into(before, shown):
    line = readable(LogLine(0, "algo-1", before + '@launch/1 {"event":"checkpoint"}'))
    assert (line and line.text) == shown
