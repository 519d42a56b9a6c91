from types import SimpleNamespace

import pytest
import torch

from common import options
from common.optim import OPTIMIZERS, build_optimizer


def parse(*argv):
    parser = options.Parser("test")
    parser.add_scaling()
    parser.add_data("a folder")
    parser.add_boolean("--fast", "a boolean", default=True)
    parser.add_argument("--widths", type=options.list_of(int))
    parser.add_argument("--names", type=options.list_of(str))
    parser.add_argument("--share", type=options.optional(options.between(0, 1)), default=0.5)
    return parser.parse_args(argv)


def job_with(**channels):
    return SimpleNamespace(channels=channels, is_main=True)


@pytest.mark.parametrize(
    ("argv", "name", "value"),
    [
        (["--fast", "False"], "fast", False),
        (["--generated-data", "True"], "generated_data", True),
        (["--generated-data", "--fast"], "generated_data", True),
        (["--widths", "[8, 4]"], "widths", [8, 4]),
        (["--widths", "8,4"], "widths", [8, 4]),
        (["--widths", "[]"], "widths", []),
        (["--names", "['a', 'b']"], "names", ["a", "b"]),
        (["--share", ""], "share", None),
        (["--base-lr", "3e-05"], "base_lr", 3e-5),
    ],
)
def test_hyperparameters_parse_as_launch_renders_them(argv, name, value):
    assert getattr(parse(*argv), name) == value


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--fast", "no"], "--fast: 'no' is neither True nor False"),
        (["--share", "2"], "--share: must be from 0 to 1, not 2"),
        (["--base-lr", "inf"], "--base-lr: must be 0 or more, not inf"),
        (["--global-batch", "0"], "--global-batch: must be 1 or more, not 0"),
        (["--widths", "8,x"], "--widths: invalid list of int value"),
        (["--wid", "8"], "unrecognized arguments: --wid"),
    ],
)
def test_a_bad_value_is_refused_by_name(argv, message, capsys):
    with pytest.raises(SystemExit):
        parse(*argv)
    assert message in capsys.readouterr().err


def test_the_flag_beats_the_channel_and_the_channel_beats_generated_data(tmp_path, capsys):
    job = job_with(train=tmp_path.parent)
    assert options.data_folder(parse("--data", str(tmp_path), "--generated-data"), job) == tmp_path
    assert options.data_folder(parse("--generated-data"), job) == tmp_path.parent
    assert capsys.readouterr().out == ""
    assert options.data_folder(parse("--generated-data"), job_with()) is None
    assert "GENERATED" in capsys.readouterr().out


def test_missing_data_is_never_generated_unasked(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no `train` channel.*channels are: training"):
        options.data_folder(parse(), job_with(training=tmp_path))
    with pytest.raises(FileNotFoundError, match="gone does not exist"):
        options.data_folder(parse("--data", str(tmp_path / "gone"), "--generated-data"), job_with())


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("decay_all", [False, True])
def test_biases_and_norms_decay_only_when_asked(name, decay_all):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    optimizer = build_optimizer(name, model, lr=0.1, weight_decay=0.5, decay_all=decay_all)
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    shrank = {key: bool((value < 1).all()) for key, value in model.named_parameters()}
    assert type(optimizer).__name__.lower() == name
    assert shrank == {"0.weight": True, "0.bias": decay_all, "1.weight": decay_all, "1.bias": decay_all}


def test_fused_sgd_has_no_momentum_after_a_first_step_that_overflows(monkeypatch):
    # Memory that nothing has written may hold anything.
    monkeypatch.setattr(torch, "empty_like", lambda tensor: torch.full_like(tensor, 1e30))
    model, scaler = torch.nn.Linear(1, 1, bias=False), torch.amp.GradScaler("cpu")
    torch.nn.init.ones_(model.weight)
    optimizer = build_optimizer("sgd", model, lr=0.1, weight_decay=0, fused=True)
    for gradient in (torch.inf, 1.0, 1.0):
        scaler.scale(model.weight.sum() * gradient).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert model.weight.item() == pytest.approx(1 - 0.1 - 0.19)
