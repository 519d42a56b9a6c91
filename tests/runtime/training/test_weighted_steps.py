"""`step.backward(weight=)` and `step.update`, against plain torch on the whole batch."""

import pytest

from tests.support.ranks import run_source

pytestmark = pytest.mark.job

PREAMBLE = """
import copy, math, pytest, torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from launcher import runtime

def gradients(net):
    return [each.grad.full_tensor() if hasattr(each.grad, "full_tensor") else each.grad for each in net.parameters()]
"""
TOKEN_MEAN = """
job = runtime.init(precision=PRECISION, scaling={"global_batch": 7, "device_batch": DEVICE_BATCH})
tokens, lengths = torch.randn(9, 9, 4), torch.tensor([1, 9, 0, 0, 4, 9, 1, 0, 2])
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
reference = copy.deepcopy(net)
net[0].requires_grad_(False)
model = job.wrap(net, shard=SHARD)
net[0].requires_grad_(True)

def token_mean(model, indices):
    mask = torch.arange(9) < lengths[indices, None]
    return (model(tokens[indices]).squeeze(-1).square() * mask).sum() / mask.sum(), mask.sum()

for step in job.loop(range(9), epochs=2):
    mine = []
    for indices in step:
        loss, count = token_mean(model, indices)
        step.backward(loss, weight=count)
        mine += indices.tolist()[: step.samples]
    loss, count = token_mean(reference, sum(job.gather(mine), []))
    if count:
        loss.backward()
    assert step.loss == pytest.approx(loss.item() if count else 0)
    # Nothing is cleared, so what earlier steps left must stay as it was.
    torch.testing.assert_close(gradients(net), gradients(reference))
"""


@pytest.mark.parametrize(
    ("world", "device_batch", "shard"), [(1, 7, None), (1, 1, None), (2, 1, None), (3, 2, None), (3, 1, "nn.Linear")]
)
def test_the_gradient_and_the_loss_are_the_mean_over_all_tokens(tmp_path, world, device_batch, shard):
    settings = f"PRECISION, DEVICE_BATCH, SHARD = 'float32', {device_batch}, {shard}"
    run_source(tmp_path, PREAMBLE + settings + TOKEN_MEAN, world)


def test_weights_reach_a_loose_tensor_and_a_layer_behind_a_reentrant_checkpoint(tmp_path):
    source = """
job = runtime.init(scaling={"global_batch": 4, "device_batch": 1})
hidden, loose = job.wrap(nn.PReLU(init=1)), torch.ones((), requires_grad=True)
for step in job.loop([1.0, 9.0, 0.0, -1.0], epochs=1):
    for count in step:
        if count >= 0:
            loss = checkpoint(hidden, -loose * count.float(), use_reentrant=True) * count / count
            step.backward(loss, weight=count)
    assert (step.loss, loose.grad.item(), hidden.weight.grad.item()) == pytest.approx([-8.2] * 3)
"""
    run_source(tmp_path, PREAMBLE + source)


def test_weights_that_mean_nothing_are_refused(tmp_path):
    source = """
job, model = runtime.init(scaling={"global_batch": 2, "device_batch": 1}), nn.PReLU()

def refused(message, body):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        for step in job.loop(range(2), epochs=1):
            for number, _ in enumerate(step):
                body(step, number)

for weight in (-1, math.nan, math.inf, "many", torch.ones(2)):
    refused("Give one number from 0 up", lambda step, _: step.backward(model.weight, weight=weight))
refused("each with its weight", lambda step, number: step.backward(model.weight, weight=[1, None][number]))
refused("each with its weight", lambda step, number: step.backward(model.weight, weight=[None, 1][number]))
refused("losses first", lambda step, _: [step.backward(model.weight, weight=1) for _ in range(2)])
refused("takes optimizers and clip=", lambda step, _: step.update(torch.optim.SGD(model.parameters()), 1.0))
"""
    run_source(tmp_path, PREAMBLE + source)


@pytest.mark.parametrize(("sparse", "shard"), [(False, None), (True, None), (False, "nn.Linear")])
def test_update_clips_one_norm_over_all_its_optimizers_and_returns_it(tmp_path, sparse, shard):
    source = f"""
job = runtime.init(scaling={{"global_batch": 4, "device_batch": 2}})
table, layer = nn.Embedding(4, 3, sparse={sparse}), nn.Linear(3, 1)
reference = copy.deepcopy(nn.Sequential(table, layer))
reference[0].sparse = False
model = nn.Sequential(job.wrap(table), job.wrap(layer, shard={shard}))
first, second = (torch.optim.SGD(each.parameters(), lr=1) for each in (table, layer))
for step in job.loop([0, 1, 1, 2], epochs=1):
    for batch in step:
        step.backward(model(batch).square().mean())
    norm = step.update(first, second, clip=0.01)
reference(torch.tensor([0, 1, 1, 2])).square().mean().backward()
assert norm.item() == pytest.approx(nn.utils.clip_grad_norm_(reference.parameters(), 0.01).item()) and norm > 0.1
torch.optim.SGD(reference.parameters(), lr=1).step()
weights = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
torch.testing.assert_close(weights, list(reference.parameters()))
assert all(each.grad is None for each in model.parameters())
"""
    run_source(tmp_path, PREAMBLE + source, 2)


def test_under_float16_one_optimizers_overflow_skips_the_step_of_all(tmp_path):
    source = """
job, parts = runtime.init(precision="float16"), [nn.PReLU() for _ in range(3)]
optimizers = [torch.optim.SGD(each.parameters(), lr=1) for each in parts]
for step in job.loop(range(32), steps=2):
    for _ in step:
        step.backward(parts[0].weight * (4e37, 3)[step.index] + parts[1].weight * 4)
    norm = step.update(*optimizers, clip=1)
    assert [each.weight.item() for each in parts] == pytest.approx([[0.25] * 3, [-0.35, -0.55, 0.25]][step.index])
assert norm == 5
"""
    run_source(tmp_path, PREAMBLE + source)
