"""Checks of the ImageNet recipes that take minutes. Run them with -s to see their figures."""

import os
from pathlib import Path

import pytest
import torch
from torchvision import models

from tests.support.command import REPOSITORY, launch, launch_json

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

PRETRAINED = "timm/resnet18.a1_in1k"


def run(command, recipe, *changes):
    spec = REPOSITORY / "job_specs" / f"{recipe}.yaml"
    return launch_json(command, spec, "--engine", "process", *(f"--set={each}" for each in changes), timeout=3600)


def train_on_imagenette(base_lr, hyperparameters):
    if "CHECK_DATA" not in os.environ:
        pytest.skip("CHECK_DATA is not set")
    changes = [f"hyperparameters.{each}" for each in f"schedule=cosine decay-epochs=null {hyperparameters}".split()]
    data = Path(os.environ["CHECK_DATA"], "imagenette")
    job = run(
        "local", "imagenet", f"inputs.train={data}", f"scaling.base_lr={base_lr}", "checkpoints.every=5m", *changes
    )
    print(job["metrics"])
    assert job["metrics"]["val_images"] == 300
    return job["metrics"]


def test_fine_tuning_on_two_hosts_passes_085(monkeypatch):
    from huggingface_hub import try_to_load_from_cache

    if not isinstance(try_to_load_from_cache(PRETRAINED, "model.safetensors"), str):
        pytest.skip(f"tests have no network. First run: hf download {PRETRAINED} model.safetensors")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # These weights are large, and SGD hardly moves them in so few steps.
    recipe = "fresh-head=true optimizer=adamw epochs=2 warmup-epochs=0.1 train-size=160 test-size=160"
    assert train_on_imagenette(0.016, f"weights=hf://{PRETRAINED} {recipe}")["top1"] > 0.85


def test_training_from_scratch_clearly_beats_chance():
    # Chance is 0.1, with a standard deviation of 0.017 on 300 images.
    assert train_on_imagenette(0.1, "epochs=4 train-size=48 test-size=48")["top1"] > 0.25


@pytest.mark.parametrize("recipe", ["imagenet", "imagenet_110", "imagenet_a3", "imagenet_a3_ghn3"])
def test_each_recipe_runs_as_it_is_and_says_what_is_not_real(recipe):
    job = run("local", recipe)
    print(job["metrics"])
    assert job["metrics"]["top1"] > 0.25
    log = launch("logs", job["name"]).stdout
    assert "GENERATED data" in log
    assert ("GHN-3 is OFF" in log) == recipe.endswith("ghn3")


@pytest.mark.parametrize("recipe", ["imagenet", "imagenet_a3"])
def test_an_interrupted_run_ends_with_identical_weights(recipe):
    drill = run("drill", recipe)
    print(drill)
    assert (drill["verdict"], drill["max_weight_difference"]) == ("identical", 0)


def test_a_compiled_model_trains_on_two_hosts_and_is_saved_under_plain_names(tmp_path):
    changes = ("arch=squeezenet1_1", "compile=true", "epochs=1", "workers=1")
    job = run("local", "imagenet", *(f"hyperparameters.{each}" for each in changes))
    assert job["metrics"]["val_images"] == 50
    launch("fetch", job["name"], "-o", tmp_path)
    models.squeezenet1_1(num_classes=10).load_state_dict(torch.load(tmp_path / "model" / "model.pt"))
