"""Names that trip tools up, and a script that leaves every kind of link in its results."""

import os

from tests.support.local_runs import log_of

LATIN_1 = os.fsdecode("café.txt".encode("latin-1"))
KEYS = ["-rf", " spaced ", "100%20+ #?&.txt", "back\\slash", "é日本", "n" * 255]
# moto cannot route a key that holds a line end.
NAMES = [*KEYS, "two\nlines"]

LINKS_ITS_RESULTS = """
import os, pathlib, socket, tempfile
model, output = pathlib.Path(os.environ["SM_MODEL_DIR"]), pathlib.Path(os.environ["SM_OUTPUT_DATA_DIR"])
checkpoints = model.parent / "checkpoints"
cache = pathlib.Path(tempfile.mkdtemp(dir="."), "cache").absolute()
for folder in (cache / "snapshot/empty", checkpoints / "step-1"):
    folder.mkdir(parents=True)
(cache / "blob").write_text("weights")
(model / "own").write_text("own")
(checkpoints / "step-1/state").write_text("1")
links = {
    cache / "snapshot/vocab": "../blob",
    cache / "snapshot/up": cache,
    model / "weights.bin": cache / "blob",
    model / "tokenizer": cache / "snapshot",
    model / "best": "../checkpoints/step-1/state",
    model / "relative": "own",
    model / "absolute": model / "own",
    model / "gone": cache / "gone",
    model / "loop": "loop",
    model / "up": "..",
    output / "notes": cache / "blob",
    output / "data": os.environ["SM_CHANNEL_TRAIN"],
    checkpoints / "last": checkpoints / "step-1/state",
    checkpoints / "far": cache / "blob",
    checkpoints / "latest": "step-1",
}
for link, target in links.items():
    link.symlink_to(target)
os.mkfifo(output / "pipe")
os.chdir(output)
socket.socket(socket.AF_UNIX).bind("socket")
"""


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if os.path.isfile(path)}


def check_linked_results(job, folder):
    """For a job that ran LINKS_ITS_RESULTS."""
    status, log = job.wait().status, log_of(job)
    assert status == "Completed", log
    model, output = job.fetch(folder)
    copied = {"weights.bin": "weights", "tokenizer/vocab": "weights", "best": "1"}
    assert files_in(model) == copied | dict.fromkeys(["own", "relative", "absolute"], "own")
    assert os.readlink(model / "relative") == os.readlink(model / "absolute") == "own"
    assert (model / "tokenizer/empty").is_dir()
    assert files_in(output) == {"notes": "weights"}
    for warning in (
        "model folder is stored without gone (a link that leads nowhere), loop (a link that leads nowhere), "
        "tokenizer/up (a link to a folder that holds it), up (a link to a folder that holds it).",
        "output folder is stored without data (a link to a whole input), pipe (a pipe, socket or device), socket (",
        "checkpoint folder is stored without latest (a link to a folder, which a resumed job will not find).",
    ):
        assert warning in log
