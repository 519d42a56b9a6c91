"""Wraps three methods of the Trainer. It has no entry point, and a callback cannot choose the checkpoint."""

from __future__ import annotations

import inspect
import sys
from functools import wraps
from itertools import count
from pathlib import Path
from typing import Any

from launcher.runtime.frameworks.saying import check_version, print_metrics, say_once
from launcher.runtime.frameworks.trainer.arguments import prepare
from launcher.runtime.frameworks.trainer.saving import saves
from launcher.runtime.signals import tell_supervisor

TESTED = {"transformers": ("4.56", "5.27"), "trl": ("0.23", "1.20")}


def adapt(module: Any) -> None:
    trainer_class, calls = module.Trainer, count()
    own_init, own_train, own_save = trainer_class.__init__, trainer_class.train, trainer_class.save_model

    class LoggedMetrics(module.TrainerCallback):
        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
            numbers = {name: float(value) for name, value in logs.items() if isinstance(value, int | float)}
            if state.is_world_process_zero and numbers:
                print_metrics(state.global_step, numbers)

    @wraps(own_init)
    def init(*args: Any, **kwargs: Any) -> None:
        tell_supervisor("runtime")
        for name in TESTED.keys() & sys.modules.keys():
            check_version(name, sys.modules[name].__version__, *TESTED[name])
        given = inspect.signature(own_init).bind(*args, **kwargs)
        settings = given.arguments.get("args") or module.TrainingArguments(output_dir="tmp_trainer")
        prepare(settings)
        given.arguments["args"] = settings
        own_init(*given.args, **given.kwargs)
        args[0].add_callback(LoggedMetrics)

    @wraps(own_train)
    def train(trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        from launcher.runtime.frameworks.trainer.training import SteeredTraining

        def run(checkpoint: Any) -> Any:
            return own_train(trainer, checkpoint, *args, **kwargs)

        saves().output_dirs.add(Path(trainer.args.output_dir).resolve())
        saves().training = True
        try:
            if next(calls):
                say_once(
                    "Warning: only the first train() has checkpoints. The cluster, the metrics and the model work for "
                    "this one too, but after an interruption it starts again."
                )
                return run(resume_from_checkpoint)
            return SteeredTraining(trainer).run(run, resume_from_checkpoint)
        finally:
            saves().training = False

    @wraps(own_save)
    def save_model(trainer: Any, output_dir: Any = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or trainer.args.output_dir).resolve()
        saves().save_on_every_host(trainer, folder, lambda: own_save(trainer, output_dir, _internal_call))
        # push_to_hub calls it too, for a script that may save nothing else.
        saves().note(folder, by_trainer=True)

    trainer_class.__init__, trainer_class.train, trainer_class.save_model = init, train, save_model
