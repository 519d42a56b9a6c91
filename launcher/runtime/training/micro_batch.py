"""How large a micro-batch may be, once a GPU has run out of memory. A note beside the checkpoints remembers it."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass

import torch

from launcher.contract.formats import too_new
from launcher.contract.manifest import MICRO_BATCH_NOTE, CheckpointError
from launcher.contract.record import JobRecord
from launcher.runtime.checkpoints.place import Place
from launcher.runtime.training.peers import Peers

FORMAT = 1
# Two cards of one kind may differ a little, by their drivers.
_LARGER = 1.05


@dataclass(frozen=True)
class MicroBatchNote:
    largest: int
    asked: int | None  # the spec's scaling.device_batch at the time
    gpu_bytes: int

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}).encode()

    @classmethod
    def from_json(cls, data: bytes) -> MicroBatchNote:
        try:
            stored = json.loads(data)
            if stored["format"] <= FORMAT:
                return cls(max(1, int(stored["largest"])), stored["asked"], int(stored["gpu_bytes"]))
        except (ValueError, KeyError, TypeError) as error:
            problem = f"{MICRO_BATCH_NOTE} beside the checkpoints cannot be read ({error})"
            raise CheckpointError(f"{problem}. Delete it.") from error
        raise CheckpointError(too_new(MICRO_BATCH_NOTE, stored["format"], FORMAT))

    def holds(self, asked: int | None, gpu_bytes: int) -> bool:
        return asked == self.asked and gpu_bytes <= self.gpu_bytes * _LARGER


def largest_micro_batch(place: Place | None, record: JobRecord | None, peers: Peers) -> int | None:
    """Collective. None if there is no limit."""
    if not place or not record:
        return None
    return peers.from_first(_recall(place, record.settings.scaling.get("device_batch")) if peers.rank == 0 else None)


def lowered(size: int, asked: int) -> str:
    return (
        f"The micro-batch is {size} in place of {asked}, since a GPU ran out of memory. The global batch, each step's "
        "samples and the LR stay. To choose for yourself, resume with another scaling.device_batch."
    )


def _recall(place: Place, asked: int | None) -> int | None:
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory if torch.cuda.is_available() else 0
    if place.restarted and (largest := place.restarted.device_batch):
        place.store.write(MICRO_BATCH_NOTE, MicroBatchNote(largest, asked, gpu_bytes).to_json())
        return largest
    try:
        note = MicroBatchNote.from_json(place.store.read(MICRO_BATCH_NOTE))
    except FileNotFoundError:
        return None
    return note.largest if note.holds(asked, gpu_bytes) else None
