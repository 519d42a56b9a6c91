"""Large files in the core: what is stored once, who stores it, and that no checkpoint ever lacks a piece."""

import io
import json
import random
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from launcher.contract.catalog import survey
from launcher.contract.manifest import POOL, CheckpointError, Damaged, Extent, FileFacts, Manifest, pooled_name
from launcher.contract.storage import FolderStore, StoreError
from launcher.jobs.branching import KeptCheckpoint
from launcher.jobs.checkpoints.export import fetch_checkpoint
from launcher.runtime.checkpoints import spans
from tests.support.thread_ranks import Bucket, both_modes, mark_uploaded, writer_of

FILE = "model.safetensors"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    for name, size in {"JOINED": 512, "SPAN": 4096, "OWN_PIECE": 1024, "SHARED_PIECE": 4096}.items():
        monkeypatch.setattr(spans, f"{name}_BYTES", size)


def weights(step, *, frozen=6000, layers=8, trained=range(100)):
    """Each layer has a frozen tensor, and a small one that changes with the step."""
    tensors = {}
    for layer in range(layers):
        draws = numpy.random.default_rng(layer), numpy.random.default_rng([layer, step * (layer in trained)])
        tensors[f"{layer}.base"] = draws[0].integers(256, size=frozen, dtype="uint8")
        tensors[f"{layer}.lora"] = draws[1].integers(256, size=frozen // 50, dtype="uint8")
    return safetensors.numpy.save(tensors)


def saving(steps, make=weights, *, milestones=(), then=lambda reader, writer: None):
    def work(reader):
        reader.restore(lambda folder, files: [files])
        reader.discard_downloads()
        writer, rank = writer_of(reader), reader.ranks.rank
        for step in steps:
            if reader.ranks.leads_host:
                (folder := writer.spare if rank else writer.folder(step)).mkdir(parents=True)
                (folder / FILE).write_bytes(make(step) if rank == 0 else getattr(make, "spare", make)(step))
            writer.save(step, milestone=step in milestones)
            reader.ranks.gather(None)
            then(reader, writer)
            reader.ranks.gather(None)
        writer.flush()

    return work


def agent(reader, _):
    if reader.place.mirrored and reader.ranks.leads_host:
        mark_uploaded(reader.place.folder)


def restoring(reader):
    data = (reader.restore(lambda folder, files: [files]) / FILE).read_bytes()
    reader.discard_downloads()
    return data


def stored_at(bucket, step):
    return sum(path.stat().st_size for path in (bucket.root / POOL).glob(f"{step:09d}-*"))


def manifests(bucket):
    return {each.step: each.manifest for each in survey(FolderStore(bucket.root)) if not each.fault}


def fetched(bucket, step):
    return (fetch_checkpoint("job", FolderStore(bucket.root), step, bucket.folder / "out")[0] / FILE).read_bytes()


@both_modes
@pytest.mark.parametrize("frozen", [6000, 400], ids=["large tensors", "small tensors"])
def test_what_has_not_changed_is_stored_once_also_after_a_resume_on_other_hosts(tmp_path, sync, frozen):
    bucket, make = Bucket(tmp_path, sync), lambda step: weights(step, frozen=frozen, layers=40)
    bucket.attempt(saving([1, 2], make), hosts=(0, 1))
    bucket.attempt(saving([3], make), hosts=(0, 0, 1, 2))

    assert stored_at(bucket, 1) == len(make(1))
    assert 0 < stored_at(bucket, 2) == stored_at(bucket, 3) < 0.02 * len(make(1))
    assert bucket.attempt(restoring, hosts=(0, 0, 1)) == [make(3)] * 3
    assert [fetched(bucket, step) for step in (1, 2, 3)] == [make(step) for step in (1, 2, 3)]
    assert not list(bucket.root.rglob(FILE))


def test_torchs_own_files_are_cut_at_their_tensors_too(tmp_path):
    import torch

    def make(step):
        torch.manual_seed(0)
        state = {"note": "x" * step, "head": torch.full([100], step), "body": [torch.rand(9000) for _ in range(4)]}
        torch.save(state, file := io.BytesIO())
        return file.getvalue()

    def work(reader):
        writer = writer_of(reader)
        for step in (1, 70):
            writer.folder(step).mkdir(parents=True)
            (writer.folder(step) / "last.ckpt").write_bytes(make(step))
            writer.save(step, milestone=False)

    (bucket := Bucket(tmp_path, "direct")).attempt(work)
    assert 0 < stored_at(bucket, 70) < 0.05 * len(make(70))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["a.safetensors", "a.pt"]), st.integers(0, 12_000), st.binary(max_size=8), st.booleans())
