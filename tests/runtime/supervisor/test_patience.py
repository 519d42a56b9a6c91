import sys

import pytest

from launcher.contract.layout import SIGNAL_VARIABLE
from launcher.runtime import heartbeat
from launcher.runtime.heartbeat import HeartbeatFile
from launcher.runtime.supervisor.pace import StepPace
from launcher.runtime.supervisor.patience import Patience, Stage, allowance
from launcher.runtime.supervisor.probe import is_errand
from tests.support.hosts import Cluster


@pytest.mark.parametrize(
    ("stage", "step_seconds", "longest_pause", "stalls", "seconds", "reason"),
    [
        (Stage.STARTING, None, 0, 0, 900, "until the script's steps are known"),
        (Stage.STARTING, None, 500, 0, 1500, "came out of a pause of 500 s"),
        (Stage.STARTING, None, 0, 1, 1800, "has stalled before"),
        (Stage.STEPPING, 0.05, 3, 0, 90, "between steps, as a step takes 0.05 s"),
        (Stage.STEPPING, 60, 3, 0, 300, "a step takes 60 s"),
        (Stage.STEPPING, 3600, 3, 0, 1800, "a step takes"),
        (Stage.STEPPING, 0.05, 80, 0, 240, "came out of a pause of 80 s"),
        (Stage.STEPPING, 0.05, 1000, 0, 3000, "came out of a pause"),
        (Stage.STEPPING, 0.05, 3, 1, 180, "has stalled before"),
        (Stage.STEPPING, 0.05, 3, 5000, 1800, "has stalled before"),
        (Stage.ERRAND, 0.05, 0, 0, 900, "evaluates, saves or compiles"),
        (Stage.RETRYING, 0.05, 0, 1, 1800, "past its last stall"),
        (Stage.FINISHING, 0.05, 0, 0, 1800, "after the last step"),
    ],
)
def test_the_rule(stage, step_seconds, longest_pause, stalls, seconds, reason):
    found = allowance(stage, step_seconds, longest_pause, stalls)
    assert found.seconds == seconds
    assert reason in found.reason


def test_what_was_learned_outlasts_a_restart_and_a_stall_makes_it_patient(tmp_path, monkeypatch):
    monkeypatch.setenv(SIGNAL_VARIABLE, str(tmp_path))
    clock, patience, heart = [0.0], Patience(), HeartbeatFile(0)
    monkeypatch.setattr(heartbeat.time, "monotonic", lambda: clock[0])

    def allowed(step=None, after=1, on_errand=False):
        clock[0] += after
        if step is not None:
            heart.beat(step)
        pace.look()
        choice = patience.choose(pace, on_errand=on_errand)
        return choice.seconds, patience.is_news(choice)

    pace = StepPace(tmp_path)
    assert [allowed(), allowed(0), allowed(1, after=600), allowed(2)] == [(900, True), *[(900, False)] * 3]
    assert [allowed(3), allowed(on_errand=True), allowed(4)] == [(90, True), (900, True), (90, False)]
    patience.note_pause(70)
    assert allowed(9) == (210, True)

    patience.note_stall(pace.step)
    clock[0] += 1
    pace = StepPace(tmp_path)
    assert [allowed()[0], pace.step] == [1800, None]
    assert [allowed(step)[0] for step in (5, 9, 10, 11)] == [1800, 1800, 1800, 210]
    # As when the script leaves its loop by a `break`.
    heart = None
    assert allowed() == (1800, True)


@pytest.mark.parametrize(
    ("steps", "looks_after", "seconds"),
    [
        (range(12), (), 90),
        (range(12), (0,), 90),
        (range(12), (5,), 90),
        (range(400, 404), (), 90),
        (range(400, 403), (), 900),
        ([*range(12), 0, 1], (), 900),
    ],
)
def test_steps_between_two_looks_count_towards_the_warm_up(tmp_path, monkeypatch, steps, looks_after, seconds):
    monkeypatch.setenv(SIGNAL_VARIABLE, str(tmp_path))
    clock = [0.0]
    monkeypatch.setattr(heartbeat.time, "monotonic", lambda: clock[0])
    pace, heart = StepPace(tmp_path), HeartbeatFile(0)
    for step in steps:
        clock[0] += 0.05
        heart.beat(step)
        if step in looks_after:
            pace.look()
    pace.look()
    assert Patience().choose(pace, on_errand=False).seconds == seconds


@pytest.mark.parametrize(
    ("file", "function", "expected"),
    [
        ("train.py", "evaluate", True),
        ("train.py", "run_validation", True),
        ("/lib/torch/serialization.py", "save", True),
        ("/lib/torch/_inductor/compile_fx.py", "codegen", True),
        ("/lib/torch/_dynamo/eval_frame.py", "compile_wrapper", False),
        ("/lib/torch/utils/checkpoint.py", "checkpoint", False),
        ("train.py", "retrieval_loss", False),
    ],
)
def test_errands_are_told_from_the_parts_of_a_step(file, function, expected):
    assert is_errand(file, function) is expected


# The supervisor, with a shortest timeout that a test can wait for.
IMPATIENT = """#!{python}
import sys
from launcher.runtime.supervisor import patience
patience.SHORTEST_SECONDS = 3.0
code = sys.argv.pop(2)
del sys.argv[1]
exec(code)
"""
STEPS = """
    import os, time
    from launcher.runtime.heartbeat import HeartbeatFile
    def evaluate():
        time.sleep(6)
    time.sleep(4)
    heart = HeartbeatFile(0)
    for step in range(30):
        heart.beat(step)
        time.sleep(0.1)
        if step == 15 and os.environ["SM_CURRENT_HOST"] == "algo-2":
            evaluate()
    print("hangs now")
    time.sleep(999)
"""


@pytest.mark.job
def test_auto_sits_out_a_silent_start_and_one_hosts_evaluation_and_catches_the_hang(tmp_path):
    python = tmp_path / "python"
    python.write_text(IMPATIENT.format(python=sys.executable))
    python.chmod(0o755)
    job = Cluster(tmp_path, {"train.py": STEPS}, hosts=2, stall_auto=True, python=python).run(expect=1)
    assert job.output.count("] hangs now") == 2
    assert "auto allows 900 s without progress until the script's steps are known" in job[0].output
    assert "without progress between steps" in job[0].output
    for host in job.hosts:
        assert "stalled: no progress" in host.failure and "train.py:13" in host.failure
        assert "a longer, fixed time" in host.failure
