"""The script from end to end: in this process where one rank is enough, and once on two local hosts."""

import json
import math
import sys
from functools import partialmethod
from pathlib import Path

import pytest
import torch
from torch.optim.swa_utils import update_bn
from torchvision import datasets, models
from torchvision.transforms.functional import normalize, to_tensor

import imagenet
from classification.crops import CentreCrop
from classification.model import create
from launcher.contract.lines import parse_metrics
from launcher.runtime.training import start
from tests.support.command import REPOSITORY, launch, launch_json
from tests.support.image_trees import write_tree

pytestmark = pytest.mark.job

ARCH = "shufflenet_v2_x0_5"
SMALL = f"--arch {ARCH} --train-size 32 --test-size 32 --global-batch 6 --workers 0 --epochs 1 --warmup-epochs 0"

GHN3 = """
import torch

class Hypernetwork(torch.nn.Module):
    def forward(self, net, *, bn_track_running_stats, keep_grads, reduce_graph):
        for parameter in net.parameters():
            parameter.data.fill_(0.01)
        return net

def from_pretrained(name):
    if name != "ghn3xlm16.pt":
        raise OSError("404")
    return Hypernetwork()
"""
PPUDA = """
def init(model, orth=True, beta=0):
    assert not orth
    model.fc.bias.data += beta
    return model
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the script on `tmp_path/data`, and returns its log."""
    write_tree(tmp_path / "data")
    monkeypatch.chdir(tmp_path)

    def run(flags=""):
        monkeypatch.setattr(start, "_started", None)
        monkeypatch.setattr(sys, "argv", ["imagenet.py", "--data", "data", *SMALL.split(), *flags.split()])
        imagenet.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def stub_packages(tmp_path, monkeypatch):
    folder = tmp_path / "packages"
    (folder / "ppuda").mkdir(parents=True)
    (folder / "ghn3.py").write_text(GHN3)
    (folder / "ppuda" / "utils.py").write_text(PPUDA)
    monkeypatch.syspath_prepend(folder)
    yield folder
    for name in ("ghn3", "ppuda", "ppuda.utils"):
        sys.modules.pop(name, None)


def logged(log, name):
    return [found[1][name] for found in map(parse_metrics, log.splitlines()) if found and name in found[1]]


def test_evaluation_of_an_apex_checkpoint_matches_a_plain_count(run, tmp_path):
    data = write_tree(tmp_path / "seven", classes="abcdefg", train=0, val=3)
    files = datasets.ImageFolder(data / "val", loader=lambda path: CentreCrop(32, 0.875)(Path(path).read_bytes()))
    images = torch.stack([to_tensor(image) for image, _ in files])
    images, labels = normalize(images, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)), torch.tensor(files.targets)
    torch.manual_seed(0)
    net = models.get_model(ARCH, num_classes=7)
    update_bn([images], net)  # or every image would get the same logits
    saved = {f"module.{name}": value for name, value in net.half().state_dict().items()}
    apex = {"epoch": 3, "arch": ARCH, "state_dict": saved, "best_acc1": torch.tensor(7.5), "optimizer": {"state": {}}}
    torch.save(apex, "model_best.pth.tar", _use_new_zipfile_serialization=False)

    log = run(f"--data {data} --evaluate-only --weights model_best.pth.tar")

    logits = net.float().eval()(images).detach()
    above = (logits > logits.gather(1, labels[:, None])).sum(1)
    assert logged(log, "top1") == pytest.approx([int((above < 1).sum()) / 21])
    assert logged(log, "top5") == pytest.approx([int((above < 5).sum()) / 21])
    assert logged(log, "val_loss") == pytest.approx(
        [torch.nn.functional.cross_entropy(logits, labels).item()], rel=1e-3
    )
    assert (logged(log, "val_images"), logged(log, "loss")) == ([21], [])


def test_other_classes_need_a_fresh_head_and_get_all_the_rest(run):
    given = models.get_model(ARCH).state_dict()
    torch.save(given, "thousand.pt")
    with pytest.raises(ValueError, match=r"fc.weight is \(1000, 1024\).*add --fresh-head"):
        run("--weights thousand.pt")
    run("--weights thousand.pt --fresh-head --base-lr 0")
    trained = torch.load("model/model.pt")
    assert torch.equal(trained["conv5.0.weight"], given["conv5.0.weight"])
    assert trained["fc.weight"].shape == (3, 1024)

    torch.save(models.get_model("shufflenet_v2_x1_0").state_dict(), "wider.pt")
    with pytest.raises(ValueError, match="is of another architecture"):
        run("--weights wider.pt --fresh-head")
    with pytest.raises(FileNotFoundError, match=r"absent\.pt"):
        run("--weights absent.pt")


