import pytest

import ssd
from detection.generated import write_shapes
from launcher.contract.lines import parse_metrics
from launcher.runtime.checkpoints.place import FOLDER_VARIABLE
from tests.support.coco import cached_resnet18, few_photos, run_here
from tests.support.command import REPOSITORY, launch_json

pytestmark = pytest.mark.job

SMALL = ["--backbone", "resnet18", "--workers", 0, "--device-batch", 2, "--eval-batch-size", 1]


@pytest.fixture
def run(tmp_path):
    """An epoch is one step, and the third image is left over."""
    data = write_shapes(tmp_path / "data", train=3, val=1)
    return lambda *more: run_here(ssd, tmp_path, *SMALL, "--backbone-weights", "random", "--data", data, *more)


def test_training_resumes_with_its_history_and_evaluation_repeats_its_scores(run, tmp_path, monkeypatch, capsys):
    recipe = ["--evaluation", "[0]", "--multistep", "[2]", "--warmup", 0]
    scoring = ["--mode", "evaluation", "--init-weights", tmp_path / "model"]
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "checkpoints"))
    run(*recipe, "--epochs", 2)
    summary = run(*recipe, "--epochs", 3)
    assert [(each["epoch"], bool(each["scores"])) for each in summary["epochs"]] == [(0, True), (1, False), (2, False)]
    logged = filter(None, map(parse_metrics, capsys.readouterr().out.splitlines()))
    assert [values["lr"] for _, values in logged if "lr" in values] == pytest.approx([1.625e-4, 1.625e-4, 1.625e-5])

    with pytest.raises(ValueError, match="cannot resume a training run"):
        run(*scoring)
    monkeypatch.delenv(FOLDER_VARIABLE)
    assert run(*scoring, "--seed", 1)["scores"] == summary["scores"]
    assert "tensors from" in capsys.readouterr().out


@pytest.mark.parametrize(("mode", "images"), [("benchmark-training", 2), ("benchmark-inference", 1)])
def test_a_benchmark_counts_only_the_images_after_its_warm_up(run, mode, images):
    # Without the rate's own warm-up, from 0, the first step would ruin the weights and the second fail on its loss.
    summary = run("--mode", mode, "--benchmark-warmup", 1, "--benchmark-iterations", 1, "--base-lr", 1e38)
    assert summary["iterations"] == 1
    assert summary["images_per_second"] * summary["median_step_seconds"] == pytest.approx(images)


@pytest.mark.parametrize("batch", [["--device-batch", 1], ["--global-batch", 3]])
def test_an_image_alone_in_its_micro_batch_is_refused(run, batch):
    with pytest.raises(ValueError, match="batch norm"):
        run(*batch)


def test_evaluation_needs_weights(run, capsys):
    with pytest.raises(SystemExit):
        run("--mode", "evaluation")
    assert "nothing to score" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_pretrained_backbone_overfits_a_few_real_photos(tmp_path):
    recipe = ["--device-batch", 3, "--base-lr", 0.005, "--base-batch", 3, "--epochs", 30, "--warmup", 10]
    inputs = ["--data", few_photos(tmp_path / "data"), "--augment", False, "--backbone-weights", cached_resnet18()]
    scores = run_here(ssd, tmp_path, *SMALL, *recipe, *inputs)["scores"]
    assert scores["box_ap50"] > 0.5
    assert run_here(ssd, tmp_path, *SMALL, *inputs, "--mode=evaluation", "--init-weights=model")["scores"] == scores


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_interruptions_do_not_change_the_weights():
    spec = REPOSITORY / "job_specs/ssd.yaml"
    shorter = ["--set", "hyperparameters.epochs=2", "--set", "checkpoints.every=3 steps"]
    assert launch_json("drill", spec, "--engine", "process", *shorter, timeout=3600)["verdict"] == "identical"
