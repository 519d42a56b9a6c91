"""Shards beside webdataset and LitData, a trillion tokens, and what the ranks read through a mount with S3's delay."""

from __future__ import annotations

import os
import re
import statistics
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.measure import LAUNCH, PEERS, REPOSITORY, SMALL_PARENT, run, scratch
from benchmarks.slow_mount import NoMount, counts_of, mounted
from benchmarks.training import result_in

_TARGETS = {"webdataset": 1.2, "LitData": 1.0}
# The folder under CHECK_DATA, the samples, the rounds from the disk and through the mount, and the decoding.
_PHOTOS = {
    "224 px, decoded": ("imagenette", 16_384, 3, 1),
    "full size, decoded and cropped": ("coco", 2_048, 3, 1, "--crop"),
}
_STEPS = 300


def _environment(folder: Path) -> dict[str, str]:
    """LitData can ask PyPI for its newest version and talk to Lightning's cloud. Here it does neither."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("LIGHTNING_", "WDS_"))}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(str, [REPOSITORY, PEERS, REPOSITORY / "tests/support/offline"])),
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "LITDATA_CACHE_DIR": str(folder / "cache"),
        "OMP_NUM_THREADS": "1",
    }


def shards() -> None:
    if "CHECK_DATA" not in os.environ or not PEERS.is_dir():
        print("\nshards is left out: run it by `make bench`, with imagenette/ and coco/ in the folder CHECK_DATA.")
        return
    speeds = "Samples/s | launch's ratio | Rounds | First batch | Samples/s after it"
    print(f"\n| JPEGs | From | Loader | {speeds} | CPU a sample | Reads |\n{'|---' * 10}|")
    for photos, (name, *arguments) in _PHOTOS.items():
        with scratch() as folder:
            source = Path(os.environ["CHECK_DATA"], name).absolute()
            command = [sys.executable, "-m", "benchmarks.stream_rank", source, folder / "data", *arguments]
            results = result_in(run(*command, cwd=folder, env=_environment(folder)))
        for place, loaders in results.items():
            if isinstance(loaders, str):
                print(f"| {photos} | {place} | Left out, as FUSE failed: {loaders} |")
                continue
            for loader, rounds in loaders.items():
                print(f"| {photos} | {place} | {loader} | {_cells(loader, rounds, loaders['launch'])} |", flush=True)


def _cells(loader: str, rounds: list[dict[str, float]], ours: list[dict[str, float]]) -> str:
    def median(name: str, of: list[dict[str, float]] = rounds) -> float:
        return statistics.median(each[name] for each in of)

    ratio, target = median("rate", ours) / median("rate"), _TARGETS.get(loader.partition(",")[0])
    verdict = f"**{ratio:.2f}x**" + (f", MISSED {target:g}x" if ratio < target else "") if target else ""
    rates = ", ".join(f"{each['rate']:,.0f}" for each in rounds)
    reads = f"{median('requests'):,.0f}, each byte {median('times'):.2f} times" if "times" in rounds[0] else ""
    costs = f"{median('first'):.2f} s | {median('later'):,.0f} | {median('cpu') * 1e3:.2f} ms"
    return f"{median('rate'):,.0f} | {verdict} | {rates} | {costs} | {reads}"


def _read(folder: Path, data: Path, *arguments: object, ranks: int = 1) -> tuple[dict[str, Any], str]:
    """The result and the log of a job, whose checkpoints are in `folder`."""
    folder.mkdir(exist_ok=True)
    several = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else []
    settings = {"LAUNCH_CHECKPOINT_DIR": str(folder / "checkpoints"), "OMP_NUM_THREADS": "1"}
    script = REPOSITORY / "benchmarks/reading_ranks.py"
    log = run(*SMALL_PARENT, sys.executable, *several, script, data, *arguments, cwd=folder, env=os.environ | settings)
    return result_in(log), log


def _sparse_tokens(folder: Path, files: int, tokens_each: int) -> Path:
    folder.mkdir(parents=True)
    for number in range(files):
        with (folder / f"{number:04}.bin").open("wb") as file:
            file.truncate(2 * tokens_each)
    return folder


def _token_row(work: str, result: dict[str, Any], reads: str = "") -> None:
    cells = f"{result['first']:.2f} s | {result['megabytes']:.0f} MB | {result['tokens'] / 1e6:.1f} million"
    print(f"| {work} | {cells} | {reads} |", flush=True)


def tokens() -> None:
    print("\n| Tokens | First step | Peak memory | Tokens/s | Reads |\n|---|---|---|---|---|")
    with scratch() as folder:
        tiny, trillion = _sparse_tokens(folder / "tiny", 1, 10**6), _sparse_tokens(folder / "trillion", 1000, 10**9)
        _token_row("A million, all of them", _read(folder / "a", tiny)[0])
        _token_row(f"A trillion, the first {_STEPS} steps", _read(folder / "b", trillion, "--steps", _STEPS)[0])
        _read(folder / "c", trillion, "--left", _STEPS)
        result, log = _read(folder / "c", trillion)
        assert "Resuming from step" in log
        _token_row(f"A trillion, resumed for the last {_STEPS}", result)
        try:
            _through_the_mount(folder, trillion)
        except NoMount as error:
            print(f"| The mount is left out, as FUSE failed: {error} |")


def _through_the_mount(folder: Path, trillion: Path) -> None:
    with mounted(trillion, folder / "mount") as mount:
        result, _ = _read(folder / "d", mount, "--steps", _STEPS)
        counts = counts_of(mount)
    reads = f"{counts['requests']:,}, {counts['bytes'] / 1e6:.0f} MB"
    _token_row(f"A trillion through the mount, the first {_STEPS} steps", result, reads)
    result, reads = _three_ranks(folder / "e", _sparse_tokens(folder / "epoch", 4, 5 * 10**7))
    _token_row("200 million through the mount, one epoch on three ranks", result, reads)


def _three_ranks(folder: Path, data: Path) -> tuple[dict[str, Any], str]:
    """Each has a mount of its own, as on three hosts, so that none finds another's reads in the kernel's cache."""
    with ExitStack() as stack:
        mounts = [stack.enter_context(mounted(data, folder / f"mount{rank}")) for rank in range(3)]
        result, log = _read(folder, folder / "mount{rank}", ranks=3)
        counts = sum(map(counts_of, mounts), Counter())
    times = counts["bytes"] / sum(path.stat().st_size for path in data.iterdir())
    said = re.findall(r"each byte about (\S+) times", log)[0]
    return result, f"{counts['requests']:,}, each byte {times:.2f} times. The log says {said}"


def reads() -> None:
    print("\n| One epoch on three ranks | Reads |\n|---|---|")
    with scratch() as folder:
        (data := folder / "shards").mkdir()
        for number in range(8):
            (data / f"{number}.jsonl").write_text(f'{{"text": "{"x" * 10_000}"}}\n' * 3_960)  # whole steps
        run(*LAUNCH, "data", "index", data)
        try:
            print(f"| 317 MB of JSON Lines | {_three_ranks(folder / 'job', data)[1]} |", flush=True)
        except NoMount as error:
            print(f"| Left out, as FUSE failed: {error} |")
