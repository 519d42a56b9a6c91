"""What real ranks have saved comes back as files that the bare models load."""

import os
import runpy

import pytest

from launcher.contract.storage import FolderStore
from launcher.jobs.checkpoints.export import fetch_checkpoint
from tests.support.ranks import Run

MODELS = """
import torch
from torch import nn

class Block(nn.Linear):
    pass

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.narrow, self.wide = nn.Linear(7, 7), Block(7, 2), nn.Linear(2, 7)
        self.norm, self.last = nn.BatchNorm1d(7), nn.Linear(7, 7)
        self.last.weight = self.first.weight
        self.register_buffer("odd", torch.tensor([True, False, True]))
        self.register_buffer("empty", torch.empty(0, 3))
        self.register_buffer("transposed", torch.randn(3, 5).bfloat16().t())

    def forward(self, x):
        return self.last(self.norm(self.wide(self.narrow(self.first(x)))))

class Adapter(nn.Linear):
    def state_dict(self, *args, **kwargs):
        return dict(super().state_dict(*args, **kwargs))

class Odd(nn.Linear):
    def get_extra_state(self):
        return {"note": "text", "scale": torch.ones(2)}

    def set_extra_state(self, state):
        pass

class Holder:
    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return {key: each.state_dict() if isinstance(each, nn.Module) else each for key, each in self.values.items()}

    def load_state_dict(self, state):
        pass
"""
TRAINING = """
import json, sys
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard
from launcher import runtime
from launcher.runtime.training.state_dicts import whole_weights

job, sharded = runtime.init(seed=1), json.loads(sys.argv[1])["sharded"]
model = job.wrap(Net(), shard=Block if sharded else None)
ema, adapter, columns = Net().bfloat16(), Adapter(2, 2), nn.Linear(8, 5)
ema.narrow = torch.compile(ema.narrow)
if sharded:
    mesh = model.first.weight.device_mesh
    columns = fully_shard(nn.Linear(9, 5), mesh=mesh, shard_placement_fn=lambda each: Shard(each.dim() - 1))
optimizer = torch.optim.AdamW(model.parameters())
state = {
    "model": model if sharded else torch.compile(model),
    "optimizer": optimizer,
    "ema": Holder(net=ema, decay=0.9),
    "baseline": Holder(mean=torch.zeros(3)),
    "adapter": adapter,
    "columns": columns,
    "odd": Odd(1, 1),
}
for step in job.loop(torch.randn(24, 7), epochs=1, state=state):
    for points in step:
        step.backward(model(points).square().mean())
    optimizer.step()
    optimizer.zero_grad()
ema.narrow = ema.narrow._orig_mod
for name, module in {"model": model, "ema.net": ema, "adapter": adapter, "columns": columns}.items():
    if weights := whole_weights(module, wanted=job.rank == 0):
        job.model_dir.mkdir(exist_ok=True)
        torch.save(weights, job.model_dir / name)
"""


@pytest.mark.job
@pytest.mark.parametrize(("world", "sharded"), [(2, False), (3, True)])
def test_each_module_comes_back_whole_and_under_its_own_keys(tmp_path, caplog, world, sharded):
    import safetensors.torch
    import torch

    (tmp_path / "models.py").write_text(MODELS)
    (tmp_path / "train.py").write_text(MODELS + TRAINING)
    run = Run(tmp_path, script=tmp_path / "train.py", sharded=sharded)
    trained = run.start(world).finish()
    folder, step = fetch_checkpoint("job", FolderStore(run.bucket), "last", tmp_path / "out")

    files = {
        name.removesuffix(".safetensors"): safetensors.torch.load_file(folder / name) for name in os.listdir(folder)
    }
    assert step == 2 and files.keys() == {"model", "ema.net", "adapter", "columns", "odd"}
    assert files.pop("odd").keys() == {"weight", "bias", "_extra_state.scale"}
    assert "odd has entries that are no plain tensors: _extra_state." in caplog.text
    for name, weights in files.items():
        torch.testing.assert_close(weights, dict(trained.weights(name)), rtol=0, atol=0)
    for name in ("model", "ema.net"):
        runpy.run_path(tmp_path / "models.py")["Net"]().load_state_dict(files[name])
