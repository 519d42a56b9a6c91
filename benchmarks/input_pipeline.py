"""Images a second from one core: the ImageNet script's loader work beside the usual PIL and float pipeline.

python -m benchmarks.input_pipeline [FOLDER] [--size 224] [--rounds 5]
"""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import torch
from PIL import Image
from torch.utils.data import default_collate

from benchmarks.imagenet_photos import our_dataset, photo_tree, plain_dataset

BATCH = 25


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, nargs="?", help="photos, at any depth; default: generated JPEGs")
    parser.add_argument("--size", type=int, default=224, help="side of the crop")
    parser.add_argument("--rounds", type=int, default=5, help="passes over the photos")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    with photo_tree(args.folder) as tree:
        plain, ours = plain_dataset(tree, args.size), our_dataset(tree, args.size)
        pipelines = {
            "PIL and float": lambda batch: default_collate([plain[index] for index in batch]),
            "decoding alone": lambda batch: [Image.open(plain.samples[index][0]).load() for index in batch],
            "ours": lambda batch: default_collate([ours[index] for index in batch]),
        }
        seconds = dict.fromkeys(pipelines, 0.0)
        # Taking turns batch by batch spreads any change in the machine's load over all of them.
        for batch in torch.arange(len(ours)).split(BATCH) * args.rounds:
            for name, pipeline in pipelines.items():
                start = time.process_time()
                pipeline(batch.tolist())
                seconds[name] += time.process_time() - start

    print(f"{len(ours)} {'photos' if args.folder else 'generated JPEGs'} to {args.size} px, by one core's CPU time")
    for name, spent in seconds.items():
        print(f"{name:15} {len(ours) * args.rounds / spent:6.0f} images/s  {seconds['PIL and float'] / spent:.2f}x")


if __name__ == "__main__":
    main()