def test_pretrained_takes_torchvisions_weights_from_its_cache(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    cached = tmp_path / "hub" / "checkpoints" / models.get_model_weights(ARCH).DEFAULT.url.rpartition("/")[2]
    cached.parent.mkdir(parents=True)
    given = models.get_model(ARCH).state_dict()
    torch.save(given, cached)
    with pytest.raises(ValueError, match="add --fresh-head"):
        run("--pretrained")
    run("--pretrained --fresh-head --base-lr 0")
    assert torch.equal(torch.load("model/model.pt")["conv5.0.weight"], given["conv5.0.weight"])


def test_training_stops_at_the_target(run):
    log = run("--epochs 5 --target-top1 0.3")
    assert logged(log, "epoch") == [1]
    assert "Reached the target top-1 of 0.3 in epoch 1" in log


def test_the_best_epoch_and_the_milestones_outlive_pruning(run, tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_CHECKPOINT_DIR", str(tmp_path / "checkpoints"))
    log = run("--epochs 5 --keep-every 1")
    assert len(list((tmp_path / "checkpoints").glob("*/manifest.json"))) == 5
    best = logged(log, "top1").index(max(logged(log, "top1")))
    with pytest.raises(ValueError, match="cannot resume a training run"):  # it would score random weights
        run("--evaluate-only --weights model/best.pt")
    monkeypatch.delenv("LAUNCH_CHECKPOINT_DIR")
    again = run("--evaluate-only --weights model/best.pt")
    assert logged(again, "val_loss") == pytest.approx([logged(log, "val_loss")[best]])


@pytest.mark.parametrize(
    "flags",
    [
        "--precision bfloat16",
        "--precision float16",
        "--optimizer adamw",
        "--clip 0.01",
        "--label-smoothing 0.5",
        "--bce",
        "--mixup 1",
        "--cutmix 1",
        "--randaugment rand-m9",
    ],
)
def test_each_option_changes_the_training(run, flags):
    plain, changed = logged(run(), "loss"), logged(run(flags), "loss")
    assert changed != plain
    assert 0 < changed[0] < 20


def test_a_size_that_the_network_cannot_take_fails_before_the_first_step(run):
    with pytest.raises(ValueError, match=r"squeezenet1_1 cannot take images of 8 pixels a side\. Change --test-size"):
        run("--arch squeezenet1_1 --test-size 8")


@pytest.mark.parametrize(("arch", "size"), [("googlenet", 32), ("inception_v3", 80), ("vit_b_32", 64)])
def test_unusual_architectures_give_plain_logits_in_training(arch, size):
    with torch.device("meta"):
        assert create(arch, 3, size)(torch.zeros(2, 3, size, size)).shape == (2, 3)


def test_ghn3_stops_with_instructions_without_its_package(run):
    with pytest.raises(ImportError, match=r"No module named 'ghn3'.*Clone github.com/SamsungSAILMontreal/ghn3"):
        run("--ghn3 ghn3xlm16.pt")


def test_ghn3_stops_with_instructions_without_its_weights(run, stub_packages):
    with pytest.raises(RuntimeError, match=r"could not load the weights 'absent.pt'. Name a file of.*404"):
        run("--ghn3 absent.pt")


def test_ghn3_predicts_and_adds_noise_but_not_on_a_resume(run, stub_packages, tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_CHECKPOINT_DIR", str(tmp_path / "checkpoints"))
    assert "GHN-3 (ghn3xlm16.pt) predicted" in run("--ghn3 ghn3xlm16.pt --ghn3-noise 0.5 --base-lr 0")
    assert torch.load("model/model.pt")["fc.bias"].tolist() == pytest.approx([0.51] * 3)
    resumed = run("--ghn3 absent.pt --base-lr 0 --epochs 2")
    assert logged(resumed, "epoch") == [2]


def test_the_skip_count_survives_a_resume_in_mid_epoch(run, tmp_path, monkeypatch):
    monkeypatch.setenv("LAUNCH_CHECKPOINT_DIR", str(tmp_path / "checkpoints"))
    for path in (tmp_path / "data" / "train").glob("*/[012].JPEG"):
        path.write_bytes(b"")
    with monkeypatch.context() as patch:
        patch.setattr(imagenet.runtime.Job, "loop", partialmethod(imagenet.runtime.Job.loop, pause_after=1))
        assert logged(run("--bad-images skip"), "epoch") == []
    assert logged(run("--bad-images skip --epochs 2"), "train_skipped") == [9, 9]


def test_two_hosts_share_one_prediction_and_count_each_image_once(tmp_path, stub_packages):
    data = write_tree(tmp_path / "data", train=4, val=3)
    bad = [data / "train" / "a" / "0.JPEG", data / "val" / "c" / "1.JPEG"]
    for path in bad:
        path.write_bytes(path.read_bytes()[:-200])
    changes = [
        f"inputs.train={data}",
        f"env.PYTHONPATH={stub_packages}",
        "scaling.global_batch=6",
        "scaling.device_batch=3",
        "scaling.base_lr=1e-9",
        *(f"hyperparameters.{each}" for each in (f"arch={ARCH}", "epochs=1", "bad-images=skip", "ghn3=ghn3xlm16.pt")),
    ]
    spec = REPOSITORY / "job_specs" / "imagenet_a3_ghn3.yaml"
    job = launch_json("local", spec, "--engine", "process", *(f"--set={change}" for change in changes))

    counts = {name: job["metrics"][name] for name in ("val_images", "val_skipped", "train_skipped")}
    assert counts == {"val_images": 8, "val_skipped": 1, "train_skipped": 1}
    # The stand-in's weights give all classes one logit. A rank with weights of its own would not.
    assert job["metrics"]["val_loss"] == pytest.approx(math.log(3), abs=1e-6)
    log = launch("logs", job["name"]).stdout
    assert log.count("predicted the initial weights") == 1
    assert "GENERATED" not in log
    assert all(str(path.relative_to(data)) in log for path in bad)
    launch("fetch", job["name"], "-o", tmp_path / "out")
    folder = tmp_path / "out" / "model"
    assert json.loads((folder / "classes.json").read_text()) == ["a", "b", "c"]
    for name in ("model.pt", "best.pt"):
        net = models.get_model(ARCH, num_classes=3)
        net.load_state_dict(torch.load(folder / name))
        assert net.fc.weight.mean().item() == pytest.approx(0.01)
