import re

import pytest
import torch

from classification.flags import build_parser, idle_flags, parse_flags
from classification.schedule import build_schedule
from launcher.contract.scaling import resolve_scaling
from launcher.runtime.supervisor.arguments import render_arguments
from launcher.spec.load import load_spec
from tests.support.command import REPOSITORY, launch_json

RECIPES = ["imagenet", "imagenet_110", "imagenet_a3", "imagenet_a3_ghn3"]


def load(name, *overrides, local=False):
    spec = load_spec(REPOSITORY / "job_specs" / f"{name}.yaml", ["aws.bucket=test-bucket", *overrides], local=local)
    return spec, parse_flags(render_arguments(spec.hyperparameters, "flags"))


def test_eight_processes_with_112_images_each_get_a_rate_of_035():
    plan = launch_json("plan", REPOSITORY / "job_specs" / "imagenet.yaml")
    assert plan["world_size"] == 8
    assert plan["scaling"] == {"global_batch": 896, "device_batch": 112, "accumulation": 1, "lr": 0.35}
    assert plan["request"]["EnableManagedSpotTraining"]


# Steps, at 100 an epoch, and the rate on 8 processes. A cosine is at .85355, .5 and .14645 after each quarter.
CURVES = {
    "imagenet": {0: 0, 100: 0.07, 500: 0.35, 2999: 0.35, 3000: 0.035, 6000: 0.0035, 7999: 0.0035, 8000: 0.00035},
    "imagenet_110": {100: 0.12, 500: 0.6, 3000: 0.06, 6000: 0.006, 8999: 0.006, 9000: 0.0006, 10999: 0.0006},
    "imagenet_a3": {0: 0, 250: 0.004, 500: 0.008, 1625: 0.0068284, 2750: 0.004, 3875: 0.0011716, 5000: 0},
    "imagenet_a3_ghn3": {0: 0.006, 1250: 0.0051213, 2500: 0.003, 3750: 0.00087868, 5000: 0},
    "imagenet hyperparameters.schedule=step": {2999: 0.35, 3000: 0.035, 8000: 0.0035, 8999: 0.0035},
    "imagenet_a3 hyperparameters.min-lr=0.002": {500: 0.008, 2750: 0.005, 5000: 0.002},
}


@pytest.mark.parametrize("recipe", CURVES)
def test_the_rate_follows_values_worked_out_by_hand(recipe):
    spec, args = load(*recipe.split())
    lr = resolve_scaling(spec.scaling.model_dump(exclude_none=True), 8).lr
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=lr)
    schedule = build_schedule(optimizer, args, steps_per_epoch=100)
    for step, expected in CURVES[recipe].items():
        schedule.apply(step)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(expected, rel=1e-4), f"step {step}"


@pytest.mark.parametrize("name", RECIPES)
def test_only_a_local_run_may_generate_its_data(name):
    (cloud, cloud_args), (local, local_args) = load(name), load(name, local=True)
    assert "train" in cloud.inputs and not cloud_args.generated_data
    assert not local.inputs and local_args.generated_data
    assert cloud.spot and cloud.checkpoints.sync == "direct"
    assert idle_flags(cloud_args) == idle_flags(local_args) == []
    assert (bool(cloud_args.ghn3), local_args.ghn3) == (name.endswith("ghn3"), None)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--arch resnet5O", "no classifier named 'resnet5O'. Did you mean resnet50"),
        ("--arch DARTS", "no classifier named 'DARTS'. It has: alexnet"),
        ("--arch maskrcnn_resnet50_fpn", "no classifier named"),
        ("--target-top1 75", "--target-top1: must be from 0 to 1"),
        ("--randaugment rand-m6-inc", "not a RandAugment policy"),
        ("--compile fast", "not True, False or one of default"),
        ("--pretrained --weights w.pt", "--pretrained and --weights each set the initial weights"),
        ("--evaluate-only", "would score random weights"),
        ("--evaluate-only --pretrained --fresh-head", "would score random weights"),
    ],
)
def test_wrong_options_are_refused(flags, message, capsys):
    with pytest.raises(SystemExit):
        parse_flags(flags.split())
    assert message in capsys.readouterr().err


def test_options_that_nothing_acts_on_are_found():
    args = parse_flags(["--optimizer", "lamb", "--momentum", "0.8", "--schedule", "cosine", "--decay-epochs", "3"])
    assert idle_flags(args) == ["--momentum", "--decay-epochs"]


def test_the_manual_names_every_option():
    manual = (REPOSITORY / "docs" / "reference" / "workloads" / "imagenet.md").read_text(encoding="utf-8")
    flags = set(re.findall(r"\[(--[\w-]+)", build_parser().format_usage()))
    assert len(flags) > 30
    assert flags - set(re.findall(r"--[\w-]+", manual)) == set()
