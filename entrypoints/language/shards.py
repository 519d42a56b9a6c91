"""BERT's HDF5 shards, in NVIDIA's classic layout and in MLPerf's variable-length one."""

from __future__ import annotations

import bisect
import functools
import os
import re
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from common.errors import DataError

VOCABULARY_FILE = "vocab.txt"
_SUFFIXES = (".hdf5", ".h5")
_HELD_OUT_WORDS = {"test", "eval", "val", "validation"}
# Training reads single rows in random order, and each read inflates the whole chunk that holds the row.
_CHUNK_ROWS = 16
_SLOW_CHUNK_ROWS = 512


class Example(NamedTuple):
    """One row without its padding. The fields have the names of the shards' columns."""

    input_ids: Any
    segment_ids: Any
    masked_lm_positions: Any
    masked_lm_ids: Any
    next_sentence_labels: int  # 1 for a random pair


def find_shards(folder: Path) -> tuple[list[Path], list[Path]]:
    """The training shards and the held-out shards anywhere below a folder."""
    paths = sorted(path for path in folder.rglob("*") if path.suffix in _SUFFIXES and not path.name.startswith("."))
    training: list[Path] = []
    held_out: list[Path] = []
    for path in paths:
        words = re.findall("[a-z]+", str(path.relative_to(folder)).lower())
        (held_out if _HELD_OUT_WORDS.intersection(words) else training).append(path)
    return training, held_out


class Shards:
    """The rows of many files as one map-style dataset, so neither their number nor their sizes matter to the ranks.

    It keeps one row count a file, and reads a row when it is asked for.
    """

    def __init__(self, paths: Sequence[Path], *, max_seq_length: int, vocabulary_size: int) -> None:
        self._paths = list(paths)
        self._max_seq_length = max_seq_length
        self._vocabulary_size = vocabulary_size
        surveys = [_survey(path, max_seq_length) for path in paths]
        self._starts = list(accumulate((rows for rows, _ in surveys), initial=0))
        self.slow_files = [path for path, (_, chunk) in zip(paths, surveys, strict=True) if chunk > _SLOW_CHUNK_ROWS]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Example:
        number = bisect.bisect_right(self._starts, index) - 1
        path, row = self._paths[number], int(index) - self._starts[number]
        try:
            example = _read_row(_open_columns(path, os.getpid()), row)
        except OSError as error:
            raise DataError(f"{path}: row {row} is damaged ({error}). Copy the file again, or remove it.") from error
        if fault := self._fault_in(example):
            raise DataError(f"{path}: row {row} {fault}")
        return example

    def _fault_in(self, example: Example) -> str | None:
        # On a GPU each of these would be a device-side assertion that names neither file nor row.
        tokens, segments, positions, answers, label = example
        if len(tokens) > self._max_seq_length:
            return (
                f"has {len(tokens)} tokens, but --max-seq-length is {self._max_seq_length}. "
                "Raise it, or use shards made for that length."
            )
        if not len(tokens) or len(segments) != len(tokens) or len(answers) != len(positions):
            return "is empty, or its columns differ in length. Make the shard again."
        if not (_within(tokens, self._vocabulary_size) and _within(answers, self._vocabulary_size)):
            return (
                f"has a token id outside the model's vocabulary of {self._vocabulary_size}. "
                f"Put the shards' {VOCABULARY_FILE} beside them, or set vocab_size in --config-file."
            )
        if not (_within(positions, len(tokens)) and _within(segments, 2) and label in (0, 1)):
            return "has a masked position past its end, or a segment or label other than 0 and 1. Make the shard again."
        return None


