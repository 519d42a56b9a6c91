"""A table of injected faults, each with the kind that `launch why` must give."""

import re

import pytest

from common.errors import DataError
from launcher.analysis.advice import Circumstances, advice_for
from launcher.analysis.diagnosis import diagnose
from launcher.analysis.kinds import of_failure
from launcher.aws.account import Account
from launcher.contract.events import Failure, LoopEvent, OverdueEvent, format_event
from launcher.workflows.find import find_run
from launcher.workflows.start import resume
from tests.support.cloud import foreign_job, submitted
from tests.support.command import launch, launch_json, write_project
from tests.support.local_runs import here, launching, plain_project, run, until

FAULTS = {
    "none": ("none", "print('fine')", ""),
    "a bug": ("script", "print('warning ' * 700)\n1 / 0", "--from-job"),
    "a bad flag": ("script", "import argparse\nargparse.ArgumentParser().parse_args(['--x'])", "Mend"),
    "a caught traceback first": (
        "script",
        "import traceback\ntry: import nope\nexcept Exception: traceback.print_exc()\n{}['k']",
        "",
    ),
    "a missing module": ("import", "import no_such_package.part", "provides no_such_package beside launch"),
    "a relative import": ("import", "from . import model", "entrypoint: pkg.train"),
    "a name that a module lacks": ("import", "from json import nope", "version of that package"),
    "a container's path": ("script", "open('/opt/ml/checkpoints/absent/a')", "${checkpoint_dir}"),
    "a container's channel": ("data", "open('/opt/ml/input/data/absent/a')", "--engine docker"),
    "a port that is taken": (
        "network",
        "import socket\nfirst = socket.create_server(('127.0.0.1', 0))\nsocket.create_server(first.getsockname())",
        "share this machine's ports",
    ),
    "a missing channel": ("data", "import os\nos.environ['SM_CHANNEL_TRAINING']", "SM_CHANNEL_TRAINING"),
    "a missing file": ("data", "open('labels.csv')", "`inputs`"),
    "a missing output folder": ("script", "import os\nopen(os.environ['SM_MODEL_DIR'] + '/a/b', 'w')", "Mend"),
    "a damaged archive": ("data", "import gzip\ngzip.open(__file__).read()", "`inputs`"),
    "a huge allocation": ("host-memory", "bytearray(1 << 46)", "more memory"),
    "a full disk": ("disk", "open('/dev/full', 'wb', 0).write(b'x')", "launch clean"),
    "a closed port": ("network", "import socket\nsocket.create_connection(('127.0.0.1', 9))", "resume"),
    "a forbidden file": ("permission", "import os\nos.execv(__file__, ['x'])", "owner"),
    "a loss that the script checks": ("non-finite", "raise RuntimeError('Loss is nan, stopping')", "learning rate"),
    "a crash in native code": ("unknown", "import ctypes\nctypes.string_at(0)", "Native code"),
    # No GPU is needed to raise what torch raises when one is full.
    "a full GPU": (
        "gpu-memory",
        "class OutOfMemoryError(RuntimeError): pass\nraise OutOfMemoryError('CUDA out of memory.')",
        "--set scaling.device_batch=4",
    ),
}


@pytest.mark.job
@pytest.mark.parametrize(("kind", "script", "advice"), FAULTS.values(), ids=FAULTS)
def test_a_real_process_with_a_fault(tmp_path, kind, script, advice):
    found = diagnose(run(plain_project(tmp_path, script, "scaling: {global_batch: 16, device_batch: 8}")))
    assert (found.kind, advice in found.advice) == (kind, True), found
    if kind != "none":
        assert (found.rank, found.host) == (0, "algo-1")


@pytest.mark.job
def test_the_reason_that_a_script_wrote_leads(tmp_path):
    script = "import os\nopen(os.environ['SM_OUTPUT_DIR'] + '/failure', 'w').write('3 labels are bad')\nexit(4)"
    job = run(plain_project(tmp_path, script))
    assert job.describe().failure_reason.startswith("3 labels are bad\nexited with code 4")
    assert diagnose(job).message == "3 labels are bad\nexited with code 4"


