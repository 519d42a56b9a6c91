"""For a script that saves checkpoints by itself: mirrors its model and output folders, and puts them back next time.

Nothing tells which files belong to which of its checkpoints, so it finds them as it would on a machine of its own.
"""

from __future__ import annotations

import os
import re
import secrets
import time
import zipfile
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from threading import Event, Thread

from launcher.contract.folders import printable, some_of
from launcher.contract.layout import results_uri
from launcher.contract.manifest import CheckpointError, is_scripts_own
from launcher.contract.markers import MARKERS, UNFINISHED
from launcher.contract.storage import FolderStore, Store
from launcher.runtime.job_record import as_this_job
from launcher.runtime.job_store import open_job_store
from launcher.runtime.results.folders import FILE, OVER_THE_LIMIT, ResultFolders, Stamp, within_the_limit
from launcher.runtime.results.listing import CLASH, Listed, Listing, files_text, with_reasons
from launcher.runtime.results.writing import ends_a_line, open_for_writing
from launcher.runtime.signals import was_told
from launcher.runtime.supervisor.console import Console
from launcher.runtime.supervisor.host import Host
from launcher.runtime.supervisor.outcome import AttemptFacts

_LISTING = re.compile(r"host-(\d+)\.json")
_LOOK_SECONDS = 0.25
_NOTICE_SECONDS = 0.2  # within which the supervisor learns that a rank has died
# A log grows all the time, and each upload is billed.
_AGAIN_SECONDS = 30.0
_LOG_BYTES = 256 << 20
_MAYBE_HALF = "it may be only half written"


def is_steered_by_spec(host: Host) -> bool:
    return bool(host.settings.framework) or host.settings.checkpoints.sync == "direct"


def is_steered(host: Host, signals: Path) -> bool:
    """Whether launch takes the checkpoints, which then hold the folders too."""
    return is_steered_by_spec(host) or was_told(signals, "loop")


def has_own_checkpoints(host: Host) -> bool:
    names = os.listdir(host.layout.checkpoints) if host.layout.checkpoints.is_dir() else []
    return any(is_scripts_own(name) and not name.endswith((UNFINISHED, *MARKERS)) for name in names)


