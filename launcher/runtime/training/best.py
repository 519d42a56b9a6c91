"""The best weights so far."""

from __future__ import annotations

import math
from collections.abc import Iterable
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from launcher.runtime.training.peers import Peers
from launcher.runtime.training.state_dicts import whole_weights, write_weights


class Best:
    """Goes in the loop's `state`, which keeps the score to beat together with its weights."""

    def __init__(self, model: nn.Module, path: Path, mode: str, peers: Peers) -> None:
        if mode not in ("max", "min"):
            raise ValueError(f"mode is {mode!r}. Use 'max' or 'min'.")
        self.score: float | None = None
        self._model, self._path, self._peers = model, path, peers
        self._sign = 1 if mode == "max" else -1
        self._weights: dict[str, Any] = {}

    def offer(self, score: float) -> bool:
        """Keeps the model's weights if rank 0's score is the best yet, and says whether. Call it on every rank."""
        score = self._peers.from_first(float(score))
        if math.isnan(score) or (self.score is not None and self._sign * score <= self._sign * self.score):
            return False
        self._keep(score, deepcopy(whole_weights(self._model, wanted=self._peers.rank == 0)))
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"score": self.score, "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._keep(state["score"], state["weights"])

    def _keep(self, score: float | None, weights: dict[str, Any]) -> None:
        self.score = score
        if self._peers.rank == 0 and weights:
            self._weights = weights
            write_weights(weights, self._path)


def files_of_bests(state: Iterable[Any]) -> set[Path]:
    """A restore writes these again, so a checkpoint need not hold them twice."""
    return {each._path.resolve() for each in state if isinstance(each, Best)}  # noqa: SLF001 (private to scripts alone)