@pytest.mark.job
def test_a_killed_torchrun_is_no_fault_of_the_script(tmp_path):
    script = "import psutil, time\npsutil.Process().parent().parent().kill()\ntime.sleep(999)"
    found = diagnose(run(write_project(tmp_path, train=script)))
    assert (found.kind, found.message) == ("unknown", "torchrun was killed by SIGKILL")
    assert found.advice.startswith("The script did not fail") and "launch resume" in found.advice


@pytest.mark.job
def test_endless_interruptions_name_their_cause_and_the_advice_shows_it(tmp_path, monkeypatch):
    monkeypatch.setattr("launcher.backends.local.cluster.MOST_INTERRUPTIONS", 2)
    job = run(plain_project(tmp_path, "exit(143)", "spot: {max_wait: 2d}"))
    found = diagnose(job)
    assert (found.kind, found.message.splitlines()[1]) == ("interrupted", "The last time, rank 0 exited with code 143.")
    assert "exited with code 143" in resume(here(), job, found.advice.split()[-1:]).describe().failure_reason


@pytest.mark.job
@pytest.mark.parametrize(
    ("files", "script", "named"),
    [
        (["data.tar.gz"], "open(folder + '/rows.csv')", True),
        (["a.zip", "b.zip"], "raise ValueError('num_samples should be positive, but got num_samples=0')", True),
        (["data.tar.gz", "labels.csv"], "open(folder + '/rows.csv')", False),
        (["data.tar.gz"], "raise OSError(folder + '/data.tar.gz is cut short')", False),
        (["data.tar.gz"], "open('vocabulary.txt')", False),
    ],
)
def test_a_channel_that_is_still_packed_is_named_only_where_it_is_the_cause(tmp_path, files, script, named):
    (tmp_path / "data").mkdir()
    for name in files:
        (tmp_path / "data" / name).write_text("packed")
    script = f"import os\nfolder = os.environ['SM_CHANNEL_TRAIN']\n{script}"
    found = diagnose(run(plain_project(tmp_path / "code", script, "inputs: {train: ../data}")))
    assert (found.kind, f"The channel train holds only {files[0]}" in found.advice) == ("data", named)


@pytest.mark.job
def test_the_way_out_of_a_relative_import_works(tmp_path):
    write_project(tmp_path / "package", train="from . import model", model="")
    (tmp_path / "run.sh").write_text('python -m package.train "$@"')
    assert run(write_project(tmp_path, "entrypoint: run.sh\ndistribution: none")).describe().status == "Completed"


@pytest.mark.job
def test_the_first_real_failure_leads_and_knock_on_errors_are_set_aside(tmp_path):
    script = """\
import torch
from launcher import runtime
job = runtime.init()
model = job.wrap(torch.nn.Linear(1, 1))
for step in job.loop(torch.utils.data.TensorDataset(torch.ones(64, 1)), steps=20, state={"model": model}):
    for (batch,) in step:
        if (job.rank, step.index) == (1, 3):
            raise ValueError("[bold]\\x1b[2Jbroken")
        step.backward(model(batch).mean())
"""
    spec = write_project(
        tmp_path, "entrypoint: train.py\nresources: {instance_count: 2}\nscaling: {device_batch: 2}", train=script
    )
    job = run(spec)
    found = launch_json("why", job.name)
    assert {key: found[key] for key in ("kind", "rank", "host", "line", "knock_on")} == {
        "kind": "script",
        "rank": 1,
        "host": "algo-2",
        "line": 8,
        "knock_on": ["rank 0"],
    }
    screen = launch("why", "last").stdout
    assert screen.startswith("script: ValueError: [bold]broken (rank 1 on algo-2, train.py:8)\n")
    assert "\x1b" not in screen and len(screen.splitlines()) <= 40


@pytest.mark.job
def test_a_loss_that_becomes_nan_under_the_loop(tmp_path):
    script = """
        import torch
        from launcher import runtime
        job = runtime.init()
        model = torch.nn.Linear(1, 1)
        for step in job.loop(torch.utils.data.TensorDataset(torch.ones(64, 1)), steps=20, state={"model": model}):
            for (batch,) in step:
                step.backward(model(batch).mean() / (5 - step.index))
    """
    job = run(
        plain_project(tmp_path, script, "scaling: {device_batch: 2, base_lr: 0.5}\ncheckpoints: {every: 2 steps}")
    )
    found = diagnose(job)
    assert (found.kind, found.advice.endswith("scaling.base_lr=0.25")) == ("non-finite", True), found
    assert job.status().checkpoint_step == 4


