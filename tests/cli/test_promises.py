"""`plan` and a job's last line offer only what is so."""

import io
import tarfile

import pytest
import typer

from launcher.aws.account import Account
from launcher.aws.objects import Objects
from launcher.cli.plans import show_plan
from launcher.cli.render import finish
from launcher.workflows.find import find_run
from launcher.workflows.prepare import load, preview
from tests.support.cloud import foreign_job, submitted
from tests.support.command import write_project
from tests.support.local_runs import plain_project, run

SCALING = "scaling: {global_batch: 32, device_batch: 8, base_lr: 0.1}\n"
RUNTIME = "from launcher import runtime\njob = runtime.init()\n"
SAVES = RUNTIME + "job.loop([], steps=1, state={'a': job.scaling.lr})"
DYNAMIC = "import importlib\nimportlib.import_module('pkg.train')"
OWN = "the script's own"
PLANS = {
    "a plain script's saves": ("", "", "checkpoints", "(managed, only what the script saves by itself)"),
    "a loop without state": (RUNTIME + "job.loop([], steps=1)", "", "checkpoints", "by itself"),
    "another library's loop": ("import events\nevents.loop(state=1)", "", "checkpoints", "by itself"),
    "a state of None": (RUNTIME + "job.loop([], steps=1, state=None)", "", "checkpoints", "by itself"),
    "the saves of unread code": (DYNAMIC, "", "checkpoints", "(managed, every 5m if the script uses job.loop"),
    "the batch of unread code": (DYNAMIC, SCALING, "batch", "accumulation 4, if the script uses it"),
    "the rate of unread code": (DYNAMIC, SCALING, "learning rate", "0.1, if the script uses it"),
    "a loop with state": (SAVES, "", "checkpoints", "(managed, every 5m)"),
    "a batch that is not passed": ("", SCALING, "batch", OWN),
    "a batch without its accumulation": ("", SCALING + "args: ['${scaling.device_batch}']", "batch", OWN),
    "a batch that is passed": ("", SCALING + "args: ['${scaling.global_batch}']", "batch", "32 global"),
    "the loop's batch": (RUNTIME + "job.loop([], steps=1)", SCALING, "batch", "accumulation 4"),
    "a rate that is not read": (RUNTIME + "job.loop([], steps=1)", SCALING, "learning rate", OWN),
    "a rate that is read": (SAVES, SCALING, "learning rate", "rate  0.1"),
    "a rate that is passed": ("", SCALING + "env: {LR: '${scaling.lr}'}", "learning rate", "rate  0.1"),
    "unjoined hosts": ("", "distribution: none\nresources: {instance_count: 2}", "world size", "script to join"),
    "an image to build": ("", "image: {base: 'python:3.12'}", "image", "built by `submit`"),
    "the name": ("", "", "job", "a suffix of its own"),
    "a fallback with no price": (
        "",
        "spot: true\nresources: {hourly_price: 1, fallback: [{instance_type: ml.c5.xlarge}]}",
        "cost",
        "a fallback's price is unknown",
    ),
}


@pytest.mark.parametrize(("script", "keys", "row", "said"), PLANS.values(), ids=PLANS)
def test_a_line_of_plan_says_only_what_will_happen(tmp_path, capsys, script, keys, row, said):
    show_plan(*preview(load(write_project(tmp_path, f"entrypoint: train.py\n{keys}", train=script))), as_json=False)
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith(row))
    assert said in line


@pytest.mark.parametrize(("script", "warned"), [("", True), (SAVES, False), (DYNAMIC, False)])
def test_an_interval_that_nothing_acts_on_is_named(tmp_path, caplog, script, warned):
    preview(load(write_project(tmp_path, "entrypoint: train.py\ncheckpoints: {every: 1m}", train=script)))
    assert ("checkpoints.every: acts only through job.loop" in caplog.text) == warned


def last_line(job, capsys):
    with pytest.raises(typer.Exit):
        finish(job, as_json=False)
    return capsys.readouterr().err.splitlines()[-1]


@pytest.mark.job
@pytest.mark.parametrize(
    ("script", "offer"),
    [
        ("", None),
        ("os.mkdir(os.environ['SM_MODEL_DIR'] + '/empty')", None),
        ("os.symlink('/gone.bin', os.environ['SM_MODEL_DIR'] + '/weights')", None),
        ("os.mkfifo(os.environ['SM_MODEL_DIR'] + '/weights')", None),
        ("open(os.environ['SM_OUTPUT_DATA_DIR'] + '/scores', 'w')", "Get its other output"),
        ("open(os.environ['SM_MODEL_DIR'] + '/weights', 'w')", "Get the model"),
    ],
)
def test_a_local_job_is_offered_only_what_it_left(tmp_path, capsys, script, offer):
    line = last_line(run(plain_project(tmp_path, f"import os\n{script}")), capsys)
    assert f"{offer}: launch fetch" in line if offer else "fetch" not in line


@pytest.mark.parametrize(("names", "offered"), [(None, False), ([], False), (["model.pt"], True)])
def test_a_sagemaker_job_is_offered_only_a_model_that_is_there(inert, tmp_path, capsys, names, offered):
    job = submitted(tmp_path)
    inert.job(job.name).end()
    if names is not None:
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
            for name in names:
                archive.addfile(tarfile.TarInfo(name))
        Objects(job.account).write(job.artifact_uri("model"), packed.getvalue())
    assert ("launch fetch" in last_line(job, capsys)) == offered


def test_only_a_job_with_a_record_is_offered_a_resume(inert, tmp_path, capsys):
    ours, theirs = submitted(tmp_path), foreign_job(inert, "theirs-stopped")
    for name, offered in ((ours.name, True), (theirs.name, False)):
        inert.job(name).end("Stopped")
        assert ("launch resume" in last_line(find_run(name, Account()).job, capsys)) == offered