def test_any_file_is_cut_into_spans_that_make_it_up(tmp_path, name, at, damage, is_zip):
    numpy.savez(archive := io.BytesIO(), one=numpy.arange(700), other=numpy.arange(500))
    data = archive.getvalue() if is_zip else weights(1, layers=2)
    at = at % 200 if at % 2 else len(data) - at % 200
    (tmp_path / name).write_bytes(data := data[:at] + damage + data[at + len(damage) :])
    assert b"".join(span.read() for span in spans.share_of(name, tmp_path / name).spans) == data


def test_a_few_constants_do_not_keep_old_pieces_in_the_store(tmp_path):
    def make(step):
        sizes = {f"{layer}.{kind}": size for layer in range(30) for kind, size in (("weight", 800), ("mask", 20))}
        return safetensors.numpy.save(
            {
                name: numpy.frombuffer(random.Random(f"{name} {step * (size > 20)}").randbytes(size), "uint8")
                for name, size in sizes.items()
            }
        )

    (bucket := Bucket(tmp_path, "direct", keep=1)).attempt(saving([1, 2, 3], make))
    assert sum(stored_at(bucket, step) for step in (1, 2, 3)) == len(make(3))


@both_modes
def test_pruning_leaves_every_piece_of_what_is_kept_and_no_other(tmp_path, sync):
    def make(step):
        return weights(step // 2, frozen=60_000, layers=3, trained=[step // 3 % 3])

    bucket = Bucket(tmp_path, sync, keep=1)
    bucket.attempt(saving(range(1, 6), make, milestones=[2], then=agent), hosts=(0, 1))
    (bucket.root / pooled_name(6)).write_bytes(b"of a save that was cut short")
    bucket.attempt(saving(range(6, 10), make, then=agent), hosts=(0, 1, 2))

    kept = manifests(bucket)
    assert list(kept) == ([2, 9] if sync == "direct" else [2, 8, 9])
    assert {f"{POOL}/{path.name}" for path in (bucket.root / POOL).iterdir()} == set().union(
        *(each.pieces for each in kept.values())
    )
    assert [fetched(bucket, step) for step in kept] == [make(step) for step in kept]


def test_a_checkpoint_is_not_confirmed_while_the_agent_lacks_a_piece_from_an_earlier_one(tmp_path):
    def all_but_the_first_pieces(reader, writer):
        agent(reader, writer)
        for marker in (reader.place.folder / POOL).glob("000000001-*-uploaded") if reader.ranks.rank else ():
            marker.unlink()

    bucket = Bucket(tmp_path, "managed")
    bucket.attempt(saving([1, 2, 3], then=all_but_the_first_pieces), hosts=(0, 1))
    assert [each.follows for each in manifests(bucket).values()] == [None] * 3
    bucket.attempt(saving([4, 5, 6], then=agent), hosts=(0, 1))
    assert manifests(bucket)[6].follows == 4


def test_the_hosts_share_a_frameworks_file_and_only_the_first_ones_bytes_count(tmp_path):
    def make(step):
        return weights(step, frozen=4096, layers=32)

    def note(reader, _):
        sizes[reader.ranks.rank] = sum(path.stat().st_size for path in (reader.place.folder / POOL).glob("*"))

    sizes = Counter()
    Bucket(tmp_path, "managed").attempt(saving([1], make, then=note), hosts=(0, 1, 2, 3))
    assert sum(sizes.values()) == len(make(1)) and max(sizes.values()) < 0.3 * len(make(1))

    make.spare = lambda step: weights(step, frozen=4000, layers=33)
    shutil.rmtree(tmp_path / "bucket")
    (bucket := Bucket(tmp_path, "direct")).attempt(saving([1], make), hosts=(0, 1))
    assert fetched(bucket, 1) == make(1) and stored_at(bucket, 1) == len(make(1))


@both_modes
@pytest.mark.parametrize("fault", ["is missing", "does not match its SHA-256"])
def test_a_bad_piece_costs_the_checkpoints_that_list_it_and_is_never_listed_again(tmp_path, sync, fault):
    def make(step):
        return weights(min(step, 2), frozen=60_000, layers=2)

    (bucket := Bucket(tmp_path, sync)).attempt(saving([1, 2, 3], make))
    piece = next((bucket.root / POOL).glob("000000002-*"))
    piece.unlink() if fault == "is missing" else piece.write_bytes(piece.read_bytes()[::-1])

    assert fetched(bucket, "last") == make(1)
    bucket.attempt(saving([4], make), hosts=(0, 0))
    assert f"Skipping the checkpoint at step 2: {POOL}/{piece.name} {fault}." in bucket.log
    assert bucket.attempt(restoring) == [make(4)]


def test_pieces_that_expire_during_the_run_are_stored_again(tmp_path):
    def expire(*_):
        if bucket.steps() == [2]:
            for path in (bucket.root / POOL).glob("000000001-*"):
                path.unlink()

    (bucket := Bucket(tmp_path, "direct", keep=1)).attempt(saving([1, 2, 3, 4], then=expire))
    assert fetched(bucket, 4) == weights(4)
    assert sum("Warning: something has deleted launch-files/000000001-" in line for line in bucket.log) == 1


def test_pieces_wait_on_the_disk_through_an_outage_and_the_rest_do_not_pile_up(tmp_path, monkeypatch):
    def refuse(*_):
        raise StoreError("down")

    def work(reader):
        writer = writer_of(reader)
        writer.hurry.set()
        with monkeypatch.context() as outage:
            outage.setattr(FolderStore, "upload", refuse)
            for step in range(1, 6):
                writer.folder(step).mkdir(parents=True)
                (writer.folder(step) / FILE).write_bytes(weights(step))
                writer.save(step, milestone=step == 2)
        waiting = {path.name[:9] for path in (reader.place.files / POOL).iterdir()}
        writer.flush()
        return waiting, list((reader.place.files / POOL).iterdir())

    bucket = Bucket(tmp_path, "direct")
    assert bucket.attempt(work) == [({"000000001", "000000002", "000000005"}, [])]
    assert {step: fetched(bucket, step) for step in bucket.steps()} == {2: weights(2), 5: weights(5)}


def test_a_restart_takes_the_pieces_that_are_still_on_the_disk(tmp_path, monkeypatch):
    def work(reader):
        saving([1, 2])(reader)
        monkeypatch.setattr(FolderStore, "stream", None)
        return [restoring(type(reader)(reader.place, reader.ranks)) for _ in range(2)]

    assert Bucket(tmp_path, "direct").attempt(work, may_restart=True) == [[weights(2)] * 2]


def test_a_branch_has_all_of_its_pieces_and_fails_without_one(tmp_path):
    (bucket := Bucket(tmp_path, "direct")).attempt(saving([1, 2]))
    (tmp_path / "other").mkdir()
    branch, store = Bucket(tmp_path / "other", "direct"), FolderStore(bucket.root)

    def copy(key):
        store.download(key, branch.root / key)
        return FileFacts.of(branch.root / key)

    found = survey(store)[-1]
    KeptCheckpoint("job", store, found.name, found.manifest).copy_to(FolderStore(branch.root), "run", copy)
    shutil.rmtree(bucket.root)
    assert branch.attempt(restoring) == [weights(2)]
    next((branch.root / POOL).glob("000000001-*")).unlink()
    with pytest.raises(CheckpointError, match="is missing"):
        branch.attempt(restoring)


def test_a_rank_that_cannot_write_fails_the_save_on_all_with_its_own_error(tmp_path):
    def work(reader):
        def streams():
            yield f"rank-{reader.ranks.rank}", [b"1"]
            if reader.ranks.rank:
                raise FloatingPointError("not finite")

        with pytest.raises(FloatingPointError, match="not finite"):
            writer_of(reader).save(1, streams(), milestone=False)

    (bucket := Bucket(tmp_path, "direct")).attempt(work, hosts=(0, 1))
    assert bucket.steps() == []


@pytest.mark.parametrize("extent", [(0, 5), (-1, 2), (3, 2)])
def test_an_extent_must_lie_in_a_listed_piece(extent):
    piece = pooled_name(1)
    manifest = Manifest(1, 0.0, None, False, None, {piece: FileFacts(4, "")}, 3, {"a": [Extent(piece, 0, 4, "")]})
    assert Manifest.from_json(manifest.to_json()) == manifest and json.loads(manifest.to_json())["format"] == 3
    manifest.joined["a"] = [Extent(piece, *extent, "")]
    with pytest.raises(Damaged, match="does not list all of a"):
        Manifest.from_json(manifest.to_json())


def test_a_stop_waits_for_the_agent_for_as_long_as_it_gets_on(tmp_path, monkeypatch):
    def wait(reader, writer):
        def one_more_upload(_):
            clock.now += 50
            if files:
                Path(f"{files.pop()}.sagemaker-uploaded").touch()

        files, clock = writer.left_to_the_agent, SimpleNamespace(now=0, sleep=one_more_upload)
        clock.monotonic = lambda: clock.now
        one_more_upload(None)
        monkeypatch.setattr("launcher.runtime.checkpoints.agent.time", clock)
        writer.await_agent()
        assert not files and clock.now > 200

    (bucket := Bucket(tmp_path, "managed")).attempt(saving([1], then=wait))
    assert not [line for line in bucket.log if "Warning" in line]
