"""FRAMEWORK `step` or `pause`: a small BERT under a framework's adapter, taking turns with the bare framework."""

from __future__ import annotations

import json
import os
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from greenlet import greenlet

from benchmarks.measure import paired
from launcher.contract.layout import Layout
from launcher.contract.record import CheckpointSettings, Code, JobRecord, Settings
from launcher.runtime.frameworks import imports, steering

FRAMEWORK, WORK = sys.argv[1:]
ROUNDS, STEPS, BATCH = (30, 30, 8) if WORK == "step" else (1, 6, 1)
WARM_UP, STEPS_IN_A_TURN = 6, 3
SIZES = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
# For the pause, weights and Adam's moments come to 1 GiB.
CONFIG = transformers.BertConfig(vocab_size=2000 if WORK == "step" else 695_000, **SIZES)
ROWS = [{"input_ids": torch.randint(2000, (64,)), "labels": row % 2} for row in range(2 * STEPS * BATCH)]

Between = Callable[[Any], None]


def with_trainer(steered: bool, after_step: Between) -> None:
    from launcher.runtime.frameworks.trainer.training import SteeredTraining

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step(lambda: trainer._save_checkpoint(trainer.model, None))  # noqa: SLF001 (what save_steps calls)

    settings = {"per_device_train_batch_size": BATCH, "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments("out", max_steps=STEPS, **settings)
    model = transformers.BertForSequenceClassification(CONFIG)
    trainer = transformers.Trainer(model, args, train_dataset=ROWS, callbacks=[Clock()])
    bare = transformers.Trainer.train.__wrapped__
    SteeredTraining(trainer).run(lambda folder: bare(trainer, folder), None) if steered else bare(trainer)


def with_lightning(steered: bool, after_step: Between) -> None:
    import lightning.pytorch as pl

    from launcher.runtime.frameworks.lightning.training import SteeredFit

    class Classifier(pl.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.bert = transformers.BertForSequenceClassification(CONFIG)

        def training_step(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
            self.log("loss", loss := self.bert(**batch).loss)
            return loss

        def on_train_batch_end(self, *_: Any) -> None:
            after_step(lambda: trainer.save_checkpoint("own.ckpt"))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    quiet = dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "logger"), False)
    trainer, loader = pl.Trainer(max_steps=STEPS, **quiet), torch.utils.data.DataLoader(ROWS, BATCH, shuffle=True)
    if not steered:
        del trainer._logger_connector.log_metrics  # noqa: SLF001 (the adapter's)

    def bare() -> None:
        pl.Trainer.fit.__wrapped__(trainer, Classifier(), loader)

    SteeredFit(pl, trainer).run(bare) if steered else bare()


train = with_trainer if FRAMEWORK == "transformers" else with_lightning


def step() -> dict[str, float]:
    """The mean step of a round, without its first ones."""
    means: dict[str, list[float]] = {"floor": [], "ours": [], "the floor again": []}
    names = deque(means)
    # launch spaces its votes by the clock, which runs on through the others' turns.
    steering._VOTE_SECONDS *= len(names)  # noqa: SLF001
    for number in range(ROUNDS):
        with patch.dict(os.environ, LAUNCH_CHECKPOINT_DIR=f"checkpoints-{number}"):
            for name, seconds in in_turns(names).items():
                means[name].append(statistics.mean(seconds[WARM_UP:]))
        names.rotate()
    return paired(means)


def in_turns(names: Iterable[str]) -> dict[str, list[float]]:
    """Each step's seconds, of whole trainings that take turns, since the machine's speed changes within a second.

    A framework owns its loop, and launch's must be in the main thread. So each training is a greenlet.
    """
    seconds: dict[str, list[float]] = {name: [] for name in names}
    caller, start = greenlet.getcurrent(), 0.0

    def after_step(name: str, _: object) -> None:
        nonlocal start
        seconds[name].append(time.perf_counter() - start)
        if len(seconds[name]) % STEPS_IN_A_TURN == 0:
            caller.switch()
        start = time.perf_counter()

    trainings = [greenlet(partial(train, name == "ours", partial(after_step, name))) for name in seconds]
    while not all(each.dead for each in trainings):
        for each in trainings:
            each.switch()
    return seconds


def pause() -> dict[str, float]:
    """The framework's own save. launch's pauses are in the events that this prints."""
    os.environ["SAGEMAKER_BASE_DIR"] = str(Path.cwd())
    layout, own = Layout.current(), []
    del os.environ["LAUNCH_CHECKPOINT_DIR"]
    layout.record.parent.mkdir(parents=True)
    settings = Settings(checkpoints=CheckpointSettings(Path("stored").absolute().as_uri() + "/", "direct", 1, None, 1))
    layout.record.write_text(JobRecord("job", "run", Code("", ""), settings, {}).to_json())

    def save_as_the_script_would(save: Callable[[], None]) -> None:
        start = time.perf_counter()
        save()
        own.append(time.perf_counter() - start)

    def await_the_last_save(_: object) -> None:
        for thread in threading.enumerate():
            if thread.name == "checkpoint":
                thread.join()

    train(False, save_as_the_script_would)
    train(True, await_the_last_save)
    return {"floor": statistics.median(own)}


if __name__ == "__main__":
    imports.install(FRAMEWORK)
    result = step() if WORK == "step" else pause()
    if os.environ.get("RANK", "0") == "0":
        print("RESULT", json.dumps(result))
