"""Small made-up shards, for trying the BERT script without a corpus."""

from __future__ import annotations

import random
from itertools import islice
from pathlib import Path

from language.pairs import Document, Recipe, SpecialTokens, make_examples
from language.shards import VOCABULARY_FILE, write_shard

_SPECIAL = ["[PAD]", "[CLS]", "[SEP]", "[MASK]"]
_WORDS = 124
_TOPIC_WORDS = 8


def write_generated_shards(folder: Path, max_seq_length: int) -> None:
    """The same files on every rank. Each document keeps to a few words, so the context tells something."""
    rng = random.Random(0)
    vocabulary = [*_SPECIAL, *(f"word{number}" for number in range(_WORDS))]
    (folder / VOCABULARY_FILE).write_text("".join(f"{word}\n" for word in vocabulary), encoding="utf-8")
    recipe = Recipe(max_seq_length, max_seq_length, len(vocabulary), SpecialTokens(cls=1, sep=2, mask=3))

    def document() -> Document:
        first = rng.randrange(len(_SPECIAL), len(vocabulary) - _TOPIC_WORDS + 1)
        topic = range(first, first + _TOPIC_WORDS)
        return [rng.choices(topic, k=rng.randint(4, 12)) for _ in range(max_seq_length // 4 + 1)]

    for name, rows in [("training", 512), ("test", 64)]:
        examples = islice(make_examples([document() for _ in range(rows // 2)], recipe, rng), rows)
        write_shard(folder / f"{name}.hdf5", list(examples), padded_to=None)
