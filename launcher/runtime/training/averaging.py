"""Averages gradients over the ranks, for parameters that DDP does not know."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist

from launcher.runtime.training.peers import Peers

_BUCKET_BYTES = 25 * 2**20


@torch.no_grad()
def average_gradients(parameters: Sequence[torch.Tensor], peers: Peers, reduce_dtype: torch.dtype | None) -> None:
    """As under DDP, a parameter that no rank has used keeps no gradient. The order of the sums is fixed."""
    used = peers.sum(
        [float(each.grad is not None and each.grad.is_sparse == sparse) for each in parameters for sparse in (0, 1)]
    )
    dense = []
    for parameter, as_dense, as_sparse in zip(parameters, used[::2], used[1::2], strict=True):
        if as_dense:
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
            dense.append(parameter.grad)
        elif as_sparse:
            own = torch.zeros_like(parameter).to_sparse(1) if parameter.grad is None else parameter.grad
            parameter.grad = own / peers.size
            dist.all_reduce(parameter.grad)
    for bucket in _buckets(dense):
        flat = torch.cat([each.reshape(-1) for each in bucket]).div_(peers.size).to(reduce_dtype or bucket[0].dtype)
        dist.all_reduce(flat)
        for gradient, mean in zip(bucket, flat.split([each.numel() for each in bucket]), strict=True):
            gradient.copy_(mean.view(gradient.shape))


def _buckets(gradients: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for gradient in gradients:
        if bucket and (size + gradient.nbytes > _BUCKET_BYTES or gradient.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.nbytes
    if bucket:
        yield bucket
