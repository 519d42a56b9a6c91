"""Reads plain text as documents of sentences, and finds or learns its WordPiece vocabulary."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers.implementations import BertWordPieceTokenizer

from common.errors import DataError
from language.pairs import Document, SpecialTokens
from language.shards import VOCABULARY_FILE

_SENTENCE_END = re.compile(r"(?:(?<=[.!?])|(?<=[.!?][\"')]))\s+")


def read_documents(paths: Iterable[Path], boundary: re.Pattern[str]) -> Iterator[list[str]]:
    """Each document's sentences. A document ends with its file, or at a line that matches `boundary`."""
    for path in paths:
        lines: list[str] = []
        with path.open(encoding="utf-8-sig") as file:
            try:
                for line in map(str.strip, file):
                    if boundary.search(line):
                        yield _SENTENCE_END.split(" ".join(lines))
                        lines = []
                    else:
                        lines.append(line)
            except UnicodeDecodeError as error:
                raise DataError(f"{path} is not UTF-8 text ({error.reason}). Convert it with iconv.") from error
        yield _SENTENCE_END.split(" ".join(lines))


def load_tokenizer(source: str, *, cased: bool) -> BertWordPieceTokenizer:
    """`source` is a vocab.txt, or the name of a model on the Hugging Face Hub that has one."""
    try:
        path = source if Path(source).is_file() else hf_hub_download(source, VOCABULARY_FILE)
    except (OSError, ValueError) as error:
        raise DataError(
            f"--vocabulary {source} is not a file, and the Hub gave no {VOCABULARY_FILE} for that name: {error}"
        ) from error
    try:
        return BertWordPieceTokenizer(path, lowercase=not cased)
    except Exception as error:  # the library raises plain Exception for a file that is not text
        raise DataError(f"{path} is not a BERT vocabulary with one token to a line: {error}.") from error


def learn_tokenizer(documents: Iterable[Sequence[str]], size: int, *, cased: bool) -> BertWordPieceTokenizer:
    tokenizer = BertWordPieceTokenizer(lowercase=not cased)
    tokenizer.train_from_iterator(map(" ".join, documents), vocab_size=size, show_progress=False)
    return tokenizer


def special_tokens(tokenizer: BertWordPieceTokenizer) -> SpecialTokens:
    ids = tokenizer.get_vocab()
    if missing := [name for name in ("[CLS]", "[SEP]", "[MASK]", "[UNK]") if name not in ids]:
        raise DataError(f"The vocabulary lacks {' and '.join(missing)}. Use one that was made for BERT.")
    return SpecialTokens(ids["[CLS]"], ids["[SEP]"], ids["[MASK]"])


def tokenize(documents: Iterable[list[str]], tokenizer: BertWordPieceTokenizer) -> Iterator[Document]:
    """Leaves out sentences and documents that have no tokens."""
    for sentences in documents:
        encoded = (sentence.ids for sentence in tokenizer.encode_batch(sentences, add_special_tokens=False))
        if document := [ids for ids in encoded if ids]:
            yield document
