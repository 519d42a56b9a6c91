"""Trains a small convolutional network on MNIST: the shortest whole example of the runtime."""

from __future__ import annotations

import argparse
import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from common.errors import DataError
from common.options import Parser, between, count, optional, positive
from launcher import runtime

MEAN, DEVIATION = 0.1307, 0.3081


def main() -> None:
    args = parse_arguments()
    job = runtime.init(
        args.seed,
        scaling={"global_batch": args.batch_size, "base_lr": args.lr},
        default_scaling={"global_batch": 64, "base_lr": 1.0},
    )
    folder = args.data_dir or job.channels.get("train") or job.channels.get("training") or download(job, args.data_path)
    train, test = read_split(folder, "train"), read_split(folder, "t10k")
    if args.verbose:
        print(f"Rank {job.rank} of {job.world_size} on {job.device}: {len(train)} + {len(test)} digits in {folder}")

    model = job.wrap(network())
    optimizer = torch.optim.Adadelta(model.parameters(), lr=1.0 if job.scaling.lr is None else job.scaling.lr)
    steps_per_epoch = job.steps_per_epoch(train)
    schedule = runtime.Schedule(optimizer, lambda step: args.gamma ** (step // steps_per_epoch))

    state = {"model": model, "optimizer": optimizer, "schedule": schedule}
    for step in job.loop(train, epochs=args.epochs, state=state):
        for images, labels in step:
            step.backward(functional.cross_entropy(model(images), labels))
        step.update(optimizer)
        if (step.index + 1) % args.log_interval == 0:
            job.log(loss=step.loss, lr=optimizer.param_groups[0]["lr"])
        if step.ends_epoch and step.epoch + 1 < args.epochs:
            job.log(epoch=step.epoch + 1, **evaluate(job, model, test, args.test_batch_size))

    # After the loop, so that a job that resumes with no step left still reports its score.
    job.log(epoch=args.epochs, **evaluate(job, model, test, args.test_batch_size))
    if args.save_model:
        job.save_model(model)


def parse_arguments() -> argparse.Namespace:
    parser = Parser(__doc__)
    add = parser.add_argument
    add("--batch-size", type=optional(positive), help="samples in one step on all ranks; default: the spec's, or 64")
    add("--test-batch-size", type=positive, default=1000, help="digits that one rank scores at once")
    add("--epochs", type=positive, default=14, help="passes over the training set")
    add("--lr", type=optional(between(0)), help="Adadelta's base learning rate; default: the spec's, or 1.0")
    add("--gamma", type=between(0, 1), default=0.7, help="factor on the learning rate after each epoch")
    add("--seed", type=count, default=1, help="decides the initial weights, the order and the dropout")
    add("--log-interval", type=positive, default=10, help="steps between lines of loss")
    add("--data-dir", type=optional(Path), help="a folder with the four IDX files; default: the `train` channel")
    add("--data-path", type=Path, default=Path("/tmp/data"), help="where to download MNIST if there is no such folder")
    parser.add_boolean("--save-model", "write model.pt to the model folder", default=True)
    parser.add_boolean("--verbose", "have each rank say where it runs and what it reads")
    return parser.parse_args()


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Dropout(0.25),
        nn.Flatten(),
        nn.Linear(9216, 128),
        nn.ReLU(),
        nn.Dropout(0.5),
        nn.Linear(128, 10),
    ).to(memory_format=torch.channels_last)


def evaluate(job: runtime.Job, model: nn.Module, test: TensorDataset, batch_size: int) -> dict[str, float]:
    loss = correct = digits = 0.0
    with job.evaluating(model) as net:
        for images, labels in job.shard(test, batch_size=batch_size):
            scores = net(images)
            loss += functional.cross_entropy(scores, labels, reduction="sum").item()
            correct += (scores.argmax(1) == labels).sum().item()
            digits += len(labels)
    total = job.sum(loss=loss, correct=correct, digits=digits)
    return {"test_loss": total["loss"] / total["digits"], "accuracy": total["correct"] / total["digits"]}


def read_split(folder: Path, split: str) -> TensorDataset:
    images, labels = read_idx(folder, f"{split}-images", 3), read_idx(folder, f"{split}-labels", 1)
    if images.shape != (len(labels), 28, 28) or labels.max() > 9:
        raise DataError(
            f"the {split} files in {folder} are not MNIST: the images are {tuple(images.shape)}, "
            f"and there are {len(labels)} labels up to {labels.max()}."
        )
    return TensorDataset(images.unsqueeze(1).div(255).sub_(MEAN).div_(DEVIATION), labels.long())


def read_idx(folder: Path, stem: str, dimensions: int) -> torch.Tensor:
    """Finds the file at any depth, plain or gzipped."""
    name = f"{stem}-idx{dimensions}-ubyte"
    path = min((path for end in ("", ".gz") for path in folder.rglob(name + end) if path.is_file()), default=None)
    if path is None:
        raise FileNotFoundError(
            f"{folder} holds neither {name} nor {name}.gz. Point inputs.train at MNIST's IDX files."
        )
    header = struct.Struct(f">{1 + dimensions}I")
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = header.unpack_from(data)
    except (gzip.BadGzipFile, zlib.error, EOFError, struct.error) as error:
        raise DataError(f"{path} is damaged: {error}") from error
    if magic != 0x800 + dimensions or not all(shape) or len(data) != header.size + math.prod(shape):
        raise DataError(f"{path} is empty, cut short or not an IDX file of bytes.")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8, offset=header.size).view(shape)


def download(job: runtime.Job, folder: Path) -> Path:
    from torchvision.datasets import MNIST

    # Rank 0 goes first, since hosts that share a disk would write the same files.
    for my_turn in (job.is_main, job.local_rank == 0):
        if my_turn:
            try:
                MNIST(folder, download=True)
            except RuntimeError as error:
                raise RuntimeError(
                    "there is no `train` channel, and MNIST could not be downloaded. Set inputs.train to its IDX files."
                ) from error
        job.gather(None)
    return folder / "MNIST"


if __name__ == "__main__":
    main()
