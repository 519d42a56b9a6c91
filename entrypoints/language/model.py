"""Transformers' BERT with a pretraining loss that scores the vocabulary at the masked positions only."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers import BertConfig, BertForPreTraining

from language.shards import Example

Batch = dict[str, torch.Tensor]

# Tensor cores want sizes that are multiples of this.
_ALIGNMENT = 8


class Bert(BertForPreTraining):
    """Has exactly the parameters of BertForPreTraining, so either loads the other's weights."""

    def forward(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Vocabulary logits for each masked token, and next-sentence logits for each row."""
        encoded = self.bert(batch["input_ids"], batch["attention_mask"], batch["segment_ids"])
        masked = encoded.last_hidden_state.flatten(0, 1).index_select(0, batch["masked_places"])
        return self.cls(masked, encoded.pooler_output)


def build_bert(settings: dict[str, Any]) -> Bert:
    config = BertConfig(**settings | {"architectures": [BertForPreTraining.__name__], "use_cache": False})
    config.vocab_size = _aligned(config.vocab_size)
    return Bert(config)


def unknown_settings(settings: dict[str, Any]) -> list[str]:
    """BertConfig takes any key, so a misspelt one would pass in silence."""
    config = BertConfig()
    return [key for key in settings if not hasattr(config, key)]


def pretraining_loss(logits: tuple[torch.Tensor, torch.Tensor], batch: Batch) -> torch.Tensor:
    """The mean over the masked tokens plus the mean over the pairs."""
    words, pairs = logits
    # A plain mean would be NaN for a batch in which nothing is masked.
    masked = F.cross_entropy(words.float(), batch["masked_ids"], reduction="sum") / max(1, len(words))
    return masked + F.cross_entropy(pairs.float(), batch["next_sentence_labels"])


def collate(examples: Sequence[Example]) -> Batch:
    """Pads to the longest row. Masked tokens are listed here, as finding them on a GPU would make the host wait."""
    length = _aligned(max(len(example.input_ids) for example in examples))
    tokens, segments, attention = np.zeros((3, len(examples), length), np.int64)
    for row, example in enumerate(examples):
        end = len(example.input_ids)
        tokens[row, :end], segments[row, :end], attention[row, :end] = example.input_ids, example.segment_ids, 1
    places = [np.asarray(one.masked_lm_positions, np.int64) + row * length for row, one in enumerate(examples)]
    arrays = {
        "input_ids": tokens,
        "segment_ids": segments,
        "attention_mask": attention,
        "masked_places": np.concatenate(places),
        "masked_ids": np.concatenate([example.masked_lm_ids for example in examples]).astype(np.int64),
        "next_sentence_labels": np.array([example.next_sentence_labels for example in examples], np.int64),
    }
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
