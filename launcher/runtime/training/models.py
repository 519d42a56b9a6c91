"""A model in and out of DDP and FSDP2."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from launcher.runtime.checkpoints.tensors.compound import is_sharded
from launcher.runtime.signals import tell_supervisor
from launcher.runtime.training.averaging import average_gradients
from launcher.runtime.training.peers import Peers


class WrappedModel:
    """A model that `job.wrap` keeps alike on all ranks. DDP knows only the parameters that were trained at the time."""

    def __init__(self, module: nn.Module, replica: Any, peers: Peers, reduce_dtype: torch.dtype | None) -> None:
        self.module, self.replica, self._peers, self._reduce_dtype = unwrap(module), replica, peers, reduce_dtype
        ignored = replica.parameters_to_ignore if replica else ()
        parameters = [each for name, each in module.named_parameters() if name not in ignored and not is_sharded(each)]
        self.synchronised = parameters if replica else []
        self._frozen = [each for each in parameters if not each.requires_grad and peers.size > 1]

    def no_sync(self) -> AbstractContextManager[Any]:
        return self.replica.no_sync() if self.replica else nullcontext()

    def average_unfrozen(self) -> None:
        if unfrozen := [each for each in self._frozen if each.requires_grad]:
            average_gradients(unfrozen, self._peers, self._reduce_dtype)

    def put_gradients_in_buckets(self, wanted: set[int]) -> None:
        """Gives these parameters a gradient of zero that lies in DDP's bucket, as one that outlives a step does.

        DDP divides those by the world size. Others it multiplies by the reciprocal, which rounds differently.
        """
        known = wanted - set(map(id, self._frozen))
        if parameters := [each for each in self.synchronised if id(each) in known and each.requires_grad]:
            # DDP insists on a gradient from these.
            sparse = [layer.weight for layer in self.module.modules() if getattr(layer, "sparse", None) is True]
            for each in sparse:
                each.grad = torch.zeros_like(each).to_sparse(1)
            with torch.enable_grad():
                zero = torch.stack([each.sum().float() * 0 for each in parameters]).sum()
                self.replica.reducer.prepare_for_forward()
                self.replica.reducer.prepare_for_backward([zero])
                zero.backward()
            for each in sparse:
                each.grad = None


def replicate(
    model: nn.Module, device: torch.device, bucket_mb: float | None, reduce_dtype: torch.dtype | None
) -> DistributedDataParallel:
    replica = DistributedDataParallel(
        model,
        device_ids=[device] if device.type == "cuda" else None,
        bucket_cap_mb=bucket_mb,
        gradient_as_bucket_view=True,
        # Otherwise DDP lays out its buckets anew after the first step. That changes the order of the sums, and the
        # first step after a resume would round differently. The supervisor keeps DDP's advice against it from the log.
        find_unused_parameters=True,
    )
    if reduce_dtype not in (None, torch.float32):
        replica.register_comm_hook(reduce_dtype, _reduce_as)
    return replica


def _reduce_as(dtype: Any, bucket: Any) -> Any:
    """torch's own bfloat16 hook refuses to run without NCCL."""
    gradients = bucket.buffer()
    narrow = (gradients / dist.get_world_size()).to(dtype)
    summed = dist.all_reduce(narrow, async_op=True).get_future()
    return summed.then(lambda future: gradients.copy_(future.value()[0]))


# DDP compares a hook's annotations with these very objects, and this module's are text.
_reduce_as.__annotations__ = {"bucket": dist.GradBucket, "return": torch.futures.Future[torch.Tensor]}


def shard(model: nn.Module, device: torch.device, units: Iterable[type], reduce_dtype: torch.dtype | None) -> nn.Module:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    kinds = tuple(units)
    for kind in kinds:
        if not any(isinstance(module, kind) for module in model.modules()):
            raise ValueError(f"shard names {kind.__name__}, and the model has no such module.")
    if not dist.is_initialized():
        # One process shards too, so that its checkpoints suit any world size.
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
    # Unlike DDP, FSDP takes each rank's own weights on trust. One tensor at a time, as they may not fit together.
    _take_first_ranks(model.state_dict().values(), device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    inner = [module for module in model.modules() if isinstance(module, kinds) and module is not model]
    for module in [*reversed(inner), model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(reduce_dtype=reduce_dtype))
    return model


def _take_first_ranks(tensors: Iterable[torch.Tensor], device: torch.device) -> None:
    for tensor in tensors:
        # NCCL cannot send from the CPU, where a script may keep an average of its model.
        first = tensor.to(device).contiguous()
        dist.broadcast(first, 0)
        tensor.copy_(first)


def unwrap(model: Any) -> Any:
    """Takes off DDP and torch.compile, whose prefixes would tie saved names to how the model was run."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    children = dict(model.named_children()) if isinstance(model, nn.Module) else {}
    return unwrap(children["_orig_mod"]) if "_orig_mod" in children else model


@contextmanager
def evaluation(model: nn.Module, device: torch.device) -> Iterator[Any]:
    """Inside, a forward pass needs no other rank, so the ranks may run different numbers of them."""
    net = unwrap(model)
    modes = {module: module.training for module in net.modules()}
    with torch.no_grad(), ExitStack() as afterwards:
        if dist.is_initialized():
            _take_first_ranks(net.buffers(), device)
        for unit in (module for module in modes if hasattr(module, "unshard")):
            afterwards.enter_context(_unsharded(unit, is_root=unit is net))
        try:
            yield net.eval()
        except Exception:
            tell_supervisor("failed-evaluating")
            raise
        finally:
            # One by one, as a frozen part may have been in eval mode all along.
            for module, training in modes.items():
                module.training = training


@contextmanager
def _unsharded(unit: Any, *, is_root: bool) -> Iterator[None]:
    unit.set_reshard_after_forward(False, recurse=False)
    unit.unshard()
    try:
        yield
    finally:
        unit.reshard()
        # FSDP's own default: the root stays whole from the forward pass to the backward.
        unit.set_reshard_after_forward(not is_root, recurse=False)
