"""The job, as a training script sees it."""

from __future__ import annotations

import atexit
import json
import os
import weakref
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from launcher.contract.layout import Layout
from launcher.contract.lines import format_metrics
from launcher.contract.record import JobRecord
from launcher.contract.scaling import resolve_scaling
from launcher.runtime.checkpoints.place import FOLDER_VARIABLE, find_place
from launcher.runtime.checkpoints.reader import CheckpointReader
from launcher.runtime.restarted import offer_micro_batch
from launcher.runtime.training import channels, models, weights
from launcher.runtime.training.best import Best, files_of_bests
from launcher.runtime.training.data.batches import BatchRequest, Collate, load_batches, size_of, with_samples
from launcher.runtime.training.data.feed import Feed, Share, plan_order
from launcher.runtime.training.data.skipping import BadSamples
from launcher.runtime.training.data.streaming.arrangement import Arrangement, check_alike
from launcher.runtime.training.data.streaming.dataset import Streamed
from launcher.runtime.training.data.streaming.mixing import check_not_wrapped
from launcher.runtime.training.guards.patrol import Guards
from launcher.runtime.training.loop import Loop, RunLength
from launcher.runtime.training.micro_batch import largest_micro_batch, lowered
from launcher.runtime.training.peer_wait import PeerWait
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.precision import dtype_named
from launcher.runtime.training.seeds import each_under_its_seed
from launcher.runtime.training.state.holders import TrainingState
from launcher.runtime.training.state.inventory import stateful_objects
from launcher.runtime.training.state_dicts import whole_weights, write_weights
from launcher.runtime.training.step import Step
from launcher.runtime.training.vote import Action

_T = TypeVar("_T")


