"""Initial weights predicted by GHN-3 (Knyazev et al., 2023), through the user's own copy of its code."""

from __future__ import annotations

from torch import nn

_SETUP = (
    "GHN-3 is not part of launch. Clone github.com/SamsungSAILMontreal/ghn3 and github.com/facebookresearch/ppuda, "
    "put their ghn3/ and ppuda/ folders beside imagenet.py, and add what the two import to the spec's "
    "`requirements`; see docs/guides/workloads/imagenet.md. To train without it: --set hyperparameters.ghn3=null"
)


def predict_weights(model: nn.Module, checkpoint: str, noise: float) -> None:
    """Replaces the parameters of `model`, which must be on the CPU."""
    try:
        from ghn3 import from_pretrained
        from ppuda.utils import init
    except ImportError as error:
        raise ImportError(f"--ghn3 cannot start: {error}. {_SETUP}") from error
    try:
        hypernetwork = from_pretrained(checkpoint).cpu()
    except Exception as error:  # the hub, joblib and torch.load each have errors of their own
        raise RuntimeError(
            f"--ghn3 could not load the weights {checkpoint!r}. Name a file of the Hugging Face repository "
            "SamsungSAILMontreal/ghn3, and let the job reach the hub or point HF_HUB_CACHE at a cache that holds it. "
            f"The cause: {error}"
        ) from error
    hypernetwork(model, bn_track_running_stats=True, keep_grads=False, reduce_graph=False)
    # A prediction repeats one tile across a wide layer, and without noise the copies would train alike.
    init(model, orth=False, beta=noise)
    print(f"GHN-3 ({checkpoint}) predicted the initial weights.")
