from pathlib import Path

import pytest
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset

from launcher.runtime.frameworks.batch_plan import BatchPlan
from launcher.runtime.frameworks.batches import MicroBatches, Source
from launcher.runtime.training.data.samples import SampleError, load_sample
from launcher.runtime.training.data.skipping import BadSamples
from launcher.runtime.training.peers import Peers


class Broken(Dataset):
    def __init__(self, error=None, **lists):
        self.error = error or ValueError("bad header")
        vars(self).update(lists)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:
            raise self.error
        return index


FOLDER = Broken(samples=[("a.jpg", 0), ("b.jpg", 1)])


@pytest.mark.parametrize(
    ("dataset", "index", "named"),
    [
        (Broken(), 1, "sample 1"),
        (FOLDER, 1, "sample 1 (b.jpg)"),
        (Broken(imgs=[Path("a"), Path("x\ny")]), 1, r"sample 1 (x\ny)"),
        (Broken(OSError(5, "I/O error", "label.txt"), imgs=["a.jpg", "b.jpg"]), 1, "sample 1 (label.txt)"),
        (Subset(ConcatDataset([Broken(), FOLDER]), [3]), 0, "sample 0 (b.jpg)"),
        (Broken(samples=["A sentence.", "And another"]), 1, "sample 1"),
        (Broken(files=["one.tar", "two.tar", "three.tar"]), 1, "sample 1"),
        (Broken(samples={"a": 1, "b": 2}), 1, "sample 1"),
    ],
)
def test_a_sample_is_named_by_its_index_and_by_its_file_where_that_is_known(dataset, index, named):
    with pytest.raises(SampleError) as raised:
        load_sample(dataset, index)
    cause = raised.value.__cause__
    assert str(raised.value) == f"{named} cannot be loaded:\n{type(cause).__name__}: {cause}"


def test_a_lack_of_memory_is_no_fault_of_the_sample():
    with pytest.raises(MemoryError):
        load_sample(Broken(MemoryError()), 1)


@pytest.mark.parametrize("dataset", [FOLDER, Subset(FOLDER, [0, 1])], ids=["singly", "together"])
def test_a_frameworks_loader_names_it_too(dataset):
    batches = MicroBatches(Source.of(DataLoader(dataset, batch_size=2), Peers()), BatchPlan(2, 2), 0, Peers())
    with pytest.raises(SampleError, match=r"sample 1 \(b.jpg\)"):
        list(batches.load(0, 0))


@pytest.mark.parametrize("limit", [True, -1, 0.01, None])
def test_the_limit_is_a_whole_number(limit):
    with pytest.raises(ValueError, match=f"skip_bad_samples={limit}"):
        BadSamples(limit, Peers(), None)
