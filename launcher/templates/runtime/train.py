"""Tells three spirals apart. Replace the data and the model; the loop already resumes exactly."""

import argparse
import math

import torch
from torch import nn
from torch.utils.data import TensorDataset

from launcher import runtime


def spirals(count: int, seed: int) -> TensorDataset:
    """Stands in for real data, which `job.channel("train")` would point to."""
    random = torch.Generator().manual_seed(seed)
    labels = torch.randint(3, (count,), generator=random)
    radius = 0.2 + 2 * torch.rand(count, generator=random)
    angle = 1.5 * radius + labels * 2 * math.pi / 3 + 0.2 * torch.randn(count, generator=random)
    return TensorDataset(torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), labels)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()

    job = runtime.init(seed=1, default_scaling={"global_batch": 128, "base_lr": 0.05})
    train, test = spirals(4096, seed=1), spirals(1024, seed=2)
    model = job.wrap(nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=job.scaling.lr, momentum=0.9)

    for step in job.loop(train, epochs=options.epochs, state={"model": model, "optimizer": optimizer}):
        for points, labels in step:
            step.backward(nn.functional.cross_entropy(model(points), labels))
        optimizer.step()
        optimizer.zero_grad()

        if step.ends_epoch:
            with job.evaluating(model) as net:
                right = sum(
                    (net(points).argmax(1) == labels).sum() for points, labels in job.shard(test, batch_size=512)
                )
            job.log(loss=step.loss, accuracy=job.sum(right=right)["right"] / len(test))

    job.save_model(model)


if __name__ == "__main__":
    main()