class Job:
    """Made by `runtime.init`. Call its methods on every rank, unless one says otherwise."""

    def __init__(
        self,
        seed: int,
        device: torch.device,
        local_rank: int,
        peers: Peers,
        dtype: torch.dtype,
        scaling: Mapping[str, Any],
        record: JobRecord | None,
    ) -> None:
        self.seed, self.device, self.local_rank = seed, device, local_rank
        self.rank, self.world_size, self.is_main = peers.rank, peers.size, peers.rank == 0
        self.scaling = self._asked_scaling = resolve_scaling(scaling, peers.size)
        self.hyperparameters: dict[str, Any] = json.loads(os.environ.get("SM_HPS", "{}"))
        self.channels = channels.find(os.environ)
        self._peers, self._dtype, self._scaling_settings = peers, dtype, scaling
        self._scaler = torch.amp.GradScaler(device.type) if dtype == torch.float16 else None
        self._name = record.name if record else None
        self._record, self._say = record, peers.say
        place = find_place(Layout.current(), record)
        self.checkpoint_dir = place.folder if place else None
        self._reader = CheckpointReader(place, peers) if place else None
        self.resuming = self._reader is not None and self._reader.has_begun
        asked, largest = self.scaling.device_batch or 0, largest_micro_batch(place, record, peers)
        if largest and largest < asked:
            peers.say(lowered(largest, asked))
            sizes = {"global_batch": self.scaling.global_batch, "device_batch": largest}
            self.scaling = resolve_scaling({**scaling, **sizes}, peers.size)
        self._wrapped: list[models.WrappedModel] = []
        self._loop: Loop | None = None
        self._has_kept_state = False
        self._skipped_weights: list[tuple[nn.Module, Exception]] = []

    @property
    def model_dir(self) -> Path:
        return _made(os.environ.get("SM_MODEL_DIR", "model"))

    @property
    def output_dir(self) -> Path:
        return _made(os.environ.get("SM_OUTPUT_DATA_DIR", "output"))

    def channel(self, name: str) -> Path:
        """The folder of one of the spec's inputs. Any rank may ask."""
        if name not in self.channels:
            others = f"The channels are {', '.join(self.channels)}." if self.channels else "The job has none."
            raise LookupError(f"there is no input channel {name!r}. {others} Add inputs.{name} to the spec.")
        return self.channels[name]

    def log(self, **metrics: Any) -> None:
        """Prints rank 0's values, at the current step unless `step=` is given. Other ranks need not call."""
        if not self.is_main:
            return
        step = metrics.pop("step", self._loop.step if self._loop else None)
        values = {}
        for name, value in metrics.items():
            try:
                values[name] = float(value.detach() if isinstance(value, torch.Tensor) else value)
            except (TypeError, ValueError, RuntimeError):
                raise TypeError(f"job.log takes single numbers, and {name} is {value!r}.") from None
        self._say(format_metrics(step, values))

    def wrap(
        self,
        model: nn.Module,
        *,
        bucket_mb: float | None = None,
        reduce_dtype: torch.dtype | str | None = None,
        shard: type | Iterable[type] | None = None,
    ) -> nn.Module:
        """Puts the model on the device: in DDP where there are peers, or in FSDP2 units of the `shard` classes."""
        dtype = dtype_named(reduce_dtype, "reduce_dtype") if reduce_dtype else None
        if shard is not None:
            if bucket_mb is not None:
                raise ValueError("bucket_mb is a setting of DDP, and has no effect on a sharded model. Give only one.")
            model = models.shard(model, self.device, [shard] if isinstance(shard, type) else shard, dtype)
        else:
            model = model.to(self.device)
        replica = None
        if shard is None and self.world_size > 1 and any(each.requires_grad for each in model.parameters()):
            replica = models.replicate(model, self.device, bucket_mb, dtype)
        self._wrapped.append(models.WrappedModel(model, replica, self._peers, dtype))
        return model if replica is None else replica

    def autocast(self) -> torch.autocast:
        """For the forward pass and the loss, in the precision given to `init`."""
        if self._dtype == torch.float32:
            return torch.autocast(self.device.type, enabled=False)
        return torch.autocast(self.device.type, self._dtype)

    def steps_per_epoch(self, dataset: Any, *, drop_last: bool = False, per_host: bool | None = None) -> int:
        per_host = self._per_host(dataset, per_host)
        sizes = self._peers.gather(size_of(dataset)) if per_host else [size_of(dataset)]
        share = Share.of(self._peers, sizes, per_host=per_host)
        return plan_order(share, self.scaling, self._scaling_settings, drop_last=drop_last).steps_per_epoch

    def loop(
        self,
        dataset: Any,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        state: Mapping[str, Any] | None = None,
        workers: int = 0,
        collate: Collate | None = None,
        group_by: Sequence[Hashable] | None = None,
        drop_last: bool = False,
        pause_after: int | None = None,
        per_host: bool | None = None,
        skip_bad_samples: int = 0,
    ) -> Iterator[Step]:
        """Restores `state` from the newest whole checkpoint, then yields the optimizer steps that are left."""
        length = RunLength(epochs, steps, pause_after)
        per_host = self._per_host(dataset, per_host)
        share = Share.of(self._peers, self._peers.gather(size_of(dataset)), per_host=per_host)
        # The order is that of the micro-batch that was asked for, so that a smaller one keeps each step's samples.
        order = plan_order(share, self._asked_scaling, self._scaling_settings, drop_last=drop_last)
        order = replace(order, device_batch=self.scaling.device_batch or order.device_batch)
        offer_micro_batch(order.device_batch)
        feed = Feed(self.seed, share, order, group_by, self._arrangement(dataset))
        bad_samples = BadSamples(skip_bad_samples, self._peers, feed)
        objects, saved = stateful_objects(), self._reader is not None
        kept = TrainingState(
            state or {}, self._scaler, self._say, wrapped=self._wrapped, candidates=objects, saved=saved
        )
        if kept and self._reader and self._has_kept_state:
            raise RuntimeError("a job has one line of checkpoints, so only one job.loop can take `state`.")
        self._has_kept_state |= bool(kept)
        self._describe(share, kept)
        skipped, self._skipped_weights = (self._skipped_weights, []) if kept else ([], self._skipped_weights)
        for model, error in skipped:
            if not kept.holds(model):
                raise error
        self._loop = Loop(
            job_name=self._name,
            device=self.device,
            peers=self._peers,
            guards=Guards(self._peers, kept, objects),
            lacks_weights=bool(skipped),
            reader=self._reader if kept else None,
            state=kept,
            feed=feed,
            length=length,
            peer_wait=PeerWait([each.replica for each in self._wrapped if each.replica]),
            bad_samples=bad_samples,
            record=self._record,
            rewritten=files_of_bests((state or {}).values()),
        )
        running = self._loop.run(dataset, collate, workers)
        atexit.register(_close, weakref.ref(running))
        return running

    def stop(self) -> None:
        """Ends the loop for good, on all ranks at one step, and goes on to the code after it. Any rank may call."""
        if self._loop:
            self._loop.requested |= Action.STOP

    def evaluating(self, model: nn.Module) -> AbstractContextManager[Any]:
        """Gives the unwrapped model in eval mode, without gradients, and with rank 0's buffers."""
        if self._loop:
            self._loop.evaluated = True
        return models.evaluation(model, self.device)

    def shard(
        self,
        dataset: Any,
        *,
        batch_size: int,
        workers: int = 0,
        collate: Collate | None = None,
        per_host: bool | None = None,
    ) -> Iterator[Any]:
        """This rank's batches for an evaluation. Each sample comes once in all, so a rank may get none."""
        if batch_size < 1:
            raise ValueError(f"job.shard got batch_size={batch_size}. Give a whole number from 1 up.")
        sharded, sizes = channels.sharded(os.environ), [size_of(dataset)]
        if isinstance(dataset, Streamed):
            per_host, sharded = self._per_host(dataset, per_host), []
        if per_host or any(sharded):
            sizes = self._peers.gather(sizes[0])
        if per_host is None:
            per_host = any(sharded) and (all(sharded) or len(set(sizes)) > 1)
        share = Share.of(self._peers, sizes, per_host=per_host)
        indices, seed = range(len(dataset)), (self.seed, "evaluation", share.part)
        # Whole batches are dealt, so that what a batch holds, and its padding, is the same at any world size.
        starts = indices[::batch_size]
        mine = starts[share.rank :: share.size]
        if isinstance(dataset, Streamed):
            # One stretch for each rank, so that none reads another's blocks.
            mine = starts[share.rank * len(starts) // share.size : (share.rank + 1) * len(starts) // share.size]
        requests: Iterable[BatchRequest] = (
            BatchRequest(indices[start : start + batch_size], seed, (*seed, "collate", start)) for start in mine
        )
        if isinstance(dataset, Streamed):
            requests = with_samples(dataset, ((each, [*map(dataset.in_file_order, each.indices)]) for each in requests))
        with closing(load_batches(dataset, requests, collate, workers, self.device)) as batches:
            yield from each_under_its_seed(batches, ((*seed, "collate", start) for start in mine), dataset)

    def sum(self, **totals: Any) -> dict[str, float]:
        """Adds up each number over the ranks, in double precision."""
        names = sorted(totals)
        sums = dict(zip(names, self._peers.sum([float(totals[name]) for name in names]), strict=True))
        return {name: sums[name] for name in totals}

    def gather(self, value: _T) -> list[_T]:
        """Every rank's value, in order of rank."""
        return self._peers.gather(value)

    def save_model(self, model: nn.Module, name: str = "model.pt") -> Path:
        """Rank 0 writes the unwrapped state dict to the model folder. Other ranks need call only if it is sharded."""
        whole = whole_weights(model, wanted=self.is_main)
        if self.is_main:
            write_weights(whole, self.model_dir / name)
        return self.model_dir / name

    def best(self, model: nn.Module, *, mode: str = "max", name: str = "best.pt") -> Best:
        return Best(model, self.model_dir / name, mode, self._peers)

    def load_weights(self, model: nn.Module, source: str | os.PathLike[str], strict: bool = True) -> None:
        """Initial weights. Without `strict`, takes the tensors that fit.

        They are loaded in every attempt, since the script may copy them before a checkpoint replaces them.
        """
        try:
            weights.load_weights(model, os.fspath(source), self._peers, self._say, strict=strict)
        except weights.UNUSABLE as error:
            if not self.resuming or self._has_kept_state:
                raise
            self._say(f"Warning: {str(error).rstrip('.')}. Going on without: this run has a checkpoint of its own.")
            self._skipped_weights.append((model, error))

    def _per_host(self, dataset: Any, per_host: bool | None) -> bool:
        if not isinstance(dataset, Streamed):
            return any(channels.sharded(os.environ)) if per_host is None else per_host
        if per_host:
            raise ValueError("per_host is not for shards or tokens. Give every host all of them: each reads its share.")
        return False

    def _arrangement(self, dataset: Any) -> Arrangement | None:
        if not isinstance(dataset, Streamed):
            check_not_wrapped(dataset)
            return None
        check_alike(dataset, self._peers)
        return Arrangement.chosen(dataset, self.seed, self._scaling_settings)

    def _describe(self, share: Share, state: TrainingState) -> None:
        scaling, processes = self.scaling, f"{self.world_size} process{'es' if self.world_size > 1 else ''}"
        self._say(
            f"Training on {processes} ({self.device.type}): global batch {scaling.global_batch}, "
            f"micro-batch {scaling.device_batch}" + (f", LR {scaling.lr}." if scaling.lr is not None else ".")
        )
        if len(share.sizes) > 1:
            self._say(
                f"Each host trains on its own samples ({', '.join(map(str, share.sizes))}). "
                f"An epoch takes {max(share.sizes)} from each, repeating some where there are fewer."
            )
        if not state:
            self._say("No checkpoints: job.loop was given no `state`.")
        elif not self._reader:
            self._say(f"No checkpoints: set {FOLDER_VARIABLE} to keep them.")


def _close(loop: weakref.ref[Any]) -> None:
    """A loop that the script left but still holds must finish its save while threads and peers are alive."""
    if running := loop():
        running.close()


def _made(folder: str) -> Path:
    Path(folder).mkdir(parents=True, exist_ok=True)
    return Path(folder).absolute()
