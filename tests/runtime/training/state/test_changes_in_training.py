"""What a script changes in mid-run, outside any state dict, is the same on all ranks and after a resume."""

import json
from functools import cache

import pytest

from tests.support.ranks import Run, largest_difference, run_source

pytestmark = pytest.mark.job

# It replaces the script's own model, whose first layer is then frozen when it is wrapped.
FROZEN = """
net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 3))
{}.requires_grad_(False)
model = job.wrap(net, shard=[nn.Linear] if options.shard else None)
optimizer = torch.optim.SGD({}.parameters(), lr=0.05, momentum=0.9)
schedule = {}
best = job.best(model)
state = {{"model": model, "optimizer": optimizer, "schedule": schedule, "best": best}}
added = False
"""
OURS = "runtime.Schedule(optimizer, lambda step: 0.9**step)"
LAMBDA = "torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)"
UNFREEZE = "net[0].requires_grad_(True)"
ADD = UNFREEZE + "; optimizer.add_param_group({'params': net[0].parameters(), 'lr': 0.2})"
CHANGES = {
    "unfreeze": {"before": FROZEN.format("net[0]", "net", OURS), "during": f"if step.index == 4: {UNFREEZE}"},
    "unfreeze-sharded": {
        "before": FROZEN.format("net[0]", "net", OURS),
        "during": f"if step.index == 4: {UNFREEZE}",
        "shard": True,
    },
    "unfreeze-what-was-all-frozen": {
        "before": FROZEN.format("net", "net", OURS) + "net[3].requires_grad_(True)",
        "during": f"if step.index == 4: {UNFREEZE}",
    },
    "freeze": {"during": "if step.index == 4: net[0].requires_grad_(False); net[3].eval()"},
    "add-group": {"before": FROZEN.format("net[0]", "net[3]", OURS), "during": f"if step.index == 4: {ADD}"},
    "add-group-again": {
        "before": FROZEN.format("net[0]", "net[3]", LAMBDA),
        "during": f"if step.index >= 4 and not added: added = True; {ADD}",
        "scheduler": "torch",
    },
    "extend-group": {
        "before": FROZEN.format("net[0]", "net[3]", OURS),
        "during": f"if step.index == 4: {UNFREEZE}; optimizer.param_groups[0]['params'] += net[0].parameters()",
    },
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    @cache
    def weights(**options):
        return Run(tmp_path_factory.mktemp("alone"), every=300.0, **options).start().finish().weights()

    return weights


@pytest.mark.parametrize("change", CHANGES)
def test_three_ranks_train_as_one_does_and_resume_exactly_on_either_side_of(tmp_path, alone, change):
    options = CHANGES[change]
    undisturbed = Run(tmp_path / "undisturbed", **options).start(3).finish()
    run = Run(tmp_path / "disturbed", **options)
    attempts = [run.interrupt("term:3", 3), run.interrupt("kill:9", 3), run.start(3).finish()]

    assert largest_difference(attempts[-1].weights(), undisturbed.weights()) == 0
    assert largest_difference(undisturbed.weights(), alone(**options)) < 1e-5
    assert largest_difference(undisturbed.weights(), alone(**options | {"during": ""})) > 1e-3
    assert "\nWarning" not in "".join(each.log for each in attempts)


def test_an_added_group_is_under_the_schedule_from_its_first_step(tmp_path):
    loss = f"(step.index == 4 and not added and exec('added = True; ' + {ADD!r}), loss)[1]"
    during = "job.log(last=optimizer.param_groups[-1]['lr'])"
    rates = Run(tmp_path, before=FROZEN.format("net[0]", "net[3]", OURS), loss=loss, during=during).start().finish()
    assert [rates.metric("last")[step] for step in (4, 5, 6)] == pytest.approx(
        [0.05 * 0.9**3, 0.2 * 0.9**4, 0.2 * 0.9**5]
    )


@pytest.mark.parametrize(
    ("schedule", "change", "message"),
    [
        (OURS, "optimizer.add_param_group({'params': nn.PReLU().weight})", "Make the layer before the loop"),
        (OURS, "optimizer.param_groups[0]['params'].append(net[3].bias)", "given model/3.bias a second time"),
        ("torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, 99)", ADD, "its OneCycleLR has no curve for it"),
    ],
    ids=["new-layer", "twice", "one-cycle"],
)
def test_a_change_that_a_resume_could_not_repeat_is_refused_at_its_step(tmp_path, schedule, change, message):
    before = FROZEN.format("net[0]", "net[3]", schedule)
    failed = Run(tmp_path, before=before, during=f"if step.index == 4: {change}").start().finish(1)
    assert message in failed.log
    assert max(failed.metric("loss")) == 5


def test_parameters_that_come_in_another_order_get_their_own_state_back(tmp_path):
    before = """
net.append(nn.Linear(3, 3)).append(nn.Linear(3, 3))
optimizer = torch.optim.SGD(list(net.parameters())[:: -1 if job.resuming else 1], lr=0.05, momentum=0.9)
state = {"model": net, "optimizer": optimizer}
del schedule
"""
    run = Run(tmp_path / "disturbed", before=before)
    run.interrupt("term:5")
    undisturbed = Run(tmp_path / "undisturbed", before=before).start().finish()
    assert largest_difference(run.start().finish().weights(), undisturbed.weights()) == 0


LEFTOVERS = """
import json, sys, torch
from launcher import runtime
job, (before, after) = runtime.init(), json.loads(sys.argv[1])["code"]
model = job.wrap(torch.nn.Linear(64, 64))
optimizer = torch.optim.Adam(model.parameters())
for step in job.loop(torch.randn(48, 64), epochs=2, state={"model": model, "optimizer": optimizer}):
    exec(before)
    for batch in step:
        step.backward(model(batch).square().mean())
    exec(after)
job.save_model(model)
"""


@pytest.mark.parametrize(
    ("code", "format"),
    [
        (["", "if step.index % 3 == 2: step.update(optimizer)"], 2),
        (["", "optimizer.step(); optimizer.zero_grad(set_to_none=False)"], 2),
        (["optimizer.zero_grad()", "optimizer.step()"], 1),
    ],
    ids=["updates-every-third-step", "keeps-zeros", "clears-first"],
)
def test_gradients_that_outlive_a_step_are_saved_only_if_they_count(tmp_path, code, format):
    (tmp_path / "script.py").write_text(LEFTOVERS)
    undisturbed, run = (Run(tmp_path / name, script=tmp_path / "script.py", code=code) for name in "ab")
    run.interrupt("term:4", 3)

    (manifest,) = run.bucket.glob("step-000000004-*/manifest.json")
    assert json.loads(manifest.read_text())["format"] == format
    assert largest_difference(run.start(3).finish().weights(), undisturbed.start(3).finish().weights()) == 0


def test_draws_in_and_after_an_evaluation_are_the_same_with_any_ranks_and_workers(tmp_path):
    source = """
import random, numpy, torch
from launcher import runtime

def draw():
    return torch.rand(1).item(), random.random(), numpy.random.rand()

class Draws:
    __len__ = lambda self: 5
    __getitem__ = lambda self, index: draw()

job, data, seen = runtime.init(), Draws(), []
for workers in (None, 0, 1):
    for step in job.loop(range(2), steps=1):
        passes = [] if workers is None else [job.shard(data, batch_size=2, workers=workers) for _ in range(2)]
        inside = [each for batches in passes for rank in job.gather([draw() for _ in batches]) for each in rank]
        seen += job.gather(draw())
    assert len(set(inside)) == len(inside)
    print("inside", sorted(inside))
assert len(set(seen)) == 1
"""
    logs = [run_source(tmp_path / str(world), source, world).log for world in (1, 2)]
    assert len({line for log in logs for line in log.splitlines() if line.startswith("inside [(")}) == 1
