"""A resume that makes the run longer follows the longer curve. The script runs 4 steps in an epoch."""

import pytest

from tests.support.ranks import Run

pytestmark = pytest.mark.job

SET_UP = """
from torch.optim.lr_scheduler import *
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
total = options.epochs * job.steps_per_epoch(data)
schedule = {}
state = {{"model": model, "optimizer": optimizer, "schedule": schedule, "best": best}}
"""
CURVES = [
    "CosineAnnealingLR(optimizer, T_max=total)",
    "LinearLR(optimizer, 1.0, 0.0, total_iters=total)",
    "SequentialLR(optimizer, [LinearLR(optimizer, total_iters=2), CosineAnnealingLR(optimizer, total - 2)], [2])",
    "MultiStepLR(optimizer, [total // 2, 3 * total // 4])",
    "StepLR(optimizer, total // 2)",
    "ChainedScheduler([PolynomialLR(optimizer, total), ExponentialLR(optimizer, 0.9)])",
    "OneCycleLR(optimizer, 0.1, total)",
    "CosineAnnealingWarmRestarts(optimizer, total)",
    "LambdaLR(optimizer, lambda done: 1 - done / total)",
]
MOMENTUM = "job.log(momentum=optimizer.param_groups[0]['momentum'])"


def after(step, curve):
    return {at: value for at, value in curve.items() if at > step}


@pytest.mark.parametrize("curve", CURVES, ids=lambda curve: curve.partition("(")[0])
def test_a_finished_run_given_more_epochs_has_the_rates_of_a_run_that_was_always_so_long(tmp_path, curve):
    options = {"scheduler": "torch", "before": SET_UP.format(curve), "during": MOMENTUM}
    run, always = Run(tmp_path / "extended", **options), Run(tmp_path / "always", **options).start().finish()
    run.start(epochs=1).finish()
    extended, again = run.interrupt("term:7"), run.start().finish()

    for name in ("lr", "momentum"):
        assert extended.metric(name) | again.metric(name) == pytest.approx(after(4, always.metric(name)))
    assert "The LR follows the new curve" in extended.log and "The LR follows" not in again.log
    assert "Warning" not in extended.log


def test_a_curve_inside_an_object_of_the_scripts_is_followed_also_by_a_group_that_was_added(tmp_path):
    trainer = """
class Trainer:
    def state_dict(self):
        return {"sgd": optimizer.state_dict(), "schedule": schedule.state_dict()}
    def load_state_dict(self, saved):
        optimizer.load_state_dict(saved["sgd"]), schedule.load_state_dict(saved["schedule"])
del optimizer.param_groups[0]["params"][:2]
state = {"model": model, "trainer": Trainer(), "best": best}
"""
    during = """
if step.index == 2: optimizer.add_param_group({"params": net[0].parameters(), "lr": 0.01})
job.log(added=optimizer.param_groups[-1]["lr"])
"""
    options = {"scheduler": "torch", "before": SET_UP.format(CURVES[0]) + trainer, "during": during}
    run, always = Run(tmp_path / "extended", **options), Run(tmp_path / "always", **options).start().finish()
    run.start(epochs=1).finish()
    extended = run.start().finish()
    assert extended.metric("lr")[7] == pytest.approx(0.025)
    assert extended.metric("added") == pytest.approx(after(4, always.metric("added")))


@pytest.mark.parametrize("curve", [CURVES[0], CURVES[-1]], ids=["cosine", "lambda"])
def test_a_curve_over_all_steps_keeps_its_place_in_the_epochs_when_the_batch_changes(tmp_path, curve):
    run = Run(
        tmp_path, scheduler="torch", before=SET_UP.format(curve), epochs=2, scaling={"device_batch": 5, "base_lr": 0.05}
    )
    run.interrupt("term:8")
    rates = run.start(2).finish().metric("lr")
    assert list(rates) == [9, 10, 11, 12]
    assert rates[9] == pytest.approx(0.025) and rates[9] > rates[10] > rates[11] > rates[12] > 0


WARM_UP = """
warm_up = state["warm_up"] = LambdaLR(optimizer, lambda done: min(1, (done + 1) / 3))
class Both:
    def step(self):
        (warm_up if step.index < 2 else state["schedule"]).step()
schedule = Both()
"""


@pytest.mark.parametrize("curve", ["ExponentialLR(optimizer, 0.5)", CURVES[0]], ids=["unchanged", "longer"])
def test_a_warm_up_beside_another_scheduler_does_not_undo_it(tmp_path, curve):
    options = {"scheduler": "torch", "before": SET_UP.format(curve) + WARM_UP}
    run, always = Run(tmp_path / "extended", **options), Run(tmp_path / "always", **options).start().finish()
    run.start(epochs=1).finish()
    assert run.start().finish().metric("lr") == pytest.approx(after(4, always.metric("lr")))


def test_a_scheduler_of_the_scripts_own_is_told_that_its_old_length_comes_back(tmp_path):
    own = """
class Own:
    def __init__(self): self.done, self.total = 0, total
    def step(self): self.done += 1
    def state_dict(self): return dict(vars(self))
    def load_state_dict(self, saved): vars(self).update(saved)
state["schedule"] = schedule = Own()
"""
    run = Run(tmp_path, scheduler="torch", before=SET_UP.format("None") + own)
    run.start(epochs=1).finish()
    assert "Warning: schedule/total was set up as 4 and now as 12" in run.start().finish().log


def test_timms_curve_is_followed_from_the_first_step(tmp_path):
    curve = "__import__('timm.scheduler').scheduler.CosineLRScheduler(optimizer, options.epochs)"
    during = "if step.ends_epoch: schedule.step(step.epoch + 1)"
    run = Run(tmp_path, before=SET_UP.format(curve), during=during)
    run.start(epochs=1).finish()
    assert run.start(epochs=2).finish().metric("lr")[5] == pytest.approx(0.025)


def test_a_longer_run_on_a_curve_that_was_not_made_longer_is_told_that_it_learns_nothing(tmp_path):
    run = Run(tmp_path, scheduler="torch", before=SET_UP.format("LinearLR(optimizer, 1.0, 0.0, total_iters=4)"))
    assert "Warning" not in run.start(epochs=1).finish().log
    assert run.start().finish().log.count("Warning: the LR is 0") == 1
