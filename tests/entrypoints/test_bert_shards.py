"""Reading BERT's shards, and the command that makes them. Nothing here imports torch."""

import random
import re
import subprocess
import sys
import tracemalloc

import h5py
import numpy as np
import pytest

from bert_shards import groups_of
from common.errors import DataError
from language.pairs import Recipe, SpecialTokens, make_examples
from language.shards import Shards, find_shards
from tests.support.command import REPOSITORY

CLS, SEP, MASK = 1, 2, 3
TWO_ROWS = [
    ([1, 3, 2, 7, 2], [0, 0, 0, 1, 1], [1], [9], 1),
    ([1, 5, 3, 2, 3, 3, 8, 2], [0, 0, 0, 0, 1, 1, 1, 1], [2, 4, 5], [6, 0, 4], 0),
]


def classic(path, copies=1, **changes):
    """As NVIDIA's script writes it, with no help from our writer."""
    columns = {
        "input_ids": np.array([[1, 3, 2, 7, 2, 0, 0, 0], [1, 5, 3, 2, 3, 3, 8, 2]], "i4"),
        "input_mask": np.array([[1, 1, 1, 1, 1, 0, 0, 0], [1] * 8], "i1"),
        "segment_ids": np.array([[0, 0, 0, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1, 1]], "i1"),
        "masked_lm_positions": np.array([[1, 0, 0], [2, 4, 5]], "i4"),
        "masked_lm_ids": np.array([[9, 0, 0], [6, 0, 4]], "i4"),
        "next_sentence_labels": np.array([1, 0], "i1"),
    } | changes
    with h5py.File(path, "w") as file:
        for name, data in columns.items():
            if data is not None:
                file.create_dataset(name, data=np.tile(data, (copies, 1)[: np.ndim(data)]), compression="gzip")
    return path


def variable(path, *more):
    with h5py.File(path, "w") as file:
        for number, name in enumerate(["input_ids", "segment_ids", "masked_lm_positions", "masked_lm_ids", *more]):
            column = file.create_dataset(name, (2,), h5py.vlen_dtype("i2"))
            column[0], column[1] = (row[number % 4] for row in TWO_ROWS)
        file["next_sentence_labels"] = np.array([1, 0], "i1")
    return path


def opened(*paths, length=8, vocabulary=10):
    return Shards(paths, max_seq_length=length, vocabulary_size=vocabulary)


def rows_of(shards):
    return [tuple(np.asarray(field).tolist() for field in shards[index]) for index in range(len(shards))]


def command(*arguments, expect=0):
    script = REPOSITORY / "entrypoints/bert_shards.py"
    done = subprocess.run([sys.executable, script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == expect and "Traceback" not in done.stderr, done.stderr
    return done.stderr


def test_both_layouts_and_unequal_or_empty_shards_read_as_one_dataset(tmp_path):
    paths = classic(tmp_path / "a.hdf5", 3), classic(tmp_path / "b.hdf5", 0), variable(tmp_path / "c.hdf5")
    assert rows_of(opened(*paths)) == TWO_ROWS * 4


def test_memory_does_not_grow_with_the_corpus(tmp_path):
    path = classic(tmp_path / "big.hdf5", 100_000)
    tracemalloc.start()
    shards = opened(*[path] * 10)
    last = shards[len(shards) - 1]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(shards), last.input_ids.tolist()) == (2_000_000, TWO_ROWS[1][0])
    assert peak < 200_000  # one byte for each row of one file


def test_held_out_shards_are_known_by_whole_words_below_the_folder(tmp_path):
    training = ["contest_training_0.hdf5", "part_00001_of_04320.hdf5"]
    held_out = ["eval_varlength/part.h5", "wiki_test_0.hdf5"]
    folder = tmp_path / "test"
    (folder / "eval_varlength").mkdir(parents=True)
    for name in [*training, *held_out, "vocab.txt", "._part.hdf5"]:
        (folder / name).touch()
    assert find_shards(folder) == ([folder / name for name in training], [folder / name for name in held_out])


def truncated(path):
    path.write_bytes(classic(path).read_bytes()[:-20])


def damaged(path):
    with h5py.File(classic(path)) as file:
        start = file["input_ids"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as raw:
        raw.seek(start)
        raw.write(b"\xff" * 8)


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (truncated, {}, "not a whole HDF5 file"),
        (damaged, {}, "row 0 is damaged"),
        (lambda path: variable(path, "packed_input_len", "packed_masked_lm_len"), {}, "packed layout"),
        (classic, {"length": 16}, "sequences of 8 tokens, but --max-seq-length is 16"),
        (variable, {"length": 6}, "row 1 has 8 tokens, but --max-seq-length is 6"),
        (classic, {"vocabulary": 9}, "row 0 has a token id outside"),
        (lambda path: classic(path, input_mask=None), {}, "no column input_mask"),
        (lambda path: classic(path, next_sentence_labels=[1]), {}, "differ in their numbers of rows"),
        (lambda path: classic(path, masked_lm_positions=[[5, 0, 0]] * 2), {}, "row 0 has a masked position past"),
    ],
)
def test_a_bad_shard_is_named(tmp_path, write, options, message):
    write(path := tmp_path / "bad.hdf5")
    with pytest.raises(DataError, match=f"^{re.escape(str(path))}.*{message}"):
        rows_of(opened(path, **options))


