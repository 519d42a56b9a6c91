import math
import tracemalloc

from launcher.jobs.curves import Curve, Curves
from launcher.jobs.logs import LogLine
from launcher.jobs.status import Phase, Status
from launcher.jobs.timeline import attempts


def read(*attempts, regexes=None):
    curves = Curves()
    curves.start_job(regexes or {})
    for texts in attempts:
        curves.start_attempt()
        for text in texts:
            curves.add(LogLine(0, "algo-1", text))
    return {name: [(point.step, point.value) for point in curve] for name, curve in curves.by_name.items()}


def test_steps_replayed_after_an_interruption_count_once_with_their_later_value():
    first = [f"[rank 0] metrics: step={step} loss=1" for step in (1, 2, 3, 4)]
    second = [f"[rank 0] metrics: step={step} loss=2" for step in (3, 4, 5)]
    assert read(first, second) == {"loss": [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]}


def test_a_regex_metric_that_every_rank_prints_counts_once():
    texts = [f"[rank {rank}] Step {step}: loss={step / 10}, lr=1" for step in (10, 20) for rank in (0, 1)]
    assert read(texts, texts[2:], regexes={"loss": r"loss=(\S+)"}) == {"loss": [(10, 1.0), (20, 2.0)]}


def test_without_steps_points_are_numbered_and_words_are_passed_over():
    assert read(["acc=0.5", "acc=n/a"], ["acc=0.7"], regexes={"acc": r"acc=(\S+)"}) == {"acc": [(0, 0.5), (1, 0.7)]}


def test_thinning_keeps_a_spike_and_both_ends_in_bounded_memory():
    curve = Curve()
    for step in range(300_000):
        curve.append(step, 0, {123_457: 99.0, 5: math.nan}.get(step, 1.0))
    tracemalloc.start()
    points = curve.thinned(100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(points) <= 102 and peak < 4_000_000
    assert {(0, 1), (123_457, 99), (299_999, 1)} <= {(point.step, point.value) for point in points}


def test_billed_time_is_split_into_start_up_training_saving_and_redone_work():
    phases = {0: "Starting", 100: "Downloading", 110: "Training", 200: "Interrupted", 201: "Starting"}
    phases |= {300: "Downloading", 310: "Training", 400: "Uploading", 405: "Completed"}
    status = Status("job", "sagemaker", "Completed", phases=[Phase(name, at) for at, name in phases.items()])
    events = [
        (120, {"event": "loop", "step": 0}),
        (150, {"event": "checkpoint", "step": 30, "pause": 2}),
        # Taken, but not stored before the hosts went.
        (190, {"event": "checkpoint", "step": 70, "pause": 2}),
        (330, {"event": "loop", "step": 30}),
        (380, {"event": "checkpoint", "step": 80, "pause": 3}),
    ]
    parts = [(each.startup, each.training, each.saving, each.redone) for each in attempts(status, events)]
    assert parts == [(20, 28, 2, 50), (30, 67, 8, 0)]
