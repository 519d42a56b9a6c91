"""One call of `Trainer.fit`, under launch's steering."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from launcher.contract.manifest import CheckpointError
from launcher.contract.position import Position
from launcher.runtime.frameworks.batch_plan import BatchPlan, scaling
from launcher.runtime.frameworks.batches import MicroBatches, Source
from launcher.runtime.frameworks.imports import DEFAULT_SEED
from launcher.runtime.frameworks.lightning import restart
from launcher.runtime.frameworks.lightning.cluster import replicate_with_frozen
from launcher.runtime.frameworks.lightning.feeding import Pace, StandInLoader, source_of, without_accumulation
from launcher.runtime.frameworks.lightning.files import CHECKPOINT, LightningFiles
from launcher.runtime.frameworks.lightning.learning_rate import LearningRate
from launcher.runtime.frameworks.lightning.running import EpochState
from launcher.runtime.frameworks.lightning.saving import saved_files
from launcher.runtime.frameworks.outline import Outline, optimizers_of
from launcher.runtime.frameworks.patching import replacing_method
from launcher.runtime.frameworks.replicas import settle_buckets
from launcher.runtime.frameworks.saying import say_once
from launcher.runtime.frameworks.steering import Resumed, Steering
from launcher.runtime.training.data.streaming.arrangement import Arrangement
from launcher.runtime.training.seeds import reseed
from launcher.runtime.training.start import meet

_NAME = "lightning"


class SteeredFit:
    """A step ends where the next one asks for its first batch: after its validation and its epoch's end."""

    def __init__(self, pl: Any, trainer: Any) -> None:
        self._pl, self._trainer, self._patches = pl, trainer, ExitStack()
        self._fit_loop, self._epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        self._pace = Pace(trainer)
        self._resumed: Resumed | None = None
        self._feed: StandInLoader | None = None
        self._pinned: str | None = None
        self._samples: int | None = None
        self._streaming: Arrangement | None = None
        self._over = False

    def run(self, fit: Callable[[], None]) -> None:
        with self._patches:
            self._wrap(self._trainer.strategy, "setup_environment", self._join)
            self._wrap(self._trainer._checkpoint_connector, "resume_start", self._choose_checkpoint)
            self._wrap(self._trainer._checkpoint_connector, "restore_training_state", self._restore)
            self._wrap(self._fit_loop._data_source, "dataloader", self._loader)
            if isinstance(self._trainer.strategy, self._pl.strategies.DDPStrategy):
                self._wrap(
                    self._trainer.strategy, "_setup_model", partial(replicate_with_frozen, self._pl, self._trainer)
                )
            fit()
        reseed(self._seed, "end")

    def _wrap(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        self._patches.enter_context(replacing_method(owner, name, function))

    def _join(self, own: Any) -> None:
        own()
        self._peers = peers = meet()
        self._steering = Steering(peers, self, self._trainer.default_root_dir)
        self._patches.enter_context(self._steering.steering())
        self._files = LightningFiles(self._pl, self._trainer, peers)
        self._resumed = self._steering.restore(_NAME)
        self._seed = peers.from_first(own_seed := torch.initial_seed())
        # For a loader of the script's: ranks that would draw alike without launch do so, and others do not.
        self._loader_seed = own_seed, peers.rank if own_seed == DEFAULT_SEED else 0
        if self._resumed and (then := self._resumed.position.seed) != self._seed:
            say_once(
                f"Warning: the run began with the seed {then}, and keeps it. The script now gives {self._seed}, so "
                "whatever it drew before fit(), such as a split of the data, differs. Give it a fixed seed."
            )
            self._seed = then

    def _loader(self, own: Any) -> Any:
        trainer = self._trainer
        if reloads := trainer.reload_dataloaders_every_n_epochs:
            reseed(self._seed, "loader", trainer.current_epoch // reloads)
            if "global_batch" not in scaling():
                self._pinned = "its loader is made anew as it trains, and no scaling.global_batch fixes the batch"
        loader = own()
        source = source_of(trainer, loader, self._peers)
        if isinstance(source, str):
            self._keep_loader(loader, source)
            return loader
        self._plan, self._samples = self._plan_for(source), None if reloads else len(source)
        if self._resumed:
            self._steering.require("dataset size", self._resumed.position.samples, self._samples)
        # A loader that is made anew may have other data in each epoch.
        resumed = None if reloads else self._resumed
        self._streaming = self._steering.arranged(source.arrangement(self._seed, self._plan), resumed)
        batches = MicroBatches(source, self._plan, self._seed, self._peers, self._streaming)
        self._feed = StandInLoader(
            trainer, batches, self._pace, self._seed, lambda each: self._steering.meter.timing(each)
        )
        return self._feed

    def _plan_for(self, source: Source) -> BatchPlan:
        plan = BatchPlan.of(source.batch_size, self._pace.accumulation)
        if self._resumed and not self._trainer.reload_dataloaders_every_n_epochs:
            plan = self._steering.continued(plan, self._resumed.position)
        automatic = self._trainer.lightning_module.automatic_optimization
        return self._steering.fitted(plan) if automatic else without_accumulation(plan, self._peers)

    def _keep_loader(self, loader: Any, reason: str) -> None:
        size, self._feed, self._pinned = getattr(loader, "batch_size", None) or 1, None, reason
        self._plan = BatchPlan(size * self._pace.accumulation * self._peers.size, size)
        if self._resumed:
            self._steering.require("reason to keep the loader", self._resumed.position.pinned, reason)
        given = scaling()
        if any(given.get(key, value) != value for key, value in vars(self._plan).items()):
            raise ValueError(
                f"`scaling` cannot set the batch, since {reason}. Remove scaling.global_batch and scaling.device_batch."
            )
        say_once(
            f"Warning: {reason}. Checkpoints, stops and metrics work, and a resume restores the weights, the optimizer "
            "and the step. It returns to the loader's state, or reads past the epoch's first batches, which is exact "
            "only if they come in the same order again. It needs the same number of processes."
        )
        if self._peers.size > 1 and isinstance(getattr(loader, "dataset", None), torch.utils.data.IterableDataset):
            say_once("Warning: each rank reads the whole dataset, unless the dataset divides itself among them.")
        reseed(*self._loader_seed, "start", self._trainer.current_epoch)

    def _choose_checkpoint(self, own: Any, theirs: Any = None, **kwargs: Any) -> None:
        """The script's is for a run that has none of its own."""
        self._outline = Outline(self._resumed.rank_state if self._resumed else {})
        if not self._loads_shards:
            self._steering.refuse(self._outline.note_model(self._trainer.lightning_module))
        if not self._resumed:
            return own(theirs, **kwargs)
        # It has been verified, and holds whatever objects the script has put in it.
        trusted = {"weights_only": False} if "weights_only" in kwargs else {}
        own(str(self._resumed.folder / CHECKPOINT), **trusted)
        self._loaded = self._trainer._checkpoint_connector._loaded_checkpoint
        return self._files.put_back_their_own(self._resumed.folder, self._loaded)

    def _restore(self, own: Any) -> None:
        """The optimizers have been made, and the callbacks that run trials of their own are done."""
        trainer = self._trainer
        self._steering.refuse(self._outline.note_optimizers(self._optimizers()))
        self._rate = LearningRate(trainer)
        own()
        if any(type(each).__name__ == "ModelPruning" for each in trainer.callbacks):
            say_once("Warning: ModelPruning leaves its masks out of a checkpoint, so a resume is not exact.")
        if isinstance(trainer.strategy, self._pl.strategies.DeepSpeedStrategy):
            self._pinned = "DeepSpeed's shards belong to their ranks"
        self._wrap(self._fit_loop, "run", self._run)
        self._wrap(self._fit_loop, "on_advance_start", self._start_epoch)
        self._wrap(self._fit_loop, "on_run_end", self._end)
        self._wrap(self._epoch_loop, "advance", self._advance)
        self._wrap(self._epoch_loop, "_get_monitor_value", self._first_ranks_value)
        if hasattr(self._epoch_loop, "_broadcast_sigterm_tensor"):
            # It makes the ranks wait for each other at every batch, for a handler that is not in use.
            self._wrap(self._epoch_loop, "_broadcast_sigterm_tensor", lambda _: None)
        self._wrap(trainer.strategy, "backward", self._backward)
        self._wrap(trainer._logger_connector, "update_train_step_metrics", self._after_batch)

    @property
    def _loads_shards(self) -> bool:
        """Such a strategy has divided the model before it loads, and names by itself what does not fit."""
        return self._trainer.strategy.restore_checkpoint_after_setup

    def _optimizers(self) -> dict[str, Any]:
        trainer = self._trainer
        schedulers = (each.scheduler for each in trainer.lr_scheduler_configs)
        return optimizers_of(None if self._loads_shards else trainer.lightning_module, trainer.optimizers, schedulers)

    def _run(self, own: Any) -> None:
        loop = self._fit_loop
        settle_buckets(self._trainer.strategy.model)
        if self._resumed:
            epochs = self._trainer.current_epoch
            epoch, self._done_in_epoch = self._resumed.rank_state["place"]
            restart.as_if_between_epochs(loop, epoch)
        loop.setup_data()
        if loop._combined_loader is None:
            return own()
        if reloads := self._trainer.reload_dataloaders_every_n_epochs:
            loop._last_train_dl_reload_epoch -= loop._last_train_dl_reload_epoch % reloads
        self._rate.choose(self._plan.lr, fresh=not self._resumed)
        self._state = EpochState(self._pl, self._trainer)
        if self._resumed and (self._resumed.position.stopped or loop.done):
            # Lightning would skip the hooks, in which a script may save its model.
            loop.on_run_start()
            restart.set_epoch(loop, max(epochs - 1, 0))
            loop.on_advance_start()
            restart.set_epoch(loop, epochs)
            return loop.on_run_end()
        return own()

    def _start_epoch(self, own: Any) -> None:
        reseed(self._seed, "epoch", self._trainer.current_epoch)
        self._state.forget_earlier_sums()
        own()
        if not self._feed:
            reseed(*self._loader_seed, "start", self._trainer.current_epoch)

    def _advance(self, own: Any, fetcher: Any) -> None:
        loop, self._fetcher = self._epoch_loop, fetcher
        if not self._steering.begun:
            self._begin()
        elif loop.batch_progress.current.ready % self._trainer.accumulate_grad_batches == 0:
            self._steering.after_step(self._step)
        if not self._feed:
            reseed(*self._loader_seed, self._trainer.current_epoch, "fetch", loop.batch_progress.current.ready)
        own(fetcher)

    def _begin(self, *, over: bool = False) -> None:
        if self._resumed:
            self._return_to(self._resumed, over)
        else:
            self._state.begin({})
        self._steering.begin(self._trainer.strategy.model, self._resumed)
        self._files.continue_tables()

    def _return_to(self, resumed: Resumed, over: bool) -> None:
        trainer, then, connector = self._trainer, resumed.position, self._trainer._checkpoint_connector
        if self._step != then.step:
            raise CheckpointError(
                f"Lightning is at step {self._step} after loading the checkpoint of step {then.step}."
            )
        # The hooks that begin training and an epoch have run again, and the checkpoint has their effect already.
        connector._loaded_checkpoint = self._loaded
        connector.restore_model()
        connector.restore_callbacks()
        connector.restore_optimizers_and_schedulers()
        connector._loaded_checkpoint = self._loaded = {}
        self._state.begin(resumed.rank_state)
        trainer.should_stop |= resumed.rank_state["should stop"]
        self._rate.change_from(then.lr)
        if over:
            return
        if then.total != self.position().total:
            self._rate.curves.follow()
        count = self._done_in_epoch
        if self._feed:
            then_accumulation = -(-then.global_batch // then.device_batch // then.world_size)
            count = count // then_accumulation * self._plan.accumulation
        else:
            seed = *self._loader_seed, trainer.current_epoch
            restart.return_to(self._fetcher, count, resumed.rank_state["loader"], seed)
        restart.skip_batches(self._epoch_loop, self._fetcher, count)

    def _backward(self, own: Any, loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        weight = self._feed.weight if self._feed else 1
        return own(loss if weight == 1 else loss * weight, *args, **kwargs)

    def _after_batch(self, own: Any) -> None:
        self._state.add_earlier_sums()
        own()
        if self._feed and self._feed.ends_step:
            reseed(self._seed, "after", self._step)

    def _first_ranks_value(self, own: Any, key: str) -> Any:
        """A plateau's metric is each rank's own unless the script syncs it, and the ranks must keep one LR."""
        value = own(key)
        return self._peers.from_first(value if value is None else value.cpu())

    def _end(self, own: Any) -> None:
        if not self._steering.begun:
            self._begin(over=True)
        self._over = True
        self._steering.after_step(self._step, last=True)
        reseed(self._seed, "over")
        saved_files().fitting = False
        own()

    @property
    def _step(self) -> int:
        """As the loggers count. `global_step` counts each optimizer."""
        return self._epoch_loop._batches_that_stepped

    @property
    def _wants_to_stop(self) -> bool:
        """By its own choice. Under `max_time` a resume asks the clock again."""
        timers = (each for each in self._trainer.callbacks if isinstance(each, self._pl.callbacks.Timer))
        return self._trainer.should_stop and all((each.time_remaining() or 1) > 0 for each in timers)

    def position(self) -> Position:
        total = self._trainer.estimated_stepping_batches
        return Position(
            framework=_NAME,
            step=self._step,
            total=total if 0 < total < float("inf") else 0,
            stopped=self._over and self._wants_to_stop,
            world_size=self._peers.size,
            global_batch=self._plan.global_batch,
            device_batch=self._plan.device_batch,
            samples=self._samples,
            seed=self._seed,
            lr=self._rate.value,
            pinned=self._pinned,
            streaming=self._streaming.facts() if self._streaming else None,
        )

    def take(self, folder: Path, spare: Path | None) -> Callable[[], None] | None:
        return self._files.take(folder, spare, self._step, last=self._over)

    def rank_state(self) -> dict[str, Any]:
        loader = None if self._feed or self._over else restart.loader_state(self._fetcher)
        place = restart.place_of(self._fit_loop, over=self._over)
        own = {"loader": loader, "place": place, "should stop": self._wants_to_stop}
        return self._state.taken() | own | self._outline.taken(self._optimizers())
