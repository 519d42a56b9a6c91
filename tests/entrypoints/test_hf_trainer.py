"""The Trainer script in this process, which spares each run the import of transformers."""

import json
import math
import os
import shutil
import signal
import sys
from unittest import mock

import pytest

from common.errors import DataError
from language.classification import read_splits

FLAGS = {
    "generated_data": True,
    "model_name_or_path": "",
    "max_steps": 14,
    "per_device_train_batch_size": 50,
    "gradient_accumulation_steps": 2,  # ten steps to an epoch
    "global_batch": 100,
    "learning_rate": 2e-3,
    "lr_scheduler_type": "constant",
    "eval_strategy": "epoch",
    "per_device_eval_batch_size": 128,
    "save_steps": 3,
    "save_total_limit": 3,
    "logging_steps": 1,
    "disable_tqdm": True,
}


def train(folder, after_step=lambda step: None, **flags):
    """Runs the script and gives the bytes of its weights."""
    import transformers

    import hf_trainer

    class Watcher(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            after_step(state.global_step + 1)

    flags = FLAGS | {"output_dir": folder / "checkpoints", "model_dir": folder / "model"} | flags
    argv = ["hf_trainer.py", *(word for key, value in flags.items() for word in (f"--{key}", str(value)))]
    callbacks = [*transformers.trainer.DEFAULT_CALLBACKS, Watcher]
    handler = signal.getsignal(signal.SIGTERM)
    try:
        with (
            mock.patch.dict(os.environ),
            mock.patch.object(sys, "argv", argv),
            mock.patch.object(transformers.trainer, "DEFAULT_CALLBACKS", callbacks),
        ):
            hf_trainer.main()
    finally:
        signal.signal(signal.SIGTERM, handler)
    return (folder / "model/model.safetensors").read_bytes()


def steps_in(folder):
    return sorted(int(path.name.split("-")[1]) for path in (folder / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, train(folder)


@pytest.fixture
def restored(finished, tmp_path):
    """The checkpoints of steps 9, 12 and 14, as a restarted host finds them."""
    return shutil.copytree(finished[0] / "checkpoints", tmp_path / "checkpoints")


@pytest.mark.job
def test_the_loss_is_a_mean_however_many_micro_batches_make_a_step(finished):
    state = json.loads((finished[0] / "checkpoints/checkpoint-14/trainer_state.json").read_text())
    assert state["log_history"][0]["loss"] == pytest.approx(math.log(3), abs=0.05)


@pytest.mark.job
@pytest.mark.parametrize("stop_at", [4, 10], ids=["within an epoch", "at its end"])
def test_sigterm_saves_exits_with_143_and_resumes_to_the_same_weights(finished, tmp_path, capsys, stop_at):
    with pytest.raises(SystemExit) as stopped:
        train(tmp_path, lambda step: step == stop_at and signal.raise_signal(signal.SIGTERM))
    assert stopped.value.code == 143
    assert not (tmp_path / "model").exists()
    assert train(tmp_path) == finished[1]
    assert f"Resuming from checkpoint-{stop_at}\n" in capsys.readouterr().out


@pytest.mark.job
@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("optimizer.pt", None, "optimizer.pt is missing"),
        ("contents.json", None, "it has no readable contents.json"),
        ("model.safetensors", lambda data: data[:1000], "model.safetensors is cut short or damaged"),
        ("model.safetensors", lambda data: data[:-4] + b"\x01" * 4, "model.safetensors is cut short or damaged"),
    ],
)
def test_a_half_written_checkpoint_is_passed_over(finished, restored, tmp_path, capsys, name, change, reason):
    path = restored / "checkpoint-12" / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    (restored / "checkpoint-9/optimizer.pt.sagemaker-uploaded").touch()
    assert train(tmp_path) == finished[1]
    out = capsys.readouterr().out
    assert f"Passing over checkpoint-12: {reason}" in out and "Resuming from checkpoint-9\n" in out


@pytest.mark.job
def test_a_folder_written_anew_lists_neither_stale_files_nor_markers(finished, restored, tmp_path):
    folder = restored / "checkpoint-12"
    (folder / "contents.json").rename(folder / "rng_state_7.pth")
    train(tmp_path, lambda step: (folder / "optimizer.pt.sagemaker-uploaded").touch())
    listed = json.loads((folder / "contents.json").read_text())["files"]
    assert set(listed) == set(os.listdir(finished[0] / "checkpoints/checkpoint-12")) - {"contents.json"}


@pytest.mark.job
def test_with_no_whole_checkpoint_among_several_it_fails_and_deletes_nothing(restored, tmp_path):
    for path in restored.glob("*/scheduler.pt"):
        path.unlink()
    with pytest.raises(RuntimeError, match=r"none of the 2 checkpoints .* is whole"):
        train(tmp_path)
    assert steps_in(tmp_path) == [9, 12, 14]


@pytest.mark.job
def test_a_first_save_that_was_cut_short_starts_over_and_says_so(finished, tmp_path, capsys):
    (tmp_path / "checkpoints/checkpoint-3").mkdir(parents=True)
    assert train(tmp_path) == finished[1]
    assert "training starts over" in capsys.readouterr().out


@pytest.mark.job
def test_a_newer_format_is_refused(restored, tmp_path):
    (restored / "checkpoint-12/contents.json").write_text('{"version": 2}')
    with pytest.raises(RuntimeError, match="format 2"):
        train(tmp_path)


@pytest.mark.job
def test_pruning_spares_the_last_checkpoint_that_is_fully_uploaded(finished, tmp_path):
    def upload_lags(step):
        if step in (7, 10, 13):
            (tmp_path / f"checkpoints/checkpoint-{step - 1}/optimizer.pt.sagemaker-uploading").touch()

    train(tmp_path, upload_lags)
    assert (steps_in(finished[0]), steps_in(tmp_path)) == ([9, 12, 14], [3, 6, 9, 12, 14])


@pytest.mark.job
@pytest.mark.parametrize(
    ("uploads", "left"),
    [({}, [3, 12, 14]), ({4: 3}, [3, 6, 12, 14]), ({4: 3, 7: 6, 10: 9, 13: 12}, [12, 14])],
    ids=["none has started", "the agent falls behind", "the agent keeps up"],
)
def test_a_checkpoint_counts_as_uploaded_only_once_all_its_files_are_marked(tmp_path, monkeypatch, uploads, left):
    def agent(step):
        for path in list(tmp_path.glob(f"checkpoints/checkpoint-{uploads.get(step)}/*")):
            path.with_name(f"{path.name}.sagemaker-uploaded").touch()
        if step == 10:
            (tmp_path / "checkpoints/checkpoint-9/optimizer.pt.sagemaker-uploaded").touch()

    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    train(tmp_path, agent, save_total_limit=2)
    assert steps_in(tmp_path) == left


@pytest.mark.job
def test_the_checkpoint_that_a_job_resumed_from_stays_until_a_newer_one_is_uploaded(restored, tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINING_JOB_NAME", "job")
    train(tmp_path, max_steps=18, save_steps=1, save_total_limit=2)
    assert steps_in(tmp_path)[:2] == [14, 15]


@pytest.mark.job
def test_it_fine_tunes_a_saved_model_on_the_train_channel_with_a_new_head(finished, tmp_path, monkeypatch, capsys):
    (tmp_path / "train.jsonl").write_text('{"text": "the wave", "label": 0}\n\n{"text": "a star", "label": 1}\n')
    monkeypatch.setenv("SM_CHANNEL_TRAIN", str(tmp_path))
    train(tmp_path, model_name_or_path=finished[0] / "model", max_steps=1, eval_strategy="no")
    assert json.loads((tmp_path / "model/config.json").read_text())["label2id"] == {"0": 0, "1": 1}
    assert "GENERATED" not in capsys.readouterr().out


@pytest.mark.job
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"generated_data": False}, "no training data"),
        ({"fsdp": True}, "only works in distributed training"),
        ({"enable_jit_checkpoint": True}, "saves on SIGTERM by itself"),
        ({"save_total_limit": 1}, "Use 2 or more"),
        ({"global_batch": 80}, "would take 100 samples and not 80"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(tmp_path, flags, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        train(tmp_path, **flags)


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("train", '{"text": "cut sh', r"train.jsonl:3 is not JSON"),
        ("train", '{"text": null, "label": 1}', r'train.jsonl:3 needs a string "text"'),
        ("validation", '{"text": "c", "label": "new"}', r"validation.jsonl has labels that train.jsonl lacks"),
    ],
)
def test_a_bad_row_is_named(tmp_path, name, line, message):
    (tmp_path / "train.jsonl").write_text('{"text": "a", "label": 0}\n{"text": "b", "label": 1}\n')
    with (tmp_path / f"{name}.jsonl").open("a") as file:
        file.write(line)
    with pytest.raises(DataError, match=message):
        read_splits(tmp_path)
