"""The files in a checkpoint of `job.loop`, and which rows of a sharded tensor each rank's file holds."""

from __future__ import annotations

STATE_FILE = "state.json"
TENSOR_FILE = "tensors.safetensors"


def shard_file(rank: int) -> str:
    return f"shard-{rank:05d}.safetensors"


def shard_rows(length: int, rank: int, world_size: int) -> range:
    """A rank's share of a dimension, as DTensor cuts it."""
    share = -(-length // world_size)
    return range(length)[rank * share : (rank + 1) * share]