def write_shard(path: Path, examples: Sequence[Example], *, padded_to: tuple[int, int] | None) -> None:
    """Writes the classic layout, padded to (tokens, predictions), or with None the variable-length one."""
    tokens, segments, positions, answers, labels = zip(*examples, strict=True)
    length, predictions = padded_to or (0, 0)
    columns = {
        "input_ids": (tokens, np.int32, length),
        "segment_ids": (segments, np.int8, length),
        "masked_lm_positions": (positions, np.int32, predictions),
        "masked_lm_ids": (answers, np.int32, predictions),
    }
    if padded_to:
        columns["input_mask"] = (tuple([1] * len(row) for row in tokens), np.int8, length)
    with h5py.File(path, "w") as file:
        file["next_sentence_labels"] = np.array(labels, np.int8)
        for name, (rows, dtype, width) in columns.items():
            if padded_to:
                table = np.zeros((len(rows), width), dtype)
                for line, row in zip(table, rows, strict=True):
                    line[: len(row)] = row
                _write_table(file, name, table)
            else:
                ragged = np.fromiter((np.asarray(row, dtype) for row in rows), h5py.vlen_dtype(dtype))
                file.create_dataset(name, data=ragged)


def rechunk_shard(source: Path, target: Path) -> None:
    """Copies a shard, with its tables in chunks small enough for random reads."""
    with _opened(source) as old, h5py.File(target, "w") as new:
        for name, item in old.items():
            if isinstance(item, h5py.Dataset) and item.ndim == 2 and item.size:
                _write_table(new, name, item[:])
            elif name == "next_sentence_labels":
                new[name] = item[:]
            else:
                old.copy(item, new)


def _write_table(file: h5py.File, name: str, table: np.ndarray) -> None:
    file.create_dataset(name, data=table, compression="gzip", chunks=table[:_CHUNK_ROWS].shape)


def _opened(path: Path) -> h5py.File:
    try:
        # Rows come in random order, so a chunk cache would take memory for every open file and never be hit.
        # Mounted S3 and Lustre channels may refuse file locks.
        return h5py.File(path, "r", rdcc_nbytes=0, locking=False)
    except OSError as error:
        raise DataError(f"{path} is not a whole HDF5 file ({error}). Copy it again, or remove it.") from error


def _survey(path: Path, max_seq_length: int) -> tuple[int, int]:
    """Checks all that can be known of a shard without reading its rows. Gives their number, and that in a chunk."""
    with _opened(path) as file:
        shapes = {name: item.shape for name, item in file.items() if isinstance(item, h5py.Dataset)}
        chunks = file["input_ids"].chunks if "input_ids" in shapes else None
    if "packed_input_len" in shapes:
        raise DataError(
            f"{path} is in MLPerf's packed layout, with several sequences to a row, which is not supported. "
            "Use MLPerf's unpacked variable-length shards."
        )
    is_classic = len(shapes.get("input_ids", ())) == 2
    needed = [*Example._fields, *(["input_mask"] if is_classic else [])]
    if missing := [name for name in needed if not shapes.get(name)]:
        raise DataError(f"{path} is not a BERT shard: it has no column {', '.join(missing)}. Remove it.")
    rows = {name: shapes[name][0] for name in needed}
    if len(set(rows.values())) > 1:
        raise DataError(f"{path}: the columns differ in their numbers of rows, {rows}. Make the shard again.")
    if is_classic and (length := shapes["input_ids"][1]) != max_seq_length:
        raise DataError(
            f"{path} holds sequences of {length} tokens, but --max-seq-length is {max_seq_length}. "
            f"Set it to {length}, or use shards made for {max_seq_length}."
        )
    return rows["input_ids"], chunks[0] if is_classic and chunks else 1


@functools.lru_cache(maxsize=256)
def _open_columns(path: Path, process: int) -> dict[str, h5py.Dataset]:
    """`process` is only part of the cache's key: a forked loader worker must not use its parent's handles."""
    file = _opened(path)
    return {name: file[name] for name in (*Example._fields, "input_mask") if name in file}


def _read_row(columns: dict[str, h5py.Dataset], row: int) -> Example:
    tokens, segments, positions, answers, label = (columns[name][row] for name in Example._fields)
    if "input_mask" in columns:
        length = np.count_nonzero(columns["input_mask"][row])
        tokens, segments = tokens[:length], segments[:length]
    # Position 0 is [CLS], which is never masked, so it marks the padding.
    if len(padding := np.flatnonzero(positions == 0)):
        positions, answers = positions[: padding[0]], answers[: padding[0]]
    return Example(tokens, segments, positions, answers, int(label))


def _within(values: np.ndarray, limit: int) -> bool:
    return not len(values) or bool(values.min() >= 0 and values.max() < limit)
