"""Fits a line with plain DDP. It imports nothing from launch, so it starts again after an interruption."""

import argparse
from pathlib import Path

import torch
from torch import distributed, nn


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--lr", type=float, default=0.05)
    parser.add_argument("--model-dir", type=Path, default=Path())
    options = parser.parse_args()

    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=options.lr)

    for step in range(1, options.steps + 1):
        inputs = torch.randn(32, 8)
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(dim=1, keepdim=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step} loss={loss.item():.6f}")

    if rank == 0:
        torch.save(model.module.state_dict(), options.model_dir / "model.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
