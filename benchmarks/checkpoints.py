"""What a checkpoint costs to take, to store and to restore."""

from __future__ import annotations

import io
import logging
import os
import statistics
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from benchmarks.measure import REPOSITORY, row, scratch
from benchmarks.training import in_folder, result_in
from launcher.contract.layout import Layout
from launcher.contract.manifest import POOL

_MEBIBYTES = 1024
_HOST_BYTES_PER_SECOND = 25e6


def saves_of(mebibytes: int, *flags: str, in_a_job: bool = True) -> Any:
    """A job's checkpoints are safe once they are in S3. Elsewhere the disk is all there is, and each file is synced."""
    with scratch() as folder:
        if in_a_job:
            Layout(folder).config.mkdir(parents=True)
            Layout(folder).checkpoint_config.write_text("{}")
        return result_in(in_folder(folder, "-m", "benchmarks.pause_rank", mebibytes, *flags))


def pause_row(mebibytes: int, result: Any) -> None:
    seconds = {"floor": result["seconds"]["copy"], "ours": result["seconds"]["pause"], **result["peers"]}
    row(f"Pause to checkpoint {mebibytes} MiB", seconds, 1.5, f"{result['copies']:.2f} extra copies in main memory")


def pause() -> None:
    result, at_once = saves_of(_MEBIBYTES, "--peers"), saves_of(_MEBIBYTES, "--first-at=1")
    pause_row(_MEBIBYTES, result)
    seconds = result["seconds"]
    first = {"floor": seconds["pause"], "ours": result["first"], "after the very first step": at_once["first"]}
    row("The first save's pause, against the later ones", first, 2)
    _whole_row("in a job", seconds)
    seconds = saves_of(_MEBIBYTES, "--peers", in_a_job=False)["seconds"]
    _whole_row("in a plain folder, with fsync", seconds)


def _whole_row(where: str, seconds: dict[str, float]) -> None:
    whole = {"floor": max(seconds["hash"], seconds["save_file"]), "ours": seconds["whole"]}
    whole |= {"SHA-256": seconds["hash"], "`save_file`": seconds["save_file"], "with fsync": seconds["synced"]}
    whole["the copy and then that"] = seconds["copy"] + seconds["synced"]
    whole["all three spread over two cores"] = seconds["copy"] + (seconds["hash"] + seconds["save_file"]) / 2
    row(f"From the save until it is whole on disk, {where}", whole, 1.25)


def frozen() -> None:
    result = saves_of(_MEBIBYTES, "--frozen=0.98")
    verdict = "5%" + ", MISSED" * (result["stored"] >= 0.05)
    note = f"whole on disk after {result['seconds']['whole']:.2f} s; `torch.save` and `dcp.async_save` store all"
    print(f"| Bytes stored at each save, 98% frozen | 2% | {result['stored']:.2%} | | {verdict} | {note} |", flush=True)


def restore() -> None:
    with scratch() as folder:
        command = folder, "-m", "benchmarks.restore_rank"
        in_folder(*command, "save", _MEBIBYTES)
        rounds = [{who: result_in(in_folder(*command, who, _MEBIBYTES)) for who in ("floor", "ours")} for _ in range(3)]
    seconds = {who: statistics.median(each[who]["seconds"] for each in rounds) for who in rounds[0]}
    row("Restore 1 GiB from disk", seconds, 1.25, f"{rounds[-1]['ours']['copies']:.2f} extra copies in memory")


def upload() -> None:
    from tests.support.ranks import Run

    script, seconds = REPOSITORY / "benchmarks/upload_ranks.py", {}
    with scratch() as folder, _limited_s3() as bucket:
        for name, hosts in {"floor": 1, "ours": 4}.items():
            run = Run(folder / name, uri=f"{bucket}/{name}/", every=3600.0, script=script, mebibytes=_MEBIBYTES)
            seconds[name] = result_in(run.start(hosts, hosts=hosts).finish().log_of(0))
    note = (
        f"the link alone needs {_MEBIBYTES * 2**20 / _HOST_BYTES_PER_SECOND:.1f} s for one host, and a quarter for four"
    )
    row(f"4 hosts store 1 GiB, against one, at {_HOST_BYTES_PER_SECOND / 1e6:.0f} MB/s each", seconds, 0.35, note)


@contextmanager
def _limited_s3() -> Iterator[str]:
    """moto on loopback. The requests that one key has signed take turns on one link. Gives a bucket's URI."""
    import boto3
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    moto, lock = create_backend_app("s3"), threading.Lock()
    free_at: dict[str, float] = defaultdict(float)

    def limited(environ: dict[str, Any], respond: Callable[..., Any]) -> Any:
        key, size = environ["HTTP_AUTHORIZATION"].partition("/")[0], int(environ.get("CONTENT_LENGTH") or 0)
        body = io.BytesIO()
        while block := environ["wsgi.input"].read(min(size - body.tell(), 2**18)):
            with lock:
                done = free_at[key] = max(free_at[key], time.monotonic()) + body.write(block) / _HOST_BYTES_PER_SECOND
            time.sleep(max(0, done - time.monotonic()))
        # moto would hash a piece on the cores that the hosts need.
        kept = b"" if f"/{POOL}/" in environ["PATH_INFO"] else body.getvalue()
        return moto(environ | {"wsgi.input": io.BytesIO(kept), "CONTENT_LENGTH": str(len(kept))}, respond)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, limited, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    isolated = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_DEFAULT_REGION": "us-east-1",
        **dict.fromkeys(("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"), "testing"),
        **dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull),
    }
    try:
        with patch.dict(os.environ, isolated, clear=True):
            boto3.Session().client("s3").create_bucket(Bucket="limited")
            yield "s3://limited"
    finally:
        server.shutdown()
