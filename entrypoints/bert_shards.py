"""Makes BERT's pretraining shards from plain text.

python entrypoints/bert_shards.py corpus/*.txt --held-out held_out.txt --output shards/128
python entrypoints/bert_shards.py --rechunk nvidia/*.hdf5 --output shards/128
"""

from __future__ import annotations

import argparse
import math
import random
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from common.errors import DataError
from language import text
from language.pairs import Document, Recipe, make_examples
from language.shards import rechunk_shard, write_shard


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("files", type=Path, nargs="+", help="UTF-8 files to train on")
    add("--output", type=Path, required=True, help="a new or empty folder")
    add("--rechunk", action="store_true", help="the files are shards: copy them in a form that is quick to sample")
    add("--held-out", type=Path, nargs="+", default=[], help="UTF-8 files to evaluate on")
    add("--document-boundary", default="^$", help="a line that matches this ends a document (default: a blank line)")
    add("--max-seq-length", type=int, default=128, help="128 for phase 1, 512 for phase 2")
    add("--max-predictions", type=int, help="most masked tokens in a row (default: 20 for each 128 tokens)")
    add("--duplicates", type=int, default=10, help="passes over the training text, each cut and masked anew")
    add("--layout", choices=["classic", "variable"], default="classic")
    add("--shard-tokens", type=int, default=1_000_000, help="tokens of text for one shard, before duplication")
    add("--cased", action="store_true", help="keep capitals and accents")
    add("--seed", type=int, default=0)
    vocabulary = parser.add_mutually_exclusive_group()
    vocabulary.add_argument("--vocabulary", default="google-bert/bert-base-uncased", help="a vocab.txt or a Hub model")
    vocabulary.add_argument("--learn-vocabulary", type=int, metavar="SIZE", help="learn one from the training text")
    args = parser.parse_args()

    if args.rechunk:
        changed = {name for name, value in vars(args).items() if value != parser.get_default(name)}
        if changed != {"files", "output", "rechunk"}:
            parser.error("--rechunk takes only shards and --output")
        if len({path.name for path in args.files}) < len(args.files):
            parser.error("two of the shards have one name. Rechunk each folder by itself.")
    least = {"max_seq_length": 8, "max_predictions": 1, "duplicates": 1, "shard_tokens": 1, "learn_vocabulary": 1}
    for name, limit in least.items():
        if (value := getattr(args, name)) is not None and value < limit:
            parser.error(f"--{name.replace('_', '-')} must be {limit} or more, not {value}")
    try:
        args.document_boundary = re.compile(args.document_boundary)
    except re.error as error:
        parser.error(f"--document-boundary is not a regular expression: {error}")
    for path in (*args.files, *args.held_out):
        if not path.is_file():
            parser.error(f"{path} is not a file")
    if args.output.exists() and (args.output.is_file() or any(args.output.iterdir())):
        parser.error(f"{args.output} is not an empty folder, and old shards would mix with the new. Choose another.")
    return args


def groups_of(documents: Iterable[Document], tokens: int) -> Iterator[list[Document]]:
    """Documents in groups of about `tokens`. A lone last document joins the group before it, to have a partner."""
    group: list[Document] = []
    full: list[Document] = []
    size = 0
    for document in documents:
        group.append(document)
        size += sum(map(len, document))
        if full and len(group) == 2:
            yield full
            full = []
        if size >= tokens and len(group) >= 2:
            full, group, size = group, [], 0
    yield full + group


def write_shards(args: argparse.Namespace, folder: Path) -> None:
    if args.learn_vocabulary:
        documents = text.read_documents(args.files, args.document_boundary)
        tokenizer = text.learn_tokenizer(documents, args.learn_vocabulary, cased=args.cased)
    else:
        tokenizer = text.load_tokenizer(args.vocabulary, cased=args.cased)
    predictions = args.max_predictions or math.ceil(args.max_seq_length * 20 / 128)
    recipe = Recipe(args.max_seq_length, predictions, tokenizer.get_vocab_size(), text.special_tokens(tokenizer))
    padded_to = (args.max_seq_length, predictions) if args.layout == "classic" else None
    tokenizer.save_model(str(folder))

    for split, paths, passes in [("training", args.files, args.duplicates), ("test", args.held_out, 1)]:
        if not paths:
            continue
        rows = tokens = 0
        tokenized = text.tokenize(text.read_documents(paths, args.document_boundary), tokenizer)
        for number, group in enumerate(groups_of(tokenized, args.shard_tokens)):
            if len(group) < 2:
                raise DataError(
                    f"{', '.join(map(str, paths))}: random pairs need two documents or more, and this text has "
                    f"{len(group)}. Separate documents with blank lines, or set --document-boundary."
                )
            rng = random.Random(f"{args.seed} {split} {number}")
            examples = [example for _ in range(passes) for example in make_examples(group, recipe, rng)]
            rng.shuffle(examples)
            name = f"{split}_{number:05}.hdf5"
            write_shard(folder / name, examples, padded_to=padded_to)
            print(f"{name}: {len(examples)} rows from {len(group)} documents", flush=True)
            rows += len(examples)
            tokens += sum(len(example.input_ids) for example in examples)
        if split == "training" and tokens < rows * args.max_seq_length / 2:
            print(
                f"warning: a row has {tokens / rows:.0f} of {args.max_seq_length} tokens on average, as the documents "
                "are short. If blank lines part paragraphs and not documents, set --document-boundary.",
                file=sys.stderr,
            )


def main() -> None:
    args = parse_arguments()
    args.output.mkdir(parents=True, exist_ok=True)
    # A run that fails leaves no part of a corpus that could be taken for the whole.
    with tempfile.TemporaryDirectory(dir=args.output) as unfinished:
        if args.rechunk:
            for path in args.files:
                rechunk_shard(path, Path(unfinished, path.name))
        else:
            write_shards(args, Path(unfinished))
        for path in Path(unfinished).iterdir():
            shutil.move(path, args.output)


if __name__ == "__main__":
    try:
        main()
    except (DataError, OSError) as error:
        sys.exit(str(error))
