"""Two model folders read as equal only where all that matters in them was compared."""

import argparse
import math

import numpy
import pytest
import torch

from launcher.runtime.checkpoints.tensors.tensorfile import serialized
from launcher.runtime.compare_weights import compare
from launcher.workflows.drill.verdicts import caveats, judge, why_nothing_shown

ONES = torch.ones(4)
SAFETENSORS = b"".join(serialized({"w": ONES}))


@pytest.fixture
def compared(tmp_path):
    """Each folder gets a file with that content, or none for None, beside one that is the same in both."""

    def compared(one, other, name="model.pt", common=ONES):
        for folder, content in ((tmp_path / "one", one), (tmp_path / "other", other)):
            folder.mkdir()
            torch.save(common, folder / "common.pt")
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
            elif isinstance(content, numpy.ndarray):
                numpy.save(folder / name, content)
            elif content is not None:
                torch.save(content, folder / name)
        return compare(tmp_path / "one", tmp_path / "other")

    return compared


def sparse(place, value):
    return torch.sparse_coo_tensor([[place], [place]], [value], (10**7, 10**7), check_invariants=True)


@pytest.mark.parametrize(
    ("one", "other", "name", "words"),
    [
        (ONES, b"PK\x03\x04 cut short", "model.pt", "only one run's model.pt can be read"),
        (b"PK\x03\x04 cut short", ONES, "model.pt", "can be read"),
        (ONES, b"", "model.pt", "can be read"),
        (ONES, argparse.Namespace(), "model.pt", "can be read"),
        (argparse.Namespace(), b"PK\x03\x04 cut short", "model.pt", "can be read"),
        (SAFETENSORS, SAFETENSORS[:-2], "model.safetensors", "can be read"),
        (b'{"layers": 2}', b'{"lay', "config.json", "can be read"),
        (argparse.Namespace(), None, "best.pt", "only one run has best.pt"),
        (None, b"words", "vocab.txt", "only one run has vocab.txt"),
        ({"a": ONES, "b": ONES}, {"a": ONES}, "model.pt", "only one run has the tensor model.pt: b"),
        ({"a": ONES}, {"a": None}, "model.pt", "only one run has the tensor"),
        (ONES, ONES.half(), "model.pt", "torch.float32 [4] in one run and torch.float16 [4]"),
        (ONES, ONES.view(2, 2), "model.pt", "[2, 2]"),
        (ONES, ONES * math.nan, "model.pt", "in one run only"),
        (ONES * math.inf, ONES * -math.inf, "model.pt", "in one run only"),
        ({1: ONES, "1": ONES}, {1: ONES * 2, "1": ONES}, "model.pt", "most in model.pt: 1"),
        (torch.tensor(10**6), torch.tensor(10**6 + 1), "model.pt", "by up to 1,"),
        (torch.tensor(2**60), torch.tensor(2**60 + 1), "model.pt", "by up to 1,"),
        (torch.tensor([True]), torch.tensor([False]), "model.pt", "by up to 1,"),
        (torch.tensor([-1e9, 0.5]), torch.tensor([-1e9, 0.75]), "model.pt", "by up to 0.25"),
        (ONES.to(torch.float8_e5m2), (ONES * 2).to(torch.float8_e5m2), "model.pt", "by up to 1,"),
        (ONES * 1j, ONES * -1j, "model.pt", "by up to 2,"),
        (sparse(1, 3.0), sparse(2, 3.0), "model.pt", "by up to 3,"),
        (numpy.ones(2, ">f4"), numpy.zeros(2, ">f4"), "model.npy", "by up to 1,"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_these_diverge(compared, one, other, name, words):
    ruling = judge(compared(one, other, name))
    assert ruling.verdict == "diverged"
    assert words in ruling.reason


@pytest.mark.parametrize(
    ("one", "other", "name", "value"),
    [
        ({"head": {"scale": [0.5]}}, {"head": {"scale": [0.6]}}, "model.pt", "model.pt: head.scale.0"),
        ({"step": 3}, {}, "model.pt", "model.pt: step"),
        (argparse.Namespace(w=ONES), argparse.Namespace(w=ONES * 2), "model.pt", "model.pt"),
        (numpy.array(["cat"]), numpy.array(["dog"]), "labels.npy", "labels.npy"),
    ],
)
def test_what_is_no_readable_tensor_is_compared_too(compared, one, other, name, value):
    assert compared(one, other, name).values == [value]


def test_equal_contents_are_identical_and_what_was_left_out_is_named(compared):
    content = {"table": sparse(1, 3.0), "history": torch.tensor([1, math.nan]), "best": math.nan, "tags": {"a", "b"}}
    found = compared(b"took 3 s", b"took 4 s", "notes.txt", common=content)
    assert (judge(found).verdict, found.values, why_nothing_shown(found)) == ("identical", [], None)
    assert "leaves them out: notes.txt. Both runs have a NaN in: common.pt: history." in caveats(found)


def test_settings_in_a_pickle_may_differ(compared):
    found = compared(argparse.Namespace(folder="a"), argparse.Namespace(folder="b"), "training_args.bin")
    assert (judge(found).verdict, found.values, found.unread) == ("identical", [], ["training_args.bin"])


def test_weights_that_blew_up_in_both_runs_show_nothing(compared):
    assert "nothing but NaN in model.pt" in why_nothing_shown(compared(ONES * math.nan, ONES * math.nan))


def test_empty_tensors_show_nothing(compared):
    assert "no tensors to compare" in why_nothing_shown(compared(None, None, common=torch.empty(0)))
