import json
import re
import subprocess
import sys

import pytest

from detection.evaluator import SCORES
from tests.support.coco import check_data
from tests.support.command import REPOSITORY

SCRIPT = """
import json, sys
from pathlib import Path

import torch
from faster_coco_eval.core import mask as rle

sys.path.insert(0, sys.argv[1])
import pytest

from detection.coco import read_annotations
import pytest

from detection.evaluator import Evaluator
from launcher import runtime

job, folder, scores = runtime.init(), Path(sys.argv[2]), {}
truth = read_annotations(folder / "instances_val2014_100.json", masks=True)
labels = {category["id"]: label for label, category in enumerate(truth["categories"], start=1)}
for prefix, kind in (("box", "bbox"), ("mask", "segm")):
    results = json.loads((folder / f"instances_val2014_fake{kind}100_results.json").read_bytes())
    evaluator = Evaluator(truth, masks=kind == "segm")
    for image_ids in job.shard([image["id"] for image in truth["images"]], batch_size=8):
        for result in (result for result in results if result["image_id"] in image_ids):
            left, top, width, height = result.get("bbox", (0, 0, 1, 1))
            found = {
                "boxes": torch.tensor([[left, top, left + width, top + height]], dtype=torch.float64),
                "labels": torch.tensor([labels[result["category_id"]]]),
                "scores": torch.tensor([result["score"]]),
            }
            if kind == "segm":
                found["masks"] = torch.from_numpy(rle.decode(result["segmentation"]))[None].bool()
            evaluator.add(result["image_id"], found)
    scores |= {key: value for key, value in evaluator.scores(job).items() if key.startswith(prefix)}
Path(f"rank-{job.rank}-of-{job.world_size}.json").write_text(json.dumps(scores))
"""


@pytest.mark.job
def test_three_ranks_give_the_24_published_scores(tmp_path):
    folder = check_data("coco_eval")
    printed = re.findall(r"\] = (\d\.\d+)", (folder / "val2014_fake_eval_res.txt").read_text())[:24]
    published = dict(zip([f"{kind}_{name}" for kind in ("mask", "box") for name in SCORES], printed, strict=True))
    assert (published["box_ap"], published["mask_ap"]) == ("0.505", "0.320")
    (tmp_path / "score.py").write_text(SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=3", "score.py", REPOSITORY / "entrypoints", folder]
    subprocess.run(command, cwd=tmp_path, check=True)
    for rank in range(3):
        scores = json.loads((tmp_path / f"rank-{rank}-of-3.json").read_text())
        assert {key: f"{value:.3f}" for key, value in scores.items()} == published
