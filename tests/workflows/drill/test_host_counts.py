"""Across host counts the drill passes rounding, and nothing that could hide behind it."""

import pytest

from launcher.contract.comparison import Comparison
from launcher.contract.events import UpdateEvent, parse_event
from launcher.contract.layout import UPDATES_VARIABLE
from launcher.workflows.drill.verdicts import OtherCount, judge, judge_across_counts
from tests.support.command import launch_json, write_project
from tests.support.local_runs import plain_project, run

UPDATES = {1: UpdateEvent(1, [0.0], [3.0, 4.0]), 2: UpdateEvent(2, [0.1], [])}


def apart(rest, **others):
    scaled = {"a": rest, "b": rest, "c": rest, **others}
    return Comparison(len(scaled), max(scaled.values()), scaled)


def test_a_difference_like_an_undisturbed_runs_is_rounding():
    updates = UPDATES | {1: UpdateEvent(1, [0.0], [3.0, 4.001])}
    ruling = judge_across_counts(apart(2e-4), UPDATES, [OtherCount(2, apart(1e-4, c=0), updates)])
    assert ruling.verdict == "close"
    assert "at most 0.0002, which is rounding: an undisturbed run on 2 hosts differs by 0.0001" in ruling.reason


@pytest.mark.parametrize(
    ("disturbed", "undisturbed", "updates", "words"),
    [
        (apart(2e-4), apart(1e-7), UPDATES, "a differs by 0.0002, and by only 1e-07 in an undisturbed run on 2 hosts"),
        (apart(1e-7, c=1e-3, noisy=2e-3), apart(1e-7, noisy=2e-3), UPDATES, "but c differs by 0.001"),
        (apart(2e-4), apart(4e-4), {1: UpdateEvent(1, [0.0], [4.0, 3.0])}, "its first gradient differs by 28%"),
        (apart(2e-4), apart(4e-4), UPDATES | {2: UpdateEvent(2, [0.2], [])}, "learning rate 0.2 and not 0.1"),
        (apart(2e-4), apart(4e-4), {}, "saw no torch optimizer step"),
        (apart(0.2), apart(0.3), UPDATES, "too much to tell rounding from a fault"),
        (apart(1e-7, running_var=2e-3), apart(1e-7, running_var=2e-3), UPDATES, "batch norm statistics"),
        (apart(2e-4), Comparison(mismatches=["only one run has x"]), UPDATES, "on 2 hosts, only one run has x"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_large_yardstick_excuses_no_fault(disturbed, undisturbed, updates, words):
    ruling = judge_across_counts(disturbed, UPDATES, [OtherCount(2, undisturbed, updates)])
    assert ruling.verdict == "diverged"
    assert words in ruling.reason
    assert "the optimizer and the scheduler" not in ruling.reason


@pytest.mark.parametrize(("figure", "bound", "verdict"), [(2e-4, 1e-3, "close"), (1e-7, 0, "diverged")])
def test_a_tolerance_widens_or_narrows_the_bound(figure, bound, verdict):
    assert judge(apart(figure), bound).verdict == verdict


@pytest.mark.job
def test_a_script_of_its_own_is_traced_when_the_drill_asks(tmp_path):
    script = """
        import torch
        weight, frozen = torch.ones(2, 2, requires_grad=True), torch.ones(1, 1)
        optimizer = torch.optim.Muon([weight, frozen])
        for step in range(5):
            optimizer.param_groups[0]["lr"] = step / 10
            optimizer.step(lambda: (3 * weight).sum().backward())
    """
    job = run(plain_project(tmp_path, script, f"env: {{{UPDATES_VARIABLE}: 1}}"))
    events = [event for line in job.lines() if isinstance(event := parse_event(line.text), UpdateEvent)]
    assert events == [UpdateEvent(1, [0], [3, 3, 3, 3, 0]), UpdateEvent(2, [0.1], []), UpdateEvent(4, [0.3], [])]


MUON = """
import os, torch
from launcher import runtime

job = runtime.init(seed=1)
data = torch.utils.data.TensorDataset(torch.randn(64, 128, generator=torch.Generator().manual_seed(0)))
layers = [torch.nn.Linear(128, 128, bias=False) for _ in range(3)]
model = job.wrap(torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2]))
flaw = os.environ.get("FLAW")
optimizer = torch.optim.Muon(model.parameters(), lr=1e-3 * (1 + (flaw == "rate") * job.world_size / 10))
state = {"model": model} if flaw == "forgetful" else {"model": model, "optimizer": optimizer}
for step in job.loop(data, epochs=5, state=state):
    for (inputs,) in step:
        step.backward((model(inputs) - inputs.sin()).pow(2).mean())
    step.update(optimizer)
job.save_model(model)
"""


def drill_muon(folder, flaw, expect):
    spec = f"entrypoint: train.py\nscaling: {{global_batch: 16, device_batch: 2}}\nenv: {{FLAW: {flaw}}}"
    project = write_project(folder, spec, train=MUON)
    return launch_json("drill", project, "--engine=process", "--hosts=1,2", timeout=590, expect=expect)


@pytest.mark.job
@pytest.mark.slow
def test_muon_is_close_on_changing_hosts(tmp_path):
    result = drill_muon(tmp_path, "none", expect=0)
    one_count, other_count = result["controls"]
    assert result["verdict"] == "close"
    assert (one_count["hosts"], one_count["disturbed"], one_count["max_weight_difference"]) == (1, True, 0)
    assert (other_count["hosts"], other_count["disturbed"]) == (2, False)
    assert min(result["max_weight_difference"], other_count["max_weight_difference"]) > 1e-5


@pytest.mark.job
@pytest.mark.slow
@pytest.mark.parametrize(("flaw", "words"), [("forgetful", "on 1 host alone too"), ("rate", "depends on the count")])
def test_muons_rounding_hides_no_flaw(tmp_path, flaw, words):
    result = drill_muon(tmp_path, flaw, expect=1)
    assert result["verdict"] == "diverged"
    assert words in result["reason"]
