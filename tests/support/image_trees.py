"""Small ImageFolder trees."""

import numpy as np

from classification.generated import generated_jpeg


def write_tree(root, train=4, val=2, classes="abc"):
    """That many images of each class, named 0.JPEG and up. The classes differ in colour."""
    random = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                (root / split / name / f"{index}.JPEG").write_bytes(generated_jpeg(random, 3 * label % 10, (48, 40)))
    return root
