"""Jobs that really run in the stand-in, from `submit` to `fetch`."""

import json
import os
import re
import shutil
import textwrap

import pytest

from launcher.aws.account import Account
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.workflows.prepare import load
from tests.support.cloud import run_of, submit, submitted
from tests.support.command import REPOSITORY, launch, launch_json, write_project
from tests.support.local_runs import ENGINES, run, use_small_image

pytestmark = pytest.mark.job


def test_mnist_trains_and_its_log_and_model_come_back(standin, tmp_path):
    sample = REPOSITORY / "job_specs/data/mnist-sample"
    settings = (f"inputs.train={sample}", "hyperparameters.epochs=2", "checkpoints.every=20 steps")
    name = submit(load(REPOSITORY / "job_specs/mnist.yaml", settings)).name
    log = launch("logs", name, "-f").stdout
    status = launch_json("wait", name)
    launch("fetch", name, "-o", tmp_path)
    assert "Training on 2 processes" in log and "accuracy=" in log
    assert status["metrics"]["accuracy"] >= 0.93
    assert status["checkpoint_step"] > 0
    assert (tmp_path / "model/model.pt").stat().st_size > 100_000


DUMPS_WHAT_IT_SEES = """
import json, os, sys
seen = {"argv": sys.argv[1:], "files": sorted(os.listdir(os.environ["SM_CHANNEL_TRAIN"])), **os.environ}
with open(f"{os.environ['SM_MODEL_DIR']}/{os.environ['SM_CURRENT_HOST']}.json", "w") as file:
    json.dump(seen, file)
"""
AWKWARD_VALUES = """
entrypoint: train.py
distribution: none
resources: {instance_count: 2}
inputs: {train: {uri: ../data, sharded: true}}
env: {STAGE: dev}
hyperparameters: {title: "it's run 2 (50%)", code: "007", lr: 3e-4, widths: [8, 4], cap: null, augment: false}
args: [--amp]
"""


def documented_differences(engine):
    """The variables that docs/reference/host.md allows to differ from the cloud's, as one regex."""
    section = (REPOSITORY / "docs/reference/host.md").read_text().partition("### What differs")[2].partition("\n## ")[0]
    rows = [row for row in section.splitlines() if engine == "process" or not row.endswith("the process engine |")]
    return "|".join(name.replace("*", ".*") for name in re.findall(r"`([A-Z_*]+)`", "\n".join(rows)))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_script_sees_the_same_in_the_cloud_as_here(standin, engine, tmp_path, monkeypatch):
    use_small_image(engine, monkeypatch)
    write_project(tmp_path / "data")
    spec = write_project(tmp_path / "code", AWKWARD_VALUES, train=DUMPS_WHAT_IT_SEES)
    there, here = submit(load(spec)), run(spec, engine=engine)
    assert standin.job(there.name).wait() == "Completed", standin.job(there.name).text()
    allowed = documented_differences(engine)

    def seen(job, host):
        facts = json.loads((job.fetch(tmp_path / job.name)[0] / f"{host}.json").read_text())
        if engine == "docker":
            # The stand-in has no containers, so its /opt/ml and its meeting point are not the cloud's.
            facts = json.loads(re.sub(r'[^"]*/algo-\d(?=/)', "/opt/ml", json.dumps(facts)))
        whole = json.loads(facts["SM_TRAINING_ENV"])
        facts |= {f"SM_TRAINING_ENV.{key}": whole[key] for key in ("hyperparameters", "hosts", "current_host")}
        compared = (name for name in facts if name.startswith("SM_") or name in ("argv", "files", "STAGE"))
        return {name: facts[name] for name in compared if not re.fullmatch(allowed, name)}

    for host in ("algo-1", "algo-2"):
        assert seen(there, host) == seen(here, host)
    assert seen(there, "algo-2")["argv"][:4] == ["--title", "it's run 2 (50%)", "--code", "007"]
    assert {"SM_HPS", "SM_HOSTS", "SM_CHANNELS", "SM_USER_ARGS"} <= seen(there, "algo-2").keys()


