import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from launcher.contract.layout import Layout
from launcher.packaging.bundle import pack
from launcher.runtime.frameworks.trackers.slots import next_slot, note_training
from launcher.runtime.job_record import job_record
from launcher.workflows.prepare import load
from tests.support.command import write_project
from tests.support.local_runs import here


@pytest.fixture
def plan(tmp_path):
    spec = load(write_project(tmp_path / "code", "entrypoint: train.py\nframework: transformers\n"), [], local=True)
    runner = here().runner(spec, pack(spec).code)
    return lambda *overrides, **options: runner.plan(overrides, **options).record


@pytest.fixture
def attempt(tmp_path_factory, monkeypatch):
    """Begins one, on a fresh disk, and returns the key of its first tracker run."""

    def begin(record, **env):
        layout = Layout(tmp_path_factory.mktemp("attempt"))
        layout.record.parent.mkdir(parents=True)
        layout.record.write_text(record.to_json())
        folders = dict.fromkeys(("SAGEMAKER_BASE_DIR", "LAUNCH_SIGNAL_DIR"), str(layout.root))
        for name, value in {**folders, "TRAINING_JOB_NAME": record.name, "RANK": "0", **env}.items():
            monkeypatch.setenv(name, value)
        job_record.cache_clear()
        return next_key()

    yield begin
    job_record.cache_clear()


def next_key():
    with next_slot("tracker") as slot:
        return slot and slot.key


def test_the_jobs_of_a_run_share_their_keys_and_no_other_run_has_them(plan, attempt):
    first = plan(name="same")

    def resumed(record):
        return plan(parent=SimpleNamespace(record=record, position=lambda: None))

    assert attempt(first) == attempt(first) == attempt(resumed(resumed(first)))

    def on_sagemaker(bucket, name="same"):
        checkpoints = replace(first.settings.checkpoints, uri=f"s3://{bucket}/")
        return replace(first, name=name, run=name, nonce="", settings=replace(first.settings, checkpoints=checkpoints))

    keys = [
        *map(attempt, (first, plan(name="same"), on_sagemaker("a"), on_sagemaker("b"), on_sagemaker("a", "other"))),
        *(attempt(first, TRAINING_JOB_NAME=trial) for trial in ("tuner-001", "tuner-002")),
        attempt(first, RANK="1"),
    ]
    assert len(set(keys)) == len(keys)


def test_runs_are_matched_in_order_until_training_begins(plan, attempt):
    record = plan()
    keys = [attempt(record), next_key()]
    assert [attempt(record), next_key()] == keys and keys[0] != keys[1]
    note_training()
    assert next_key() is None


def test_a_start_that_failed_does_not_count(plan, attempt):
    record = plan()
    _, second = attempt(record), next_key()
    attempt(record)
    with pytest.raises(ConnectionError), next_slot("tracker"):
        raise ConnectionError
    assert next_key() == second


def test_a_script_without_a_tracker_loads_none_and_may_have_a_folder_named_wandb(tmp_path):
    (tmp_path / "wandb").mkdir()
    script = """
import importlib.util, sys
from launcher.runtime.frameworks import imports
imports.install("transformers")
sys.path = ["."]
assert importlib.util.find_spec("wandb").origin is None
print([name for name in sys.modules if "mlflow" in name or "wandb" in name])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[]\n"