@pytest.mark.job
def test_an_error_in_a_loader_worker_is_told_by_its_own_message_and_line(tmp_path):
    script = """\
        import torch
        class Rows(list):
            def __getitem__(self, index):
                return len("SM_CHANNEL_TRAIN") / index
        next(iter(torch.utils.data.DataLoader(Rows([0]), num_workers=1)))
    """
    found = diagnose(run(plain_project(tmp_path, script)))
    assert (found.kind, found.message, found.line) == ("script", "ZeroDivisionError: division by zero", 4), found


@pytest.mark.job
def test_a_local_job_whose_launch_was_killed_can_be_continued(tmp_path):
    with launching("local", plain_project(tmp_path, "import time\ntime.sleep(9999)"), "--engine", "process") as (
        _,
        job,
    ):
        pass
    job.wait()
    assert (diagnose(job).kind, diagnose(job).advice) == ("stopped", f"Continue it: launch resume {job.name}")


@pytest.mark.job
def test_a_host_that_sleeps_forever(tmp_path):
    found = diagnose(run(plain_project(tmp_path, "import time\ntime.sleep(9999)", "resources: {stall_timeout: 3s}")))
    assert (found.kind, found.file, found.line) == ("stall", "train.py", 2)


@pytest.mark.job
def test_a_job_that_runs_out_of_time(tmp_path):
    spec = "resources: {max_run: 2s}\nspot: {max_wait: 3s}"
    found = diagnose(run(plain_project(tmp_path, "import time\ntime.sleep(9999)", spec)))
    assert found.kind == "timeout" and found.advice.endswith("--set resources.max_run=4s --set spot.max_wait=5s")


@pytest.mark.job
def test_a_failure_on_sagemaker_reads_the_same_from_an_empty_home(standin, tmp_path, monkeypatch):
    job = submitted(
        tmp_path, "resources: {instance_count: 2}", train="import os\nassert os.environ['SM_CURRENT_HOST'] == 'algo-1'"
    )
    job.wait()
    monkeypatch.setenv("LAUNCH_HOME", str(tmp_path / "teammate"))
    found = diagnose(find_run(job.name, Account()).job)
    assert (found.kind, found.host, found.file, found.line) == ("script", "algo-2", "train.py", 2)


@pytest.mark.parametrize(
    ("kind", "status", "reason"),
    [
        ("capacity", "Failed", "CapacityError: Unable to provision requested ML compute capacity."),
        ("quota", "Failed", "ResourceLimitExceeded: The account-level service limit 'ml.p4d' is 0 Instances"),
        ("permission", "Failed", "ClientError: Data download failed:AccessDenied (403): Access Denied"),
        ("data", "Failed", "ClientError: Data download failed:NoSuchBucket (404)"),
        ("host-memory", "Failed", "ClientError: Please use an instance type with more memory, or reduce the size"),
        ("unknown", "Failed", "InternalServerError: We encountered an internal error. Please try again."),
        ("unknown", "Failed", None),
        ("stopped", "Stopped", None),
    ],
)
def test_what_sagemaker_itself_reports(inert, tmp_path, kind, status, reason):
    job = submitted(tmp_path)
    inert.job(job.name).end(status, reason)
    assert diagnose(job).kind == kind


def outstay(standin, job, *events):
    standin.job(job.name).wait_for_phase("Training")
    for event in events:
        standin.logs.write(f"{job.name}/algo-1-1700000000", format_event(event))


def test_a_rank_that_outstayed_a_stop_is_named_with_what_would_help(inert, tmp_path):
    job = submitted(tmp_path)
    outstay(inert, job, LoopEvent(0, 9, 2, 2, False), OverdueEvent(1, 120), OverdueEvent(0, 120, "train.py", 7))
    inert.job(job.name).end("Stopped")
    found = diagnose(job)
    assert found.kind == "stopped" and found.advice.startswith(f"Continue it: launch resume {job.name}\n")
    assert found.message.splitlines()[1] == (
        "At the stop, rank 0 was still running at the end of the grace period of 120 s, at train.py:7, and was killed. "
        "What it had not saved by then is lost. In all, 2 ranks were killed."
    )
    for way in ("shorter steps", "smaller state", "more hosts", "checkpoints.sync: direct", "checkpoints.every"):
        assert way in found.advice


