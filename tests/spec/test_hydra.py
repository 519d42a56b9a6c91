"""The merge of a spec's layers under `argument_style: hydra`."""

import json
import random

import pytest
from hydra import compose, initialize_config_dir

from launcher.runtime.supervisor.arguments import render_arguments
from launcher.spec.load import respec

CONFIG = "defaults: [_self_, {opt: adam}]\nlr: 0\nname: a\nwidths: [0, 0]\nmodel: {depth: 0, head: {dim: 0, act: a}}\n"
KEYS = {
    "lr": int,
    "name": str,
    "widths": lambda number: [number, number],
    "widths.0": int,
    "model.depth": int,
    "model.head.dim": int,
    "model.head.act": str,
    "opt.eps": int,
}


@pytest.fixture
def hydra(tmp_path):
    (tmp_path / "opt").mkdir()
    for name in ("adam", "sgd"):
        (tmp_path / f"opt/{name}.yaml").write_text(f"{{kind: {name}, eps: 0}}")
    (tmp_path / "config.yaml").write_text(CONFIG)
    with initialize_config_dir(str(tmp_path), version_base=None):
        yield lambda arguments: compose("config", arguments)


@pytest.fixture
def arguments(spec_of):
    def after(*settings):
        spec = spec_of("argument_style: hydra\n", *(f"hyperparameters.{each}" for each in settings))
        return render_arguments(spec.hyperparameters, "hydra")

    return after


def some_setting(chance, number):
    """As `--set` spells it, and as Hydra does."""
    if chance.random() < 0.15:
        return (choice := f"opt={chance.choice(['adam', 'sgd'])}"), choice
    key, kind = chance.choice(list(KEYS.items()))
    sign, value = chance.choice(["", "", "++"]), json.dumps(kind(number))
    first, *rest = key.split(".")
    # An index cannot be a mapping's key, and Hydra takes no dots in one.
    joined = 1 if key == "widths.0" else chance.randint(0, len(rest))
    name = ".".join([sign + first, *rest[:joined]])
    return f"{'.'.join([json.dumps(name), *rest[joined:]])}={value}", f"{key}={value}"


def test_the_script_gets_what_hydra_makes_of_the_settings_in_their_order(hydra, arguments):
    for seed in range(25):
        chance = random.Random(seed)
        ours, theirs = zip(*(some_setting(chance, number) for number in range(1, 16)), strict=True)
        assert hydra(arguments(*ours)) == hydra(list(theirs)), ours


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["lr=1", "++lr=2", "lr=3"], ["++lr=2", "lr=3"]),
        (["w=[1, 2]", '"w.0"=5', "w=[3, 4]"], ["w.0=5", "w=[3,4]"]),
        (['"a.b"=1', "a=null", "a.b=3"], ["a=null", "a.b=3"]),
        # The order of added groups decides which of them wins.
        (["+opt=adam", "+trial=x", '"opt.eps"=1', "+opt=sgd"], ["+opt=sgd", "+trial=x", "opt.eps=1"]),
        # `+a.b=1` would be refused where the config has that key.
        (["+a={b: 1}", "a.b=2"], ["+a={b:1}", "a={b:2}"]),
    ],
)
def test_a_key_moves_only_where_another_would_undo_it(arguments, settings, expected):
    assert arguments(*settings) == expected


GROUP, RATE = "hyperparameters.optimizer=adam", "hyperparameters.optimizer.lr=0.3"


@pytest.mark.parametrize(
    ("written", "overrides", "expected"),
    [
        ("{optimizer: adam}", [RATE], {"optimizer": "adam", "optimizer.lr": 0.3}),
        ("{}", [GROUP, RATE], {"optimizer": "adam", "optimizer.lr": 0.3}),
        ("{}", [RATE, GROUP], {"optimizer": "adam", "optimizer.lr": 0.3}),
        ("{optimizer.lr: 0.1}", [RATE], {"optimizer.lr": 0.3}),
        ("{optimizer: {lr: 0.1, eps: 1}}", [RATE], {"optimizer": {"lr": 0.3, "eps": 1}}),
        ("{optimizer: 50}", [RATE], {"optimizer": 50, "optimizer.lr": 0.3}),
        ("{optimizer: [a, b]}", [RATE], {"optimizer": ["a", "b"], "optimizer.lr": 0.3}),
        ("{optimizer: adam}", ["hyperparameters.optimizer={lr: 0.3}"], {"optimizer": "adam", "optimizer.lr": 0.3}),
        ("{optimizer: {lr: 0.1}}", [GROUP], {"optimizer": "adam", "optimizer.lr": 0.1}),
        ("{optimizer: {lr: 0.1}}", [GROUP, RATE], {"optimizer": "adam", "optimizer.lr": 0.3}),
        ("{optimizer: {lr: 0.1}}", ["hyperparameters.optimizer=null"], {"optimizer": None}),
        ("{optimizer: {eps: 1}}", ["hyperparameters.optimizer=null", RATE], {"optimizer": None, "optimizer.lr": 0.3}),
        ("{optimizer: {eps: 1}}", ["hyperparameters.optimizer=null", GROUP], {"optimizer": "adam"}),
        ("{optimizer: {a: {b: 1}}}", ["hyperparameters.optimizer.a=2", GROUP], {"optimizer": "adam", "optimizer.a": 2}),
        ("{optimizer: null}", [RATE], {"optimizer": None, "optimizer.lr": 0.3}),
        ("{optimizer: {lr: 0.1}}", ['hyperparameters."optimizer.lr"=0.3'], {"optimizer.lr": 0.3}),
        ("{m: {a: 1}, m.enc: {dim: 4}}", ["hyperparameters.m.enc.dim=8"], {"m.a": 1, "m.enc.dim": 8}),
        ("{m: {a: 1}, m.enc: {dim: 4}}", ["hyperparameters.m.a=2"], {"m": {"a": 2}, "m.enc": {"dim": 4}}),
    ],
)
def test_set_keeps_both_a_hydra_group_and_a_key_inside_it(spec_of, written, overrides, expected):
    text = f"argument_style: hydra\nhyperparameters: {written}\n"
    assert spec_of(text, *overrides).hyperparameters == expected
    assert respec(spec_of(text).to_dict(), overrides).hyperparameters == expected


@pytest.mark.parametrize("group", ["hyperparameters: {optimizer: adam}", "local: {hyperparameters: {optimizer: adam}}"])
def test_set_keeps_a_hydra_group_under_local_too(spec_of, group):
    spec = spec_of(f"argument_style: hydra\n{group}\n", f"local.{RATE}", local=True)
    assert spec.hyperparameters == {"optimizer": "adam", "optimizer.lr": 0.3}


def test_a_local_section_keeps_the_hydra_group_that_it_changes_a_key_of(spec_of):
    text = "argument_style: hydra\nhyperparameters: {opt: adam}\nlocal:\n  hyperparameters:\n    opt:\n      lr: 1\n"
    spec = spec_of(text, local=True)
    assert spec.hyperparameters == {"opt": "adam", "opt.lr": 1}
    lines = [int(spec.origins.of(("hyperparameters", key)).where.rpartition(":")[2]) for key in spec.hyperparameters]
    assert lines[1] - lines[0] == 4


def test_set_reads_dots_as_a_path_in_the_other_styles(spec_of):
    assert spec_of("hyperparameters: {optimizer: adam}\n", RATE).hyperparameters == {"optimizer": {"lr": 0.3}}
