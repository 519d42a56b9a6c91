"""The log, the state file and the checkpoint mirror."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.backends.local import log
from launcher.backends.local.folder import JobFolder, JobState
from launcher.backends.local.job import LocalJob
from launcher.backends.local.mirror import Mirror
from launcher.backends.local.trees import wipe
from launcher.contract.storage import FolderStore
from launcher.errors import LaunchError, NoSuchJob
from launcher.jobs.status import Phase


@given(st.lists(st.binary(max_size=40).filter(lambda text: b"\n" not in text)), st.sampled_from([b"", b"1.0\tcut sho"]))
def test_the_log_reads_the_same_in_both_directions_whatever_was_printed(tmp_path_factory, texts, unfinished):
    path = tmp_path_factory.getbasetemp() / "log"
    with path.open("wb") as file, pytest.MonkeyPatch.context() as patch:
        patch.setattr(log, "_BLOCK_BYTES", 7)
        written = log.LogWriter(file).write("algo-1", texts)
        file.write(unfinished)
        file.flush()
        assert [line.text for line in written] == [text.decode(errors="replace") for text in texts]
        assert list(log.read_log(path, lambda: False)) == written
        assert list(log.read_log_backwards(path)) == written[::-1]


def test_a_follower_gets_a_line_whole_although_it_was_written_in_two_parts(tmp_path):
    path = tmp_path / "log"
    parts = [b"1.0\talgo-1\tfirst ha", b"lf\n"]

    def grow():
        with path.open("ab") as file:
            file.write(parts.pop(0))
        return bool(parts)

    path.touch()
    assert [line.text for line in log.read_log(path, grow)] == ["first half"]


def test_a_newer_or_damaged_state_is_refused_clearly():
    folder = JobFolder("job")
    folder.write_state(JobState("process", 1, "ml.m5.xlarge", 1, False, 0, ended=1, phases=[Phase("Completed", 1)]))
    stored = json.loads(folder.state.read_text())
    folder.state.write_text(json.dumps(stored | {"added_later": 1}))
    assert LocalJob("job").describe().phase == "Completed"
    folder.state.write_text(json.dumps(stored | {"format": 2}))
    with pytest.raises(LaunchError, match=r"has format 2.*Upgrade launch"):
        LocalJob("job").status()
    folder.state.write_text("{")
    with pytest.raises(LaunchError, match="is damaged"):
        LocalJob("job").status()
    with pytest.raises(NoSuchJob):
        LocalJob("../jobs/job")


def contents(folder):
    store = FolderStore(folder)
    return {entry.key: store.read(entry.key).decode() for entry in store.list()}


def write(folder, files):
    for key, text in files.items():
        FolderStore(folder).write(key, text.encode())


def test_the_mirror_restores_to_every_host_and_follows_writes_and_deletes(tmp_path):
    store, one, two = (tmp_path / name for name in ("store", "one", "two"))
    write(store, {"old/a": "1", "last": "1"})
    mirror = Mirror(store, [one, two], reclaim=pytest.fail)
    assert contents(one) == contents(two) == contents(store)

    (one / "old/a").unlink()
    write(one, {"last": "22", "half.sagemaker-ignore": "?"})
    write(two, {"step-000000005-0123abcd/shard": "5"})
    mirror.sync()
    mirror.sync()

    assert contents(store) == {"last": "22", "step-000000005-0123abcd/shard": "5"}
    assert "step-000000005-0123abcd/shard.sagemaker-uploaded" in contents(two)
    assert contents(one).keys() == {"last", "half.sagemaker-ignore"}


def test_the_mirror_deletes_nothing_while_it_cannot_store_what_is_newer(tmp_path):
    store, host = tmp_path / "store", tmp_path / "host"
    write(store, {"old": "1"})
    mirror = Mirror(store, [host], reclaim=pytest.fail)
    write(store, {"new/in-the-way": ""})
    with pytest.raises(LaunchError, match="Is a directory"), mirror.running():
        write(host, {"new": "2"})
        (host / "old").unlink()
    assert contents(store)["old"] == "1"


def test_wiping_follows_no_link(tmp_path):
    write(tmp_path / "data", {"kept": "1"})
    (tmp_path / "data").chmod(0o555)
    (tmp_path / "tree/locked").mkdir(parents=True)
    (tmp_path / "tree/locked/channel").symlink_to(tmp_path / "data")
    (tmp_path / "tree/locked").chmod(0o500)

    wipe(tmp_path / "tree")

    assert not (tmp_path / "tree").exists()
    assert contents(tmp_path / "data") == {"kept": "1"}
    assert (tmp_path / "data").stat().st_mode & 0o777 == 0o555