def test_a_rank_that_outstayed_an_interruption_is_named_until_the_job_completes(inert, tmp_path):
    job = submitted(tmp_path, "spot: true")
    outstay(inert, job, OverdueEvent(0, 120))
    inert.job(job.name).interrupt()
    inert.job(job.name).wait_for_phase("Training")
    found = diagnose(job)
    assert (found.kind, "In attempt 1, rank 0 was still running" in found.message) == ("none", True)
    assert found.advice.startswith("To keep that work, have the script save and exit on SIGTERM")
    inert.job(job.name).end()
    assert (diagnose(job).message, diagnose(job).advice) == ("The job completed.", "")


def test_spot_capacity_that_never_came_is_no_timeout(inert, tmp_path):
    inert.training.no_capacity(spot=True)
    job = submitted(tmp_path, "spot: {max_wait: 1s}\nresources: {max_run: 1s}")
    assert (job.wait().phase, diagnose(job).kind) == ("MaxWaitTimeExceeded", "capacity")


def test_a_choice_that_was_left_for_the_next_lacked_capacity(inert, tmp_path):
    inert.training.no_capacity(spot=True)
    job = submitted(tmp_path, "spot: true\nresources: {fallback: [{spot: false}]}")
    until(lambda: diagnose(job).kind == "capacity")
    job.stop()
    assert (job.wait().status, diagnose(job).kind) == ("Stopped", "capacity")
    assert f"launch wait {job.name}" in diagnose(job).advice


def test_a_limited_wait_that_ended_as_a_plain_stop_lacked_capacity(inert, tmp_path):
    inert.training.no_capacity(spot=False)
    job = submitted(tmp_path, "resources: {instance_type: ml.g5.xlarge, wait: 30m}")
    until(lambda: diagnose(job).kind == "capacity")
    job.stop()
    assert (job.wait().status, diagnose(job).kind) == ("Stopped", "capacity")


def test_a_job_that_launch_did_not_submit_is_read_from_its_tracebacks(inert):
    log = """\
[rank0]: Traceback (most recent call last):
[rank0]:   File "/opt/ml/code/train.py", line 30, in <module>
[rank0]: RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer
[rank1]: Traceback (most recent call last):
[rank1]:   File "/opt/ml/code/model.py", line 12, in forward
[rank1]:   File "/opt/venv/lib/python3.12/site-packages/torch/nn/modules/linear.py", line 125, in forward
[rank1]: torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 MiB
Traceback (most recent call last):
torch.distributed.elastic.multiprocessing.errors.ChildFailedError: """
    job = foreign_job(inert, "theirs-why")
    for line in log.splitlines():
        inert.logs.write("theirs-why/algo-1-1", line)
    job.end("Failed", "AlgorithmError: ExecuteUserScriptError: ExitCode 1")
    found = diagnose(find_run("theirs-why", Account()).job)
    assert (found.kind, found.rank, found.file, found.line, found.knock_on) == (
        "gpu-memory",
        1,
        "model.py",
        12,
        ["rank 0"],
    )
    assert not re.search(r"None|\{", found.advice)
    unrecorded = Circumstances(find_run("theirs-why", Account()).job.describe(), {})
    assert advice_for("script", "", unrecorded) == "Mend the script."


@pytest.mark.parametrize(
    ("type_", "message"),
    [
        ("RuntimeError", "there is no `train` channel, and MNIST could not be downloaded."),
        ("LookupError", "there is no input channel 'init'."),
        (f"{DataError.__module__}.{DataError.__name__}", "/data/a.hdf5: row 3 is damaged."),
        ("ValueError", "drop_last leaves no step: the dataset has 12 samples and a step takes 32."),
        ("ValueError", "a host has no samples (host 0: 5, host 1: 0)."),
        ("ValueError", "the weights in s3://b/start.pt do not fit the model: fc.bias is missing."),
        ("ValueError", "s3://b/start.pt is damaged, or holds more than tensors and plain values."),
    ],
)
def test_the_data_errors_of_the_workloads(type_, message):
    assert of_failure(Failure("algo-1", message, type=type_)) == "data"


def test_weights_that_could_not_be_downloaded_are_no_fault_of_the_data():
    message = "The backbone's weights could not be read from imagenet: <urlopen error [Errno 110] timed out>."
    assert of_failure(Failure("algo-1", message, type="DataError")) == "network"
