"""What a Trainer script is given, and what comes back from it."""

import math

import pytest

from tests.support.frameworks import BOTH_RELEASES, FrameworkRun, assert_exact, difference, weights

pytestmark = pytest.mark.job


def model_files(attempt):
    model = attempt.layouts[0].model
    return {path.relative_to(model).as_posix() for path in model.rglob("*") if path.is_file()}


def test_scaling_sets_the_batch_and_the_rate_and_the_log_names_each(tmp_path):
    scaling = {"global_batch": 12, "device_batch": 3, "base_lr": 0.1, "base_batch": 6, "rule": "linear"}
    run = FrameworkRun(tmp_path, "transformers", scaling=scaling, enable_jit_checkpoint=True)
    log = run.finish(2).log
    assert "per_device_train_batch_size is 3 in place of the script's 2" in log
    assert "gradient_accumulation_steps is 2 in place of the script's 1" in log
    assert "learning_rate is 0.2 in place of the script's 0.01" in log
    assert "enable_jit_checkpoint is False in place of the script's True" in log
    assert run.curves()["learning_rate", 1] == 0.2 and run.position()["total"] == 8


def test_scaling_reaches_an_optimizer_that_the_script_made(tmp_path):
    before = "trainer.optimizer = torch.optim.SGD(model.parameters(), 0.3)"
    run = FrameworkRun(tmp_path, "transformers", scaling={"global_batch": 12, "base_lr": 0.02}, before=before)
    assert "is 0.02 in place of the script's 0.3" in run.finish().log
    assert [run.curves()["learning_rate", step] for step in (1, 5)] == pytest.approx([0.02, 0.01])


SEEN = """
Augmented.__getitem__ = lambda self, index: {"input_ids": [2, 3], "labels": print("read", index) or 0}
"""


def test_an_epoch_has_every_sample_and_another_order_than_the_last(tmp_path):
    attempt = FrameworkRun(tmp_path, "transformers", before=SEEN, eval_strategy="no").finish(2)
    by_rank = [[int(line[5:]) for line in attempt.log_of(rank).splitlines() if line[:5] == "read "] for rank in (0, 1)]
    first, second = (by_rank[0][at : at + 20] + by_rank[1][at : at + 20] for at in (0, 20))
    assert set(first) == set(second) == set(range(39)) and first != second and first != sorted(first)


def test_a_step_is_the_one_that_the_bare_trainer_takes(tmp_path):
    """On one step over all samples, so that their order does not matter."""
    options = {"kind": "sft", "max_steps": 1, "optim": "sgd", "learning_rate": 1, "eval_strategy": "no"}
    options["before"] = """
torch.manual_seed(0)
for each in trainer.model.parameters():
    each.data.normal_(std=0.3)
for each in trainer.model.modules():
    each.p = 0
trainer.train_dataset = trainer.train_dataset.select(range(36))
"""
    steered = FrameworkRun(tmp_path / "steered", "transformers", scaling={"global_batch": 36}, **options).finish(4)
    options["before"] += "type(trainer).__mro__[-2].train = transformers.Trainer.train.__wrapped__"
    bare = FrameworkRun(
        tmp_path / "bare", "transformers", scaling={}, per_device_train_batch_size=36, **options
    ).finish()
    assert not bare.events("loop") and difference(bare, steered) < 1e-6


@BOTH_RELEASES
def test_the_trainer_opens_a_checkpoint_as_its_own(tmp_path, oldest):
    run = FrameworkRun(tmp_path, "transformers", oldest=oldest)
    run.interrupt("term:6")
    train = f"trainer.train({str(run.newest())!r}); trainer.save_model('final')"
    other = FrameworkRun(tmp_path / "other", "transformers", oldest=oldest, train=train)
    taken_up = other.finish()
    assert taken_up.steps_of("loop") == [6] and difference(taken_up, run.finish()) == 0


@BOTH_RELEASES
def test_an_adapter_and_its_tokenizer_come_back_without_checkpoints(tmp_path, oldest):
    run = FrameworkRun(tmp_path, "transformers", oldest=oldest, kind="sft", save_steps=4)
    files = model_files(run.finish(train="trainer.train(); trainer.save_model()"))
    assert {"adapter_config.json", "adapter_model.safetensors", "tokenizer.json"} <= files
    assert not any("/" in name for name in files)
    assert (run.attempts[0].layouts[0].root / "out/checkpoint-8/optimizer.pt").exists()
    # Without these, AutoTokenizer makes an empty tokenizer of a fetched checkpoint, and says nothing.
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (run.newest() / name).read_bytes() == (run.attempts[0].layouts[0].model / name).read_bytes()


@pytest.mark.parametrize(
    ("train", "expected"),
    [
        ("trainer.train(); model.save_pretrained('a'); tokenizer.save_pretrained('a')", {"model.safetensors"}),
        ("trainer.train(); trainer.save_model('a'); model.save_pretrained('b')", {"model.safetensors", "b"}),
        ("trainer.train(); trainer.save_model('a'); model.save_pretrained(MODEL)", {"model.safetensors", "a"}),
        ("trainer.args.output_dir = MODEL; trainer.train(); trainer.save_model()", {"model.safetensors"}),
        ("trainer.train(); trainer.save_model('.')", {"model.safetensors"}),
    ],
    ids=["by the model", "twice", "also in the model folder", "with its checkpoints", "beside the script"],
)
def test_wherever_the_script_saves(tmp_path, train, expected):
    before = "import os; MODEL = os.environ['SM_MODEL_DIR']"
    files = model_files(FrameworkRun(tmp_path, "transformers", before=before, train=train, max_steps=2).finish())
    assert {name.split("/")[0] for name in files if name.endswith("safetensors")} == expected
    assert not any("checkpoint" in name for name in files)


