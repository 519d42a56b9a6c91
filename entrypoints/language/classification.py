"""Labelled texts for the Trainer script, and a small model for trying it without a download."""

from __future__ import annotations

import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common.errors import DataError
from language.sizes import SIZES

Row = dict[str, Any]

_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def read_splits(folder: Path) -> tuple[list[Row], list[Row]]:
    """The rows of train.jsonl, and of validation.jsonl if there is one."""
    training, validation = folder / "train.jsonl", folder / "validation.jsonl"
    if not training.is_file():
        raise FileNotFoundError(f'{training} does not exist. It needs lines like {{"text": "...", "label": "..."}}.')
    rows = _read_rows(training)
    labels = {row["label"] for row in rows}
    if len(labels) < 2:
        raise DataError(f"{training} has {len(labels)} distinct label(s), and classification needs two or more.")
    held_out = _read_rows(validation) if validation.is_file() else []
    if unseen := sorted({row["label"] for row in held_out} - labels):
        raise DataError(f"{validation} has labels that {training.name} lacks: {unseen[:5]}. Add or remove them.")
    return rows, held_out


def _read_rows(path: Path) -> list[Row]:
    rows = []
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except ValueError as error:
                raise DataError(f"{path}:{number} is not JSON ({error}). Put one object on each line.") from error
            match row:
                case {"text": str(text), "label": str() | int() as label}:
                    rows.append({"text": text, "label": str(label)})
                case _:
                    raise DataError(f'{path}:{number} needs a string "text" and a string or integer "label".')
    return rows


def generated_splits() -> tuple[list[Row], list[Row]]:
    """Filler words, among which a few tell the topic."""
    rng = random.Random(0)
    topics = {"food": "bread soup salt rice", "sea": "wave ship tide reef", "sky": "cloud star moon wind"}
    filler = ["the", "a", "of", "and", "near", "with", "old", "small", "was", "is"]

    def row() -> Row:
        label = rng.choice(list(topics))
        words = rng.choices(filler, k=rng.randint(4, 12)) + rng.choices(topics[label].split(), k=2)
        rng.shuffle(words)
        return {"text": " ".join(words), "label": label}

    return [row() for _ in range(1000)], [row() for _ in range(101)]


def small_model(rows: Sequence[Row], **settings: Any) -> tuple[Any, Any]:
    """An untrained two-layer BERT, and a tokenizer that knows the rows' commonest words."""
    from transformers import BertConfig, BertForSequenceClassification, BertTokenizer

    counts = Counter(word for row in rows for word in re.findall(r"\w+|\S", row["text"].lower()))
    words = _SPECIAL_TOKENS + [word for word, _ in counts.most_common(8000)]
    config = BertConfig(vocab_size=len(words), **SIZES["tiny"], **settings)
    tokenizer = BertTokenizer(
        vocab={word: number for number, word in enumerate(words)}, model_max_length=config.max_position_embeddings
    )
    return BertForSequenceClassification(config), tokenizer
