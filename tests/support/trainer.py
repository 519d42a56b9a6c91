"""A small script with all that makes resuming hard. Its one argument is a JSON object that overrides DEFAULTS."""

import json
import random
import sys
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

from launcher import runtime

DEFAULTS = {
    "seed": 1,
    "samples": 40,
    "epochs": 3,
    "width": 16,
    "workers": 0,
    "batch_norm": False,
    "precision": "float32",
    "scheduler": "runtime",
    "momentum": 0.9,
    "gamma": 0.9,
    "shard": False,
    "grouped": False,
    "pause_after": None,
    "before": "",  # code to run before the loop
    "during": "",  # after each update
    "loss": "loss",  # an expression for what goes to backward
}
options = SimpleNamespace(**DEFAULTS | json.loads(sys.argv[1]))


class Noisy(torch.utils.data.Dataset):
    """Draws on all three generators."""

    def __len__(self):
        return options.samples

    def __getitem__(self, index):
        noise = torch.randn(8) * 0.1 + random.random() * 0.1 + np.random.rand() * 0.1
        return index, torch.arange(8.0).mul(index + 1).sin() + noise, index % 3


def mixing_collate(samples):
    indices, inputs, labels = torch.utils.data.default_collate(samples)
    return indices, inputs.lerp(inputs.flip(0), np.random.rand() * 0.2), labels


job = runtime.init(options.seed, precision=options.precision)
norm = nn.BatchNorm1d(options.width) if options.batch_norm else nn.LayerNorm(options.width)
net = nn.Sequential(nn.Linear(8, options.width), norm, nn.ReLU(), nn.Dropout(0.3), nn.Linear(options.width, 3))
model = job.wrap(net, shard=[nn.Linear] if options.shard else None)
optimizer = torch.optim.SGD(model.parameters(), lr=job.scaling.lr, momentum=options.momentum)
data = Noisy()
if options.scheduler == "runtime":
    schedule = runtime.Schedule(optimizer, runtime.cosine(options.epochs * job.steps_per_epoch(data)), warmup=2)
else:
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, options.gamma)
best = job.best(model)
state = {"model": model, "optimizer": optimizer, "schedule": schedule, "best": best}
exec(options.before)

for step in job.loop(
    data,
    epochs=options.epochs,
    state=state,
    workers=options.workers,
    collate=mixing_collate,
    group_by=[index % 3 == 0 for index in range(len(data))] if options.grouped else None,
    pause_after=options.pause_after,
):
    for indices, inputs, labels in step:
        with job.autocast():
            loss = nn.functional.cross_entropy(model(inputs), labels)
        step.backward(eval(options.loss))
        if step.samples:
            print("took", step.index, *indices.tolist(), flush=True)
    job.log(lr=optimizer.param_groups[0]["lr"], loss=step.loss)
    step.update(optimizer, clip=1.0)
    if options.scheduler != "runtime":
        schedule.step()
    if step.ends_epoch:
        best.offer(-step.epoch)
    exec(options.during)

print("after the loop", flush=True)
job.save_model(model)
