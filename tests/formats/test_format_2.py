"""Format 2 of the checkpoint. Never regenerate the files in 2/: add a folder."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch

from tests.support.ranks import Run, largest_difference

SAMPLES = Path(__file__).parent / "2"


@pytest.mark.job
def test_a_checkpoint_resumes_to_the_weights_that_its_own_release_reached(tmp_path):
    run = Run(tmp_path, script=SAMPLES / "train.py", scaling={"global_batch": 8, "device_batch": 4, "base_lr": 0.05})
    shutil.copytree(SAMPLES / "checkpoints", run.bucket)
    resumed = run.start().finish()

    assert resumed.steps_of("loop") == [5]
    assert (
        largest_difference(resumed.weights(), safetensors.torch.load_file(SAMPLES / "undisturbed.safetensors")) < 1e-5
    )