def test_a_second_train_is_named_and_starts_again_from_the_end_of_the_first(tmp_path):
    run = FrameworkRun(tmp_path, "transformers", train="trainer.train(); trainer.train(); trainer.save_model('final')")
    first = run.finish(2)
    assert "only the first train() has checkpoints" in first.log
    assert difference(first, run.finish(2)) == 0


def test_a_tokenizer_that_cannot_be_saved_is_left_out_of_the_checkpoints(tmp_path):
    before = "import types; trainer.processing_class = types.SimpleNamespace(save_pretrained=lambda folder: 1 / 0)"
    train = "trainer.args.save_strategy = 'no'; trainer.train(); model.save_pretrained('final')"
    run = FrameworkRun(tmp_path, "transformers", before=before, train=train, max_steps=2)
    assert "will hold no tokenizer, since its save_pretrained raises ZeroDivisionError" in run.finish().log
    assert (run.newest() / "optimizer.pt").exists()


def test_a_release_outside_the_tested_range_is_named(tmp_path):
    before = "transformers.__version__ = '6.0.1'; trainer = transformers.Trainer(model, arguments, **data)"
    before = before.replace("transformers.__version__", "sys.modules['transformers'].__version__")
    log = FrameworkRun(tmp_path, "transformers", before=before, train="").finish().log
    assert "transformers 6.0.1 is outside the tested range, 4.56 to 5.27" in log


def test_an_own_checkpoint_that_an_interruption_tore_is_not_resumed(tmp_path):
    before = "trainer.args.output_dir = __import__('os').environ['SAGEMAKER_BASE_DIR'] + '/checkpoints'"
    train = "trainer.train(resume_from_checkpoint=True); trainer.save_model('final')"
    options = {"before": before, "train": train, "save_steps": 2, "sync": "managed", "every": 100}
    calm, run = (FrameworkRun(tmp_path / name, "transformers", **options) for name in "ab")
    run.interrupt("kill:3")
    (run.bucket / "checkpoint-2/optimizer.pt").unlink()
    resumed = run.finish()
    assert "checkpoint-2 is not whole" in resumed.log and difference(calm.finish(), resumed) == 0


GRPO = """
config = trl.GRPOConfig(
    **settings, bf16=False, num_generations=2, max_completion_length=3, steps_per_generation=2, max_steps=6
)
base = trainer.model.unload().requires_grad_()
base.config._name_or_path = ""
prompts = datasets.Dataset.from_dict({"prompt": texts})
reward = lambda completions, **_: [float(len(set(each))) for each in completions]
trainer = trl.GRPOTrainer(base, reward, config, prompts, processing_class=tokenizer)
"""


def test_grpo_is_named_as_inexact_and_still_resumes(tmp_path):
    run = FrameworkRun(tmp_path, "transformers", scaling={}, kind="sft", before=GRPO, eval_strategy="no")
    assert "GRPOTrainer loads the data in a way of its own" in run.interrupt("term:3").log
    resumed = run.finish()
    assert resumed.steps_of("loop") == [3] and resumed.steps_of("stored")[-1] == 6 and weights(resumed)


@BOTH_RELEASES
def test_the_first_version_of_fsdp(tmp_path, oldest):
    config = {"transformer_layer_cls_to_wrap": ["BertLayer"], "version": 1, "sync_module_states": False}
    assert_exact(tmp_path, "transformers", oldest=oldest, fsdp="full_shard auto_wrap", fsdp_config=config)


OWN_LOSS = """
class Own(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits, labels)
trainer = Own(model, arguments, processing_class=tokenizer, train_dataset=Augmented())
"""


@pytest.mark.parametrize("before", ["", OWN_LOSS], ids=["the model's", "the script's"])
def test_a_loss_that_is_a_mean_stays_one_whatever_the_accumulation_and_the_ranks(tmp_path, before):
    run = FrameworkRun(tmp_path, "transformers", before=before, eval_strategy="no", learning_rate=0)
    run.interrupt("term:2", 2)
    run.finish(1)
    assert [run.curves()["loss", step] for step in range(1, 9)] == pytest.approx([math.log(2)] * 8, abs=0.01)


@pytest.mark.parametrize("fsdp", [False, True])
def test_every_rank_can_load_what_was_saved_and_one_host_returns_it(tmp_path, fsdp):
    train = """
trainer.train()
for folder in ("final", __import__("os").environ["SM_MODEL_DIR"]):
    trainer.save_model(folder)
    __import__("time").sleep(trainer.args.process_index == 3 and folder != "final")
    transformers.BertForSequenceClassification.from_pretrained(folder, local_files_only=True)
"""
    sharding = {"fsdp": True, "fsdp_config": {"transformer_layer_cls_to_wrap": ["BertLayer"]}} if fsdp else {}
    attempt = FrameworkRun(tmp_path, "transformers", train=train, max_steps=1, **sharding).finish(4, hosts=2)
    assert [bool(list(each.model.glob("*.safetensors"))) for each in attempt.layouts] == [True, False]
