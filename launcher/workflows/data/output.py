"""The output of a packing: whose it is, how far it has come, and that no job takes it for whole before it is."""

import errno
import fcntl
import json
import logging
import posixpath
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from launcher.aws.errors import AwsError
from launcher.contract.folders import printable, some_of
from launcher.contract.formats import too_new
from launcher.contract.shards.blocks import ShardError
from launcher.contract.shards.index import IndexedShard, index_from_json, index_to_json, unfinished_index
from launcher.contract.shards.listing import INDEX_FILE
from launcher.errors import LaunchError, UsageError
from launcher.workflows.data.places import Place
from launcher.workflows.data.sources import CLASSES_FILE

log = logging.getLogger(__name__)

# Also raised when the same source and settings come to give other bytes, or two releases would mix their shards.
FORMAT = 1
STATE_FILE = ".launch-pack.json"
_WORK = ".launch-pack"
_RECEIPTS = f"{_WORK}/done"


@dataclass(frozen=True)
class PackSettings:
    source: str  # a hash of the files' names, sizes and times
    seed: int
    shard_size: int


def store_shard(place: Place, path: Path, shard: IndexedShard) -> None:
    """Its receipt spares a later attempt from reading it."""
    place.take(path, shard.name)
    place.write(f"{_RECEIPTS}/{shard.name}", index_to_json([shard]))


@contextmanager
def locked_scratch(place: Place) -> Iterator[Path]:
    """A folder on this machine, which outlasts an attempt that fails."""
    scratch = place.scratch(_WORK)
    scratch.mkdir(parents=True, exist_ok=True)
    with (scratch / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _busy(place) from None
        except OSError:
            pass  # Some network file systems have no locks.
        try:
            yield scratch
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            advice = "Make room, and run the same command again to continue."
            raise LaunchError(f"the disk of {printable(str(scratch))} is full. {advice}") from None
    shutil.rmtree(scratch, ignore_errors=True)


def _busy(place: Place) -> UsageError:
    return UsageError(f"another `launch data pack` is writing to {printable(str(place))}. Wait for it to end.")


class PackOutput:
    def __init__(self, place: Place, settings: PackSettings) -> None:
        """Only reads. Refuses an output that holds anything but the work of these settings."""
        self._place, self._settings, self._where = place, settings, printable(str(place))
        self._files = place.files()
        earlier, self.shards = self._state()
        if foreign := self._files.keys() - {*self.shards, *self._beside()}:
            raise UsageError(
                f"{self._where} holds other files: {some_of([*map(printable, foreign)])}. Name a new or empty folder."
            )
        self._is_abandoned = earlier is not None and earlier != settings
        if earlier and self._is_abandoned and self._files.keys() & set(self.shards):
            raise UsageError(
                f"{self._where} holds shards that were packed {_difference(earlier, settings)}. "
                "Remove it to pack anew, or name another output."
            )
        self.done = {} if self._is_abandoned else self._done()

    @property
    def is_stored(self) -> bool:
        return bool(self.shards) and len(self.done) == len(self.shards)

    def begin(self, shards: list[str]) -> None:
        """From here until `finish`, each folder has an index that a job refuses."""
        state = json.dumps({"format": FORMAT, **asdict(self._settings), "shards": shards}, indent=1).encode()
        if not self.done:
            self._forget_receipts()
        if self._is_abandoned:
            for name in self._files:
                self._place.delete(name)
            self._place.write(STATE_FILE, state)
        elif not self.shards and not self._place.create(STATE_FILE, state):
            raise _busy(self._place)
        elif self.shards and self.shards != shards:
            raise UsageError(f"{self._where} was begun with other shards. Remove it, or name another output.")
        self.shards = shards
        for folder in self._folders():
            # A whole index stays. With a shard missing, a job refuses that too.
            self._place.create(posixpath.join(folder, INDEX_FILE), unfinished_index())

    def finish(self, classes: dict[str, bytes]) -> None:
        """`classes` are by folder. `done` must have all shards."""
        for folder, names in classes.items():
            self._place.create(posixpath.join(folder, CLASSES_FILE), names)
        for folder in reversed(self._folders()):
            prefix = folder and f"{folder}/"
            inside = (self.done[name] for name in sorted(self.shards) if name.startswith(prefix))
            index = index_to_json(replace(each, name=each.name.removeprefix(prefix)) for each in inside)
            if self._place.read(prefix + INDEX_FILE) != index:
                self._place.write(prefix + INDEX_FILE, index)
        try:
            self._forget_receipts()
        except AwsError as error:
            log.warning("the shards are whole, but the small files in %s stay: %s", self._place.where(_WORK), error)

    def _forget_receipts(self) -> None:
        for name in self._place.files(_RECEIPTS):
            self._place.delete(f"{_RECEIPTS}/{name}")

    def _folders(self) -> list[str]:
        return sorted({"", *map(posixpath.dirname, self.shards)}) if self.shards else []

    def _beside(self) -> list[str]:
        return [posixpath.join(folder, name) for folder in self._folders() for name in (INDEX_FILE, CLASSES_FILE)]

    def _state(self) -> tuple[PackSettings | None, list[str]]:
        if (data := self._place.read(STATE_FILE)) is None:
            return None, []
        where = printable(self._place.where(STATE_FILE))
        try:
            stored = json.loads(data)
            if stored["format"] == FORMAT:
                return PackSettings(stored["source"], stored["seed"], stored["shard_size"]), [
                    *map(str, stored["shards"])
                ]
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{where} is damaged ({error}). Remove its folder, or name another output.") from None
        raise UsageError(too_new(where, stored["format"], FORMAT))

    def _done(self) -> dict[str, IndexedShard]:
        known = {}
        for folder in self._folders():
            for shard in self._listed(posixpath.join(folder, INDEX_FILE)):
                name = posixpath.join(folder, shard.name)
                known[name] = replace(shard, name=name)
        for name in self._place.files(_RECEIPTS).keys() - known.keys() if self.shards else ():
            known.update((shard.name, shard) for shard in self._listed(f"{_RECEIPTS}/{name}"))
        done = {name: known[name] for name in self.shards if name in known and name in self._files}
        for name in (name for name, shard in done.items() if shard.size != self._files[name].size):
            where = printable(self._place.where(name))
            raise UsageError(f"{where} has changed since it was packed. Remove it to have it packed again.")
        return done

    def _listed(self, index: str) -> list[IndexedShard]:
        with suppress(ShardError):
            return index_from_json(self._place.read(index) or b"", index)
        return []


def _difference(earlier: PackSettings, now: PackSettings) -> str:
    if earlier.source != now.source:
        return "from other files, or from files that have changed since"
    return f"with --seed {earlier.seed} and --shard-size {earlier.shard_size}B"
