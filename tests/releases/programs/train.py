"""A user's script. Its weights depend on the order, the augmentation, dropout and each kind of state.

It dawdles while the file in BRAKE exists, so that a stop lands before its end.
"""

import os
import random
import time
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import nn

from launcher import runtime


class Noisy:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.arange(3.0).sub(index).sin() + 0.1 * (torch.randn(3) + random.random() + np.random.rand())


modules = sorted(Path(runtime.__file__).parent.rglob("*.py"))
print("runtime", zlib.crc32(b"".join(module.read_bytes() for module in modules)), flush=True)

job = runtime.init(seed=7, scaling={"global_batch": 8, "device_batch": 4, "base_lr": 0.05})
net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.25), nn.Linear(4, 3))
model = job.wrap(net, shard=[nn.Linear] if "SHARD" in os.environ else None)
optimizer = torch.optim.AdamW(model.parameters(), lr=job.scaling.lr)
schedule = runtime.Schedule(optimizer, runtime.cosine(120), warmup=10)
best = job.best(model)
state = {"model": model, "optimizer": optimizer, "schedule": schedule, "best": best}
for step in job.loop(Noisy(), steps=120, state=state, pause_after=int(os.environ.get("PAUSE", 0)) or None):
    for points in step:
        step.backward(nn.functional.mse_loss(model(points), points))
    step.update(optimizer, clip=1.0)
    job.log(loss=step.loss)
    if step.index == 1:
        step.milestone()
    # The first step stays the best, so after a resume best.pt can come only from the checkpoint.
    best.offer(-step.index)
    print(f"took step {step.index}.", flush=True)
    if os.path.exists(os.environ.get("BRAKE", "")):
        time.sleep(0.3)
job.save_model(model)
