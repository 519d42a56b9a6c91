"""Wrote the stored job. Its result depends on the order, the augmentation, dropout and each kind of state."""

import sys

import torch
from torch import nn

from launcher import runtime


class Noisy:
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.arange(3.0).sub(index).sin() + 0.1 * torch.randn(3)


job = runtime.init(seed=7)
model = job.wrap(nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.25), nn.Linear(4, 3)))
optimizer = torch.optim.AdamW(model.parameters(), lr=job.scaling.lr)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5, 0.5)
state = {"model": model, "optimizer": optimizer, "schedule": schedule}
for step in job.loop(Noisy(), epochs=4, state=state, pause_after=4 if "--pause" in sys.argv else None):
    for points in step:
        step.backward(nn.functional.mse_loss(model(points), points))
    optimizer.step()
    optimizer.zero_grad()
    schedule.step()
    job.log(loss=step.loss)
job.save_model(model)
