"""Batches of a streamed dataset, which come from the workers in shared memory that is used again."""

import os

import numpy as np
import pytest
import torch

from launcher import runtime
from launcher.runtime.training.data import batches, slots
from launcher.runtime.training.data.streaming import mounts, token_files
from tests.support.shard_files import number_of, write_shards


def varied(sample):
    number = number_of(sample)
    image = torch.rand(3, 64, 64).to(torch.bfloat16)
    return {"image": image, "mask": np.full((128, 64), number % 2 == 0), "rest": (number, torch.tensor([number]))}


def loaded(dataset, workers):
    requests = (batches.BatchRequest(range(at, at + 4), (0,), (0,)) for at in range(0, len(dataset), 4))
    wanted = ((each, [*map(dataset.in_file_order, each.indices)]) for each in requests)
    return batches.load_batches(dataset, batches.with_samples(dataset, wanted), None, workers, torch.device("cpu"))


@pytest.fixture
def dataset(tmp_path):
    return runtime.shards(write_shards(tmp_path, "tar", [80, 80]), varied)


@pytest.mark.parametrize("slot_bytes", [1 << 20, 128])
def test_batches_that_the_script_keeps_are_never_overwritten(dataset, monkeypatch, slot_bytes):
    monkeypatch.setattr(slots, "_SLOT_BYTES", slot_bytes)
    torch.testing.assert_close(list(loaded(dataset, 2)), list(loaded(dataset, 0)), rtol=0, atol=0)


def test_a_view_keeps_its_slot_also_when_a_fork_drops_it(dataset):
    coming = loaded(dataset, 1)
    view = next(coming)["image"][0]
    expected = view.clone()
    if not (child := os.fork()):
        del view
        os._exit(0)
    os.waitpid(child, 0)
    places = {batch["image"].data_ptr() for batch in coming if not batch["image"].is_shared()}
    assert torch.equal(view, expected) and 0 < len(places) < slots._SLOTS_BACK


def test_the_slots_go_with_their_loader(dataset):
    before = set(slots._slots)
    assert sum(1 for _ in loaded(dataset, 2)) == 40
    assert set(slots._slots) <= before


def test_tokens_on_a_mount_are_the_same_windows(tmp_path, monkeypatch):
    for number in range(3):
        np.arange(number, number + 10_001, dtype="<u2").tofile(tmp_path / f"{number}.bin")
    dataset = runtime.tokens(tmp_path, length=5, dtype="uint16")
    mapped = list(loaded(dataset, 0))
    for module in (mounts, token_files):
        monkeypatch.setattr(module, "is_on_fuse", lambda path: True)
    torch.testing.assert_close(list(loaded(dataset, 0)), mapped)
