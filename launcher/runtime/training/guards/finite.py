"""Fails a run that has diverged, before its state can take the place of a good checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

import torch

# Under float16 the scaler skips a step that overflowed and tries a smaller scale, so a few in a row do no harm.
_FLOAT16_PATIENCE = 10
_ADVICE = (
    "Nothing since was saved. Lower the learning rate, lengthen the warm-up, clip the gradients or check the data."
)


class NonFiniteLoss(FloatingPointError):
    """The loss or the weights became NaN or infinite."""


class LossGuard:
    """Reading a loss makes the host wait for the GPU, so the losses stay there until `check`."""

    def __init__(self, *, float16: bool) -> None:
        self._patience = _FLOAT16_PATIENCE if float16 else 1
        self._unread: dict[int, torch.Tensor] = {}
        self._in_a_row = 0

    def note(self, step: int, loss: torch.Tensor) -> None:
        self._unread[step] = loss
        if loss.is_cpu:
            self.check()

    def check(self) -> None:
        unread, self._unread = self._unread, {}
        losses = torch.stack(list(unread.values())).tolist() if unread else []
        for step, loss in zip(unread, losses, strict=True):
            self._in_a_row = 0 if abs(loss) < float("inf") else self._in_a_row + 1
            if self._in_a_row >= self._patience:
                lasting = f", as in the {self._patience - 1} steps before" if self._patience > 1 else ""
                raise NonFiniteLoss(f"the loss is {loss} at step {step}{lasting}. {_ADVICE}")


def check_weights(step: int, weights: Mapping[str, torch.Tensor]) -> None:
    """A finite loss can still have an infinite gradient, which the next loss would show only after the save."""
    for path, weight in weights.items():
        # The extremes carry any NaN, and need no mask of the tensor's size.
        if weight.numel() and weight.is_floating_point() and not torch.stack(weight.aminmax()).isfinite().all():
            raise NonFiniteLoss(f"{path} is not finite after {step} steps. {_ADVICE}")