def test_examples_follow_the_masking_and_pairing_recipe():
    # Token 1000 d + n is the nth of document d, so each pair shows where it came from.
    documents = [[range(1000 * d + n, 1000 * d + n + 10) for n in range(0, 900, 10)] for d in range(1, 101)]
    recipe = Recipe(64, 10, 200_000, SpecialTokens(CLS, SEP, MASK))
    examples = list(make_examples(documents, recipe, random.Random(0)))
    fates = []
    for shown, segments, positions, answers, is_random in examples:
        tokens = np.array(shown)
        tokens[positions] = answers
        cut = segments.index(1)
        assert len(tokens) == len(segments) <= 64 and len(positions) <= 10
        assert [shown[0], shown[cut - 1], shown[-1]] == [CLS, SEP, SEP]
        first, second = tokens[1 : cut - 1], tokens[cut:-1]
        assert (np.diff(first) == 1).all() and (np.diff(second) == 1).all()
        assert is_random == (first[0] // 1000 != second[0] // 1000)
        assert is_random or first[-1] < second[0]
        fates += ["mask" if shown[at] == MASK else "kept" if shown[at] == tokens[at] else "other" for at in positions]
    assert len(fates) / sum(len(one.input_ids) for one in examples) == pytest.approx(0.15, abs=0.01)
    shares = [fates.count(fate) / len(fates) for fate in ("mask", "kept", "other")]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.01)
    assert np.mean([one.next_sentence_labels for one in examples]) == pytest.approx(0.5, abs=0.04)
    assert 0.05 < np.mean([len(one.input_ids) < 60 for one in examples]) < 0.2


@pytest.mark.parametrize("documents", range(2, 9))
@pytest.mark.parametrize("tokens", [1, 3, 100])
def test_every_document_lands_in_one_group_with_a_partner(documents, tokens):
    given = [[[number]] for number in range(documents)]
    groups = list(groups_of(given, tokens))
    assert [document for group in groups for document in group] == given
    assert all(2 <= len(group) <= max(2, tokens) + 1 for group in groups)


def test_the_command_makes_the_same_rows_in_either_layout(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("\n\n".join(['The cat sat\ndown. "A dog ran!" Was the café shut?'] * 8), encoding="utf-8")
    shared = text, "--held-out", text, "--max-seq-length", 24, "--shard-tokens", 60, "--duplicates", 3
    command(*shared, "--learn-vocabulary", 200, "--output", tmp_path / "a")
    command(*shared, "--vocabulary", tmp_path / "a/vocab.txt", "--layout", "variable", "--output", tmp_path / "b")

    words = (tmp_path / "b/vocab.txt").read_text(encoding="utf-8").splitlines()
    assert {"[MASK]", "cafe", "the"} <= set(words)
    (training, held_out), (ragged, _) = find_shards(tmp_path / "a"), find_shards(tmp_path / "b")
    assert len(training) == len(held_out) == 2
    rows = rows_of(opened(*training, length=24, vocabulary=len(words)))
    assert rows == rows_of(opened(*ragged, length=24, vocabulary=len(words)))
    assert len(rows) > 2 * len(opened(*held_out, length=24))
    with h5py.File(training[0], locking=False) as padded, h5py.File(ragged[0], locking=False) as unpadded:
        assert (padded["input_ids"].shape[1:], unpadded["input_ids"].shape[1:]) == ((24,), ())


def test_rechunking_keeps_the_rows_and_ends_the_warning(tmp_path):
    old = classic(tmp_path / "training.hdf5", 20_000)
    command("--rechunk", old, "--output", tmp_path / "new")
    new = tmp_path / "new/training.hdf5"
    assert opened(old, new).slow_files == [old]
    with h5py.File(old) as before, h5py.File(new) as after:
        assert list(before) == list(after)
        assert all(np.array_equal(before[name], after[name]) for name in before)


@pytest.mark.parametrize(
    ("content", "message"), [(b"Only one. Document here.", "two documents or more"), (b"caf\xe9", "not UTF-8")]
)
def test_unusable_text_is_named_and_leaves_no_shards(tmp_path, content, message):
    (good := tmp_path / "good.txt").write_text("One. Two.\n\nThree. Four.")
    (bad := tmp_path / "bad.txt").write_bytes(content)
    error = command(good, "--held-out", bad, "--learn-vocabulary", 50, "--output", tmp_path / "out", expect=1)
    assert str(bad) in error and message in error
    assert not list((tmp_path / "out").iterdir())


def test_the_command_leaves_existing_files_alone(tmp_path):
    (text := tmp_path / "text.txt").write_text("One.\n\nTwo.")
    assert "not an empty folder" in command(text, "--output", tmp_path, expect=2)


def test_paragraphs_that_are_taken_for_documents_get_a_warning(tmp_path):
    (tmp_path / "books.txt").write_text(("TITLE\n" + "One two three. Four five six.\n\n" * 100) * 2)
    arguments = [tmp_path / "books.txt", "--learn-vocabulary", 100, "--duplicates", 1]
    assert "set --document-boundary" in command(*arguments, "--output", tmp_path / "paragraphs")
    assert "warning" not in command(*arguments, "--output", tmp_path / "books", "--document-boundary", "^TITLE$")
