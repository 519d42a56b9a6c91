"""One call of `Trainer.train`, under launch's steering."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import Trainer, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from launcher.contract.position import Position
from launcher.runtime.frameworks.attributes import is_the_scripts
from launcher.runtime.frameworks.batch_plan import BatchPlan, scaling
from launcher.runtime.frameworks.batches import MicroBatches, Source
from launcher.runtime.frameworks.files import share
from launcher.runtime.frameworks.outline import Outline, optimizers_of
from launcher.runtime.frameworks.patching import replacing_method
from launcher.runtime.frameworks.rates import RateCurves, change_rate, peak_rate
from launcher.runtime.frameworks.replicas import settle_buckets
from launcher.runtime.frameworks.saying import replaced, say_once
from launcher.runtime.frameworks.steering import Steering
from launcher.runtime.frameworks.trainer.arguments import apply_plan
from launcher.runtime.frameworks.trainer.beside_adapter import BesideAdapter
from launcher.runtime.frameworks.trainer.feeding import Feeding
from launcher.runtime.frameworks.trainer.files import TrainerFiles
from launcher.runtime.frameworks.trainer.own_checkpoints import newest_listed, unless_torn
from launcher.runtime.frameworks.trainer.running import RunningState
from launcher.runtime.frameworks.trainer.saving import saves
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.seeds import reseed
from launcher.runtime.training.start import meet

_NAME = "transformers"
_KEEPS_ORDER = "the run began with the Trainer's own order of samples, and keeps it"


class SteeredTraining(TrainerCallback):
    """A step ends where the next one asks for its batches: after its evaluation, its own save and its epoch's end."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._peers, args = trainer, meet(), trainer.args
        self._steering = Steering(self._peers, self, args.output_dir)
        self._resumed = self._steering.restore(_NAME)
        roots = () if self._resumed else dict.fromkeys([self._steering.place.folder, Path(args.output_dir).absolute()])
        self._listed = next(filter(None, (newest_listed(root, args.max_steps, self._peers) for root in roots)), None)
        found = self._find_source()
        self._source = found if isinstance(found, Source) else None
        self._pinned = found if isinstance(found, str) else None
        if trainer.is_deepspeed_enabled:
            self._pinned = "DeepSpeed's shards belong to their ranks"
        self._feeding: Feeding | None = None
        self._sharded = sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or _is_split(trainer)
        self._files = TrainerFiles(trainer, self._peers, by_trainer=sharded or not self._source)
        self._outline = Outline(self._resumed.rank_state if self._resumed else {})
        self._steering.refuse(self._outline.note_model(self._files.model))
        self._brought_optimizer = trainer.optimizer is not None
        self._plan = self._choose_plan()
        streaming = self._source.arrangement(self._seed, self._plan) if self._source else None
        self._streaming = self._steering.arranged(streaming, self._resumed)
        saves().train_with(self._peers)
        self._over = self._ended = False

    def _find_source(self) -> Source | str:
        """Or why the Trainer keeps its own loader."""
        if self._listed or (self._resumed and self._resumed.position.pinned == _KEEPS_ORDER):
            return _KEEPS_ORDER
        if isinstance(found := _source_of(self._trainer, self._peers), str):
            say_once(
                f"Warning: {found}. Checkpoints, stops and metrics work, and a resume restores the weights, the "
                "optimizer and the step. But it may not be exact, and it needs the same number of processes."
            )
        return found

    def _choose_plan(self) -> BatchPlan:
        args, steering = self._trainer.args, self._steering
        size = args.per_device_train_batch_size
        taken = size * args.gradient_accumulation_steps * args.world_size
        plan = BatchPlan(scaling().get("global_batch", taken), size)
        if not self._source and plan.global_batch != taken:
            raise ValueError(
                f"a step would take {taken} samples and not scaling.global_batch's {plan.global_batch}, since "
                f"{self._pinned}. Make it a multiple of the device batch ({size}) times the processes."
            )
        if self._resumed:
            then = self._resumed.position
            steering.require("seed", then.seed, self._seed)
            steering.require("dataset size", then.samples, len(self._source) if self._source else None)
            plan = steering.continued(plan, then)
        # DeepSpeed has the size in its own settings too.
        if self._source and not self._trainer.is_deepspeed_enabled:
            plan = steering.fitted(plan)
        if self._resumed or plan.asked:
            apply_plan(args, plan)
        return plan

    def run(self, train: Any, theirs: Any) -> Any:
        """`train` takes the folder to resume from. `theirs` is the script's, for a run that has none of its own."""
        trainer, steering = self._trainer, self._steering
        with steering.steering(), ExitStack() as patches:
            if self._source:
                if hasattr(self._source.sampler, "lengths"):
                    # group_by_length sorts within spans that would otherwise depend on the cluster.
                    self._source.sampler.batch_size = self._plan.global_batch
                batches = MicroBatches(self._source, self._plan, self._seed, self._peers, self._streaming)
                self._feeding = Feeding(trainer, batches, self._seed, lambda each: steering.meter.timing(each))
                self._feeding.install(patches)
            self._running = RunningState(trainer, self._peers, patches)
            hooks: dict[str, Callable[..., Any]] = {
                "_load_from_checkpoint": self._load_weights,
                "_load_optimizer_and_scheduler": self._load_optimizer,
                "get_batch_samples": self._between_steps,
                "log": self._log,
                "_load_best_model": self._load_best_model,
            }
            for name, hook in hooks.items():
                patches.enter_context(replacing_method(trainer, name, hook))
            if self._resumed:
                self._best = self._files.put_back_best(self._resumed.folder)
                patches.enter_context(patch.object(trainer.args, "eval_on_start", False))
            trainer.add_callback(self)
            patches.callback(trainer.remove_callback, self)
            result = train(self._checkpoint(theirs))
        reseed(self._seed, "end")
        return result._replace(training_loss=result.metrics["train_loss"])

    def _checkpoint(self, theirs: Any) -> Any:
        if folder := self._resumed.folder if self._resumed else self._listed:
            return str(folder)
        if theirs is True:
            # On a fresh disk there is none, which the Trainer takes for an error.
            output = self._trainer.args.output_dir
            theirs = get_last_checkpoint(output) if Path(output).is_dir() else None
        if (theirs := unless_torn(theirs or None, self._steering.place.folder, self._peers)) and self._source:
            say_once(f"Taking up the script's own {theirs}. The rest of its epoch comes in launch's order of samples.")
        return theirs

    @property
    def _seed(self) -> int:
        args = self._trainer.args
        return args.seed if args.data_seed is None else args.data_seed

    def position(self) -> Position:
        args, state = self._trainer.args, self._trainer.state
        return Position(
            framework=_NAME,
            step=state.global_step,
            total=state.max_steps,
            stopped=self._over and state.global_step < state.max_steps,
            world_size=args.world_size,
            global_batch=self._plan.global_batch,
            device_batch=self._plan.device_batch,
            samples=len(self._source) if self._source else None,
            seed=self._seed,
            lr=args.learning_rate,
            pinned=self._pinned,
            streaming=self._streaming.facts() if self._streaming else None,
        )

    def take(self, folder: Path, spare: Path | None) -> Callable[[], None] | None:
        return self._files.take(folder, spare)

    def rank_state(self) -> dict[str, Any]:
        own = {"beside the adapter": self._beside.taken(), "mean": self._feeding and self._feeding.loss_is_a_mean}
        return own | self._running.taken() | self._outline.taken(self._optimizers())

    def _optimizers(self) -> dict[str, Any]:
        """From inside Accelerate's wrappers."""
        optimizer, scheduler = self._trainer.optimizer, self._trainer.lr_scheduler
        inner = [getattr(optimizer, "optimizer", optimizer)], [getattr(scheduler, "scheduler", scheduler)]
        return optimizers_of(None if self._sharded else self._files.model, *inner)

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self._trainer
        self._steering.refuse(self._outline.note_optimizers(self._optimizers()))
        settle_buckets(trainer.model_wrapped)
        self._running.watch()
        self._beside = BesideAdapter(self._files.model, sharded=self._sharded)
        if self._resumed:
            then = self._resumed.position
            self._follow_the_curve(then)
            state.best_model_checkpoint = self._best and str(self._best)
            # Left alone, the Trainer would take one step too many.
            self._over = control.should_training_stop = then.stopped or then.step >= state.max_steps
        elif self._brought_optimizer and self._plan.lr and (theirs := peak_rate(trainer.optimizer)):
            ours = replaced("the optimizer's LR", theirs, self._plan.lr, "by `scaling`")
            change_rate([trainer.optimizer], [trainer.lr_scheduler], theirs, ours)

    def _follow_the_curve(self, then: Position) -> None:
        """Loading has put back the old base rate, and the old curve's value."""
        trainer, rate = self._trainer, self._trainer.args.learning_rate
        if then.lr and then.lr != rate:
            change_rate([trainer.optimizer], [trainer.lr_scheduler], then.lr, rate)
        if then.total != trainer.state.max_steps:
            self._curves.follow()
        if (then.lr, then.total) != (rate, trainer.state.max_steps):
            now = trainer.optimizer.param_groups[0]["lr"]
            say_once(f"The LR or the run's length has changed, and the LR is now {now:.6g}.")

    def _load_optimizer(self, own: Any, *args: Any) -> None:
        self._steering.refuse(self._outline.note_optimizers(self._optimizers()))
        self._curves = RateCurves([self._trainer.lr_scheduler])
        own(*args)

    def _load_weights(self, own: Any, folder: str, model: Any = None) -> None:
        # The names in a checkpoint are those from before torch.compile.
        own(folder, model or getattr(self._trainer.model, "_orig_mod", None))

    def _between_steps(self, own: Any, batches: Iterator[Any], count: int, *rest: Any) -> Any:
        # After a resume, transformers 4 goes on asking past the epoch's end.
        if self._over or (self._source and not list(islice(batches, count))):
            return [], None
        if self._steering.begun:
            self._steering.after_step(self._trainer.state.global_step)
        elif self._source:
            self._begin()
        return own(batches, count, *rest)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        # With its own loader, the Trainer reads its random state only after the first batches.
        self._begin()

    def _begin(self) -> None:
        if self._steering.begun:
            return
        if resumed := self._resumed:
            self._running.begin(resumed.rank_state, same_ranks=resumed.position.world_size == self._peers.size)
            self._beside.put_back(resumed.rank_state["beside the adapter"])
            self._files.check_loaded(resumed.folder)
            if self._feeding:
                self._feeding.loss_is_a_mean = resumed.rank_state["mean"]
        else:
            self._running.begin({}, same_ranks=True)
        self._steering.begin(self._trainer.model_wrapped, resumed)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._over:
            control.should_log = control.should_evaluate = control.should_save = False

    def _log(self, own: Any, logs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if "train_runtime" in logs:
            self._begin()
            logs["train_loss"] = self._running.finish()
            self._end()
        return own(logs, *args, **kwargs)

    def _load_best_model(self, own: Any) -> None:
        self._end()
        own()

    def _end(self) -> None:
        """Before the summary, and before the best model takes the last one's place. Their order varies by release."""
        if self._ended:
            return
        self._begin()
        self._ended = self._over = True
        self._steering.after_step(self._trainer.state.global_step, last=True)
        reseed(self._seed, "over")
        saves().training = False
        if self._trainer.args.load_best_model_at_end and (best := self._files.best()):
            share(best, self._peers)
            self._trainer.state.best_model_checkpoint = str(best)


def _source_of(trainer: Any, peers: Peers) -> Source | str:
    maker = next(filter(_makes_the_loader, type(trainer).__mro__))
    if maker is not Trainer and not is_the_scripts(maker):
        return f"{maker.__name__} loads the data in a way of its own"
    if _is_split(trainer) or trainer.args.n_gpu > 1:
        return "a batch is divided among several devices"
    found = Source.of(trainer.get_train_dataloader(), peers)
    if isinstance(found, Source) and found.batch_size != trainer.args.per_device_train_batch_size:
        return "the loader's batch size is not per_device_train_batch_size"
    return found


def _makes_the_loader(kind: type) -> bool:
    """Not one that leaves it to `super()`, as the DPO trainer of TRL 0.23 does."""
    method = vars(kind).get("get_train_dataloader")
    return method is not None and (
        kind is Trainer or "get_train_dataloader" not in inspect.unwrap(method).__code__.co_names
    )


def _is_split(trainer: Any) -> bool:
    """By tensor, context or sequence parallelism."""
    return any(getattr(trainer, f"get_{kind}_size", lambda: 1)() > 1 for kind in ("tp", "cp", "sp"))
