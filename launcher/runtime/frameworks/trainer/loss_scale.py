"""Finds out whether a loss is a mean that the Trainer takes for a share of the step's sum.

It does so for any model whose `forward` accepts further keywords, and for the usual `compute_loss` of a subclass. The
gradient then grows with the accumulation and the ranks, which launch has chosen and not the script.
"""

from __future__ import annotations

from copy import copy
from typing import Any

import torch
from transformers import Trainer

from launcher.runtime.frameworks.attributes import is_the_scripts
from launcher.runtime.frameworks.saying import say_once
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.seeds import reseed


def ignores_the_count(trainer: Any, model: Any, batch: Any, count: Any, peers: Peers) -> bool:
    """Collective. Computes the loss for two counts of the step's items, without training."""
    maker = next(each for each in type(trainer).__mro__ if "compute_loss" in vars(each))
    decided = trainer.compute_loss_func or getattr(trainer, "loss_is_scaled_for_ga", None) is not None
    if count is None or decided or not (maker is Trainer or is_the_scripts(maker)):
        return False
    model.eval()
    try:
        one, other = (_loss(trainer, model, batch, count * factor) for factor in (1, 2))
    except Exception:  # a script's loss may work only in training mode
        one = other = 0.0
    findings = peers.gather((one, other))
    if ignores := all(one == other for one, other in findings) and any(one for one, _ in findings):
        say_once("The loss does not use num_items_in_batch, so a step takes the mean of its micro-batches' losses.")
    return ignores


@torch.no_grad()
def _loss(trainer: Any, model: Any, batch: Any, count: Any) -> float:
    reseed("loss scale")
    inputs = trainer._prepare_inputs(copy(batch))  # noqa: SLF001 (as training_step does)
    with trainer.compute_loss_context_manager():
        return float(type(trainer).compute_loss(trainer, model, inputs, num_items_in_batch=count))
