"""Wrote the stored checkpoint, which holds one of each thing that format 1 cannot."""

import sys

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from launcher import runtime


class Halved(torch.Tensor):
    """Looks like float32, and keeps float16."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, half):
        made = torch.Tensor._make_wrapper_subclass(cls, half.shape, dtype=torch.float32)
        made.half_ = half
        return made

    def __tensor_flatten__(self):
        return ["half_"], [torch.float16]

    @staticmethod
    def __tensor_unflatten__(parts, context, shape, stride):
        assert context == [torch.float16]
        return Halved(parts["half_"])

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return function(*tree_map_only(cls, lambda each: each.half_.float(), args), **kwargs or {})


class Baseline:
    mean = Halved(torch.zeros(3).half())

    def state_dict(self):
        return {"mean": self.mean}

    def load_state_dict(self, saved):
        self.mean = saved["mean"]


job, baseline = runtime.init(seed=7), Baseline()
net = nn.Sequential(nn.Embedding(22, 4, sparse=True), nn.Dropout(0.25), nn.Linear(4, 3).requires_grad_(False))
model = job.wrap(net)
optimizer = torch.optim.SGD(net[0].parameters(), lr=job.scaling.lr, momentum=0.9)
state = {"model": model, "optimizer": optimizer, "baseline": baseline}
for step in job.loop(range(22), epochs=4, state=state, pause_after=5 if "--pause" in sys.argv else None):
    if step.index == 2:
        optimizer.add_param_group({"params": net[2].requires_grad_(True).parameters(), "lr": 0.02})
        net[1].eval()
    for indices in step:
        step.backward((model(indices) - baseline.mean).square().mean())
    if step.index % 2:
        step.update(optimizer)
    baseline.mean = Halved((baseline.mean + 0.1).half())
job.save_model(model)