# It knows nothing of launch. With fewer than three hosts it saves at step 5 and waits there; with three it finishes.
COUNTS_TO_TEN = textwrap.dedent("""
    import json, os, pathlib, sys, time
    hosts, saved = json.loads(os.environ["SM_HOSTS"]), pathlib.Path(sys.argv[2], "step")
    first = int(saved.read_text()) if saved.exists() else 0
    print(f"{len(hosts)} hosts start at {first}")
    if len(hosts) < 3:
        saved.write_text("5")
        while not saved.with_name("step.sagemaker-uploaded").exists():
            time.sleep(0.05)
        print("saved")
        time.sleep(600)
    pathlib.Path(os.environ["SM_MODEL_DIR"], "steps").write_text(str(list(range(first, 10))))
""")
SAVES = "hyperparameters: {checkpoints: '${checkpoint_dir}'}\n"


def test_a_job_stopped_on_2_hosts_is_resumed_on_3_by_someone_with_no_code(standin, tmp_path):
    (tmp_path / "code").mkdir()
    shutil.copy(REPOSITORY / "tests/support/trainer.py", tmp_path / "code")
    # Until it is resumed, it dawdles from step 4 on.
    options = {"epochs": 40, "during": "step.index > 3 and job.world_size == 2 and __import__('time').sleep(1)"}
    spec = {
        "entrypoint": "trainer.py",
        "argument_style": "none",
        "args": [json.dumps(options)],
        "resources": {"instance_count": 2},
        "scaling": {"global_batch": 24, "device_batch": 4, "base_lr": 0.1},
        "checkpoints": {"sync": "direct"},
    }
    first = submit(load(write_project(tmp_path / "code", json.dumps(spec))))
    standin.job(first.name).wait_for_line("took 4")
    first.stop()
    stopped = first.wait()
    assert stopped.status == "Stopped" and stopped.checkpoint_step >= 4, standin.job(first.name).text()

    shutil.rmtree(tmp_path / "code")
    teammate = {name: value for name, value in os.environ.items() if not name.startswith("LAUNCH_")}
    teammate["LAUNCH_HOME"] = str(tmp_path / "empty")
    status = launch_json("resume", first.name, "--set", "resources.instance_count=3", "--wait", env=teammate)
    assert (status["status"], status["instance_count"]) == ("Completed", 3)

    def steps(name):
        return sorted({int(step) for step in re.findall(r"took (\d+)", standin.job(name).text())})

    assert steps(status["name"])[0] == stopped.checkpoint_step
    assert steps(first.name) + steps(status["name"]) == list(range(80))


def test_a_job_that_loses_spot_capacity_on_2_hosts_finishes_on_3_from_its_checkpoint(standin, tmp_path):
    resources = "spot: true\nresources: {instance_count: 2, wait: 1s, fallback: [{instance_count: 3}]}"
    first = submitted(tmp_path / "code", SAVES + resources, train=COUNTS_TO_TEN)
    running = standin.job(first.name)
    running.wait_for_line("] saved", count=2)
    running.interrupt(sigterm=False)
    running.wait_for_line("2 hosts start at 5", count=2)
    standin.training.no_capacity(spot=True, instance_count=2)
    running.interrupt(sigterm=True)

    status = launch_json("wait", first.name, env=os.environ | {"LAUNCH_HOME": str(tmp_path / "another-machine")})
    assert (status["status"], status["instance_count"]) == ("Completed", 3)
    last = run_of(SageMakerJob(Account(), first.name)).wait()
    assert last.name == status["name"]
    assert (last.fetch(tmp_path / "out")[0] / "steps").read_text() == "[5, 6, 7, 8, 9]"
    assert (first.status().status, first.status().interruptions) == ("Stopped", 2)