class ResultMirror:
    """No fault of its own fails the job. It says once what went wrong, and what that costs."""

    def __init__(self, host: Host, signals: Path, console: Console) -> None:
        self._host, self._signals, self._console = host, signals, console
        self._folders = ResultFolders(host.layout)
        self._stored: dict[str, tuple[Stamp | None, Listed]] = {}
        self._listing = Listing()
        self._adopted: list[str] = []  # the listings of hosts that this attempt does not have
        self._sent_at: dict[str, float] = {}
        self._closed: dict[tuple[str, Stamp], float] = {}  # when each was first seen closed
        self._pause = _LOOK_SECONDS
        self._checkpoints: object = None
        self._said: set[str] = set()
        self._done = Event()
        self._thread: Thread | None = None
        self._is_off = not host.settings.checkpoints.uri

    def put_back(self) -> None:
        """Call it before the script starts. Without a checkpoint it will write everything again."""
        if self._is_off or is_steered(self._host, self._signals) or not has_own_checkpoints(self._host):
            return
        try:
            self._put_back()
        except (OSError, ImportError, ValueError, CheckpointError) as error:
            # What is stored stays as it is, for an attempt that can read it.
            self._is_off = True
            self._warn(f"files that earlier attempts wrote to the model and output folders are not put back: {error}")

    def follow(self, facts: AttemptFacts) -> None:
        """Call it whenever ranks have been started."""
        self._facts, self._closed = facts, {}
        if not self._thread and not self._is_off:
            self._thread = Thread(target=self._repeat, name="results", daemon=True)
            self._thread.start()

    def finish(self) -> None:
        """Call it once the ranks have ended. Blocks for the last uploads."""
        if self._thread:
            self._done.set()
            self._thread.join()
            self._try(last=True)

    @cached_property
    def _store(self) -> Store:
        record = as_this_job(self._host.record)
        uri = results_uri(record.settings.checkpoints.uri or "")
        if uri.startswith("s3://") and record.is_isolated:
            raise OSError("aws.network_isolation cuts this host off from S3")
        # A prefix may be used again by another run.
        return open_job_store(record, f"{uri}{record.run}/")

    def _put_back(self) -> None:
        host = self._host
        numbers = sorted(int(key[1]) for entry in self._store.list() if (key := _LISTING.fullmatch(entry.key)))
        for number in (each for each in numbers if each % len(host.names) == host.index):
            listing = Listing.from_json(self._store.read(_listing_key(number)))
            self._adopted += [_listing_key(number)] * (number != host.index)
            self._listing = Listing(self._listing.entries + listing.entries)
        lacking = [each for each in self._listing.entries if each.lacking]
        for entry in (each for each in self._listing.entries if not each.lacking):
            if entry.name in self._stored:
                lacking += [replace(entry, lacking=CLASH)] * (entry.kind == FILE)
                continue
            try:
                if path := entry.make_unless_file(self._folders):
                    self._store.download(entry.stored_in, path)
                    entry.date(path)
                self._stored[entry.name] = self._folders.stamp(entry.name), entry
            except FileNotFoundError:
                lacking.append(replace(entry, lacking="it is gone from the store"))
        if count := sum(entry.kind == FILE for _, entry in self._stored.values()):
            self._console.say(
                f"put back {files_text(count)} that earlier attempts wrote to the model and output folders"
            )
        if lacking:
            self._warn(f"an earlier attempt wrote what cannot be put back: {with_reasons(lacking)}.")

    def _repeat(self) -> None:
        while not self._done.wait(self._pause) and not self._is_off:
            if not self._try(last=False):
                self._pause = _AGAIN_SECONDS

    def _try(self, *, last: bool) -> bool:
        host = self._host
        self._is_off |= is_steered(host, self._signals)
        # Another host cannot see whether the first has saved.
        may_have_saved = host.index > 0 and not was_told(self._signals, "runtime")
        try:
            if not self._is_off and (may_have_saved or has_own_checkpoints(host)):
                self._mirror(last)
        except (OSError, ImportError, ValueError) as error:
            self._warn(
                f"the model and output folders cannot be mirrored, so an interruption loses them: {error}", "fault"
            )
            return False
        return True

    def _mirror(self, last: bool) -> None:
        began, stamps = time.thread_time(), self._folders.scan()
        # However many files there are, looking takes little of a core.
        self._pause = max(_LOOK_SECONDS, 50 * (time.thread_time() - began))
        allowed = within_the_limit(stamps)
        changed = {name: each for name, each in stamps.items() if self._stored.get(name, (None,))[0] != each}
        changed = {name: each for name, each in changed.items() if name in allowed}
        for name in self._whole(due := self._due(changed, last)):
            self._send(name, due[name])
        self._stored = {name: each for name, each in self._stored.items() if name in allowed}
        reasons = {
            name: _MAYBE_HALF if name in allowed else OVER_THE_LIMIT for name in stamps.keys() - self._stored.keys()
        }
        lacking = [Listed(name, self._host.index, FILE, lacking=reason) for name, reason in sorted(reasons.items())]
        self._publish(Listing([entry for _, (_, entry) in sorted(self._stored.items())] + lacking))
        if over := [each for each in lacking if each.lacking == OVER_THE_LIMIT]:
            self._warn(f"an interruption loses {with_reasons(over)}.", "limit")
        if last and (
            unsure := [printable(name) for name in changed if self._stored.get(name, (None,))[0] != changed[name]]
        ):
            self._warn(f"the next attempt will not find the last state of {some_of(unsure)}: {_MAYBE_HALF}.")

    def _due(self, changed: dict[str, Stamp], last: bool) -> dict[str, Stamp]:
        """A new file goes at once. One that changes again goes with the script's next checkpoint, or after a while."""
        if changed:
            entries = FolderStore(self._host.layout.checkpoints).list()
            saved = [each for each in entries if not each.key.endswith(MARKERS)]
            if saved != self._checkpoints or last:
                self._checkpoints, self._sent_at = saved, {}
        since = time.monotonic() - _AGAIN_SECONDS
        return {name: each for name, each in changed.items() if self._sent_at.get(name, since) <= since}

    def _whole(self, stamps: dict[str, Stamp]) -> list[str]:
        """A script's end closes its files too, so a closed file counts only if the script has outlived it."""
        facts, writing = self._facts, open_for_writing(self._folders) if stamps else {}
        now, ending = time.time(), facts.endings.get(facts.host)
        self._closed = {each: self._closed.get(each, now) for each in stamps.items() if each[0] not in writing}
        stopped = [now - (time.monotonic() - facts.stopped_at)] if facts.stopped_at else []
        well_until = min([now - _NOTICE_SECONDS, *stopped, *(each.time - _NOTICE_SECONDS for each in facts.failures)])

        def is_whole(name: str, stamp: Stamp) -> bool:
            path = self._folders.path(name)
            if stamp.kind != FILE or ends_a_line(path, stamp.size):
                return True
            if name in writing:
                return False
            # torch.save writes a zip file, whose index comes last.
            return (
                self._closed[name, stamp] < well_until or bool(ending and ending.finished) or zipfile.is_zipfile(path)
            )

        return [name for name, stamp in stamps.items() if is_whole(name, stamp)]

    def _send(self, name: str, stamp: Stamp) -> None:
        entry = Listed.of(name, self._host.index, stamp)
        if stamp.kind == FILE:
            entry, path = replace(entry, stored_in=f"files/{secrets.token_hex(8)}"), self._folders.path(name)
            try:
                is_log = stamp.size <= _LOG_BYTES and ends_a_line(path, stamp.size)
                if is_log:
                    # It may never stand still for as long as an upload takes.
                    with path.open("rb") as file:
                        lines = file.read(stamp.size)
                    if len(lines) < stamp.size:
                        return
                    self._store.write(entry.stored_in, lines)
                else:
                    self._store.upload(path, entry.stored_in)
            except FileNotFoundError:
                return
            if not is_log and self._folders.stamp(name) != stamp:
                self._discard([entry.stored_in])
                return
            self._sent_at[name] = time.monotonic()
        self._stored[name] = stamp, entry

    def _publish(self, listing: Listing) -> None:
        """The listing goes after the files that it names, and before the deletes."""
        if listing != self._listing or self._adopted:
            self._store.write(_listing_key(self._host.index), listing.to_json())
            unused = {each.stored_in for each in self._listing.entries} - {each.stored_in for each in listing.entries}
            self._discard([*self._adopted, *filter(None, unused)])
            self._listing, self._adopted = listing, []

    def _discard(self, keys: list[str]) -> None:
        # A role that may not delete only leaves more behind.
        with suppress(OSError):
            for key in keys:
                self._store.delete(key)

    def _warn(self, text: str, topic: str | None = None) -> None:
        if (topic or text) not in self._said:
            self._said.add(topic or text)
            self._console.warn(text)


def _listing_key(host: int) -> str:
    return f"host-{host}.json"
