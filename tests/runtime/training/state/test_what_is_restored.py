"""State that is more than plain tensors, or that torch's own loading would change."""

import pytest
import torch
from torch import nn

from launcher.runtime.training.state.loading import load_module
from tests.support.ranks import Run, largest_difference

OWN_OPTIMIZER = """
{}
schedule = runtime.Schedule(optimizer, lambda step: 0.9**step)
state = {{"model": model, "optimizer": optimizer, "schedule": schedule, "best": best}}
"""
EIGHT_BIT = """
import torchao.optim
torch.compiler.set_stance("force_eager")
optimizer = torchao.optim.AdamW8bit(model.parameters(), lr=0.01)
"""
SPARSE = """
class Bag(nn.Embedding):
    def forward(self, inputs):
        return super().forward(inputs.mul(3).long() % 9).sum(1)
model = job.wrap(Bag(9, 3, sparse=True))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
"""
# Its float32 `mu_product` would be cast to the weights' dtype.
NARROW = """
net = nn.Linear(8, 3).bfloat16()
net.register_forward_pre_hook(lambda _, inputs: inputs[0].bfloat16())
model = job.wrap(net)
optimizer = torch.optim.NAdam(model.parameters(), lr=0.3, betas=(0.99, 0.999))
"""
QUANTIZED = """
from torchao.quantization import Int8WeightOnlyConfig, quantize_
base = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).requires_grad_(False)
quantize_(base, Int8WeightOnlyConfig())
head = job.wrap(nn.Linear(8, 3))
model = nn.Sequential(base, head)
optimizer = torch.optim.SGD(head.parameters(), lr=0.05, momentum=0.9)
best, job.save_model = job.best(head), lambda _, save=job.save_model: save(head)
"""
# Its settings include a class, which no checkpoint can hold.
OWN_SETTINGS = """
from torch.testing._internal.two_tensor import TwoTensor
class Pair(TwoTensor):
    def __tensor_flatten__(self): return ["a", "b"], Pair
    @staticmethod
    def __tensor_unflatten__(parts, kind, shape, stride): return kind(parts["a"], parts["b"])
class Holder:
    pair = Pair(torch.zeros(()), torch.ones(()))
    def state_dict(self): return {"pair": self.pair}
    def load_state_dict(self, saved): self.pair = saved["pair"]
state["holder"] = holder = Holder()
"""


@pytest.mark.job
def test_a_wrapper_whose_settings_are_objects_takes_them_from_the_scripts_own(tmp_path):
    run = Run(tmp_path, before=OWN_SETTINGS, during="job.log(count=holder.pair.b.add_(1))")
    run.interrupt("term:2")
    assert run.start().finish().metric("count")[12] == 13


@pytest.mark.job
@pytest.mark.parametrize("set_up", [EIGHT_BIT, SPARSE, NARROW, QUANTIZED], ids=["8-bit", "sparse", "narrow", "int8"])
def test_resume_is_exact_with(tmp_path, set_up):
    options = {"before": OWN_OPTIMIZER.format(set_up), "width": 512}
    run = Run(tmp_path / "disturbed", **options)
    run.interrupt("term:2", 2)
    resumed, undisturbed = run.start(2).finish(), Run(tmp_path / "undisturbed", **options).start(2).finish()
    assert largest_difference(resumed.weights(), undisturbed.weights()) == 0


REFERENCE = """
import copy
job.load_weights(net, {!r})
reference = copy.deepcopy(net)
"""


@pytest.mark.job
def test_a_copy_of_the_initial_weights_is_the_same_in_every_attempt_or_the_resume_is_refused(tmp_path):
    Run(tmp_path / "donor", seed=9, epochs=1).start().finish()
    (path,) = tmp_path.rglob("model.pt")
    options = {
        "before": REFERENCE.format(str(path)),
        "loss": "loss + (net(inputs) - reference(inputs)).square().mean()",
    }
    run, undisturbed = Run(tmp_path / "disturbed", **options), Run(tmp_path / "undisturbed", **options).start().finish()
    run.interrupt("term:3")
    path.rename(tmp_path / "aside")
    refused = run.start(2, hosts=2).finish(1)
    (tmp_path / "aside").rename(path)

    assert "`reference` (Sequential) is not in `state`, and its weights are not those" in refused.log
    assert largest_difference(run.start().finish().weights(), undisturbed.weights()) == 0


@pytest.mark.job
def test_an_object_that_does_not_take_its_state_back_is_named(tmp_path):
    before = """
class Forgetful:
    seen = 0
    def state_dict(self): return {"seen": self.seen}
    def load_state_dict(self, saved): pass
state["count"] = count = Forgetful()
"""
    run = Run(tmp_path, before=before, during="count.seen += 1")
    run.interrupt("term:3")
    assert "Warning: count/seen is not what the checkpoint holds" in run.start().finish().log


def test_a_model_is_loaded_as_torch_loads_it():
    def build():
        shared = nn.Linear(2, 2)
        normed = nn.utils.spectral_norm(nn.Linear(2, 2))
        return nn.Sequential(shared, nn.BatchNorm1d(2), nn.ModuleDict({"again": shared, "normed": normed}))

    saved, model, hooked = build().state_dict(), build(), []
    model[1].register_load_state_dict_post_hook(lambda module, keys: hooked.append(module))
    load_module(model, saved)
    torch.testing.assert_close(model.state_dict(), saved, rtol=0, atol=0)
    assert hooked == [model[1]]
    with pytest.raises(RuntimeError, match=r"0\.bias is missing; 3\.bias is extra"):
        load_module(model, {key.replace("0.bias", "3.bias"): value for key, value in saved.items()})
