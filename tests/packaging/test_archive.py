"""The bundle is what its hash says, whatever happens to the source and the caches meanwhile."""

import json
import os
import sys
import tarfile

import pytest

from launcher.errors import SpecError, UsageError
from launcher.packaging import contents
from launcher.packaging.bundle import pack
from launcher.workflows.prepare import load
from tests.support.command import write_project
from tests.support.disks import shell
from tests.support.odd_files import LATIN_1, NAMES, write_files


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-4],
        lambda data: data[:5000],
        lambda data: data[:900] + b"????" + data[904:],
    ],
    ids=["empty", "without its last bytes", "cut short", "changed"],
)
def test_a_damaged_cached_bundle_is_packed_again(tmp_path, damage):
    bundle = pack(load(write_project(tmp_path)))
    whole = bundle.archive().read_bytes()
    bundle.archive().write_bytes(damage(whole))
    assert bundle.archive().read_bytes() == whole


def test_another_bundle_in_its_place_is_not_taken_for_it(tmp_path):
    one, other = (pack(load(write_project(tmp_path / name, train=name))) for name in ("one", "other"))
    whole = one.archive().read_bytes()
    other.archive().replace(one.archive())
    assert one.archive().read_bytes() == whole


def test_a_whole_bundle_with_odd_names_is_not_packed_again(tmp_path):
    write_files(tmp_path, dict.fromkeys([*NAMES, LATIN_1], ""))
    bundle = pack(load(write_project(tmp_path)))
    with tarfile.open(bundle.archive()) as archive:
        assert {*NAMES, LATIN_1} <= set(archive.getnames())
    assert bundle.archive().stat().st_ino == bundle.archive().stat().st_ino


def test_a_damaged_cache_of_hashes_names_no_bundle_wrongly(tmp_path, launch_home, monkeypatch):
    monkeypatch.setattr(contents, "_SETTLED_NANOSECONDS", 0)
    spec = load(write_project(tmp_path))
    right = pack(spec).code.sha256
    [cache] = launch_home.glob("cache/hashes-1/*")
    cache.write_text("null")
    assert pack(spec).code.sha256 == right
    cache.write_text(json.dumps(dict.fromkeys(json.loads(cache.read_text()), "0" * 64)))
    with pytest.raises(UsageError, match="Try again"):
        pack(spec).archive()
    assert pack(spec).archive().parent.name == right


def test_a_log_that_grows_meanwhile_ships_as_it_was_hashed(tmp_path, caplog):
    write_files(tmp_path, {"other-job.log": "one\n"})
    bundle = pack(load(write_project(tmp_path)))
    with (tmp_path / "other-job.log").open("a") as log:
        log.write("two\n")
    with tarfile.open(bundle.archive()) as archive:
        assert archive.extractfile("other-job.log").read() == b"one\n"
    assert "other-job.log grew while it was being packed" in caplog.text


@pytest.mark.parametrize(
    "redirection",
    [
        "> submit.log 2>&1",
        "2>> submit.log",
        pytest.param("2>&1 | cat | tee submit.log", marks=pytest.mark.skipif(sys.platform != "linux", reason="/proc")),
    ],
)
def test_the_commands_own_output_is_neither_code_nor_data(inert, tmp_path, launch_home, redirection):
    spec = write_project(tmp_path, "entrypoint: train.py\ndistribution: none\ninputs: {train: .}\n")
    without_log = pack(load(spec)).code.sha256
    shell(f"launch submit job.yaml {redirection}", tmp_path)
    assert [key.split("/")[2] for key in inert.keys("launch/bundles/")] == [without_log]
    assert [key.rpartition("/")[2] for key in inert.keys("launch/inputs/")] == ["job.yaml", "train.py"]


def test_what_cannot_ship_is_named_unless_it_is_ignored(tmp_path, caplog):
    write_files(tmp_path, {".launchignore": "ignored\n"})
    for name, target in {"broken": "nowhere", "ignored": "nowhere", "up": ".."}.items():
        (tmp_path / name).symlink_to(target)
    (tmp_path / "logs").mkdir()
    os.mkfifo(tmp_path / "pipe")
    pack(load(write_project(tmp_path)))
    assert (
        "leaves out broken (a link that leads nowhere), logs (an empty folder), pipe (a pipe, socket or device), "
        "up (a link to a folder that holds it)."
    ) in caplog.text
    with pytest.raises(SpecError, match="pipe is a pipe"):
        pack(load(tmp_path / "job.yaml", [f"include=[{tmp_path}/pipe]"]))
