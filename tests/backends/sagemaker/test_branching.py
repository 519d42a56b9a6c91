"""`resume --step` and `resume --code` on SageMaker."""

import logging
import shlex
from dataclasses import replace

import pytest

from launcher.analysis.comparison import differences
from launcher.analysis.mending import resume_with_code
from launcher.aws.objects import Objects
from launcher.backends.sagemaker import branching, images
from launcher.backends.sagemaker.backend import SageMakerBackend
from launcher.contract.catalog import survey
from launcher.errors import LaunchError, SpecError, UsageError
from launcher.jobs.branching import kept_checkpoint
from launcher.workflows import resume as resuming
from launcher.workflows.prepare import load
from tests.support.cloud import PLAIN, run_of, submit, submitted
from tests.support.command import write_project
from tests.support.sealed import seal

CAPACITY = "CapacityError: Unable to provision requested ML compute capacity."


def resume(job, *overrides, **options):
    return resuming.resume(SageMakerBackend(job.account), job, overrides, **options)


def stored(inert, prefix):
    s3 = inert.client("s3")
    return {key: s3.get_object(Bucket=inert.bucket, Key=key)["Body"].read() for key in inert.keys(prefix)}


@pytest.fixture
def running(inert, tmp_path):
    job = submitted(tmp_path, "checkpoints: {uri: 's3://${bucket}/runs/a'}")
    for step in (5, 10):
        seal(job, step)
    return job


@pytest.mark.parametrize(("sync", "one_request"), [("managed", 100), ("direct", 3)])
def test_a_running_job_is_branched_into_a_prefix_of_its_own(inert, running, monkeypatch, sync, one_request):
    monkeypatch.setattr(branching, "ONE_REQUEST_BYTES", one_request)
    running.checkpoint_store().write("micro-batch.json", b"a note")
    before = stored(inert, "runs/")
    branch = resume(running, f"checkpoints.sync={sync}", "hyperparameters.lr=1", step=5)

    store, record = branch.checkpoint_store(), branch.record
    [found] = survey(store)
    assert store.uri.endswith(f"/launch/jobs/{branch.name}/checkpoints/") and "uri" not in record.spec["checkpoints"]
    assert (found.step, found.fault, found.manifest.run) == (5, None, branch.name)
    assert (store.read(f"{found.name}/deep/weights"), store.read("micro-batch.json")) == (b"step 5", b"a note")
    assert (record.run, record.parent, record.spec["hyperparameters"]) == (branch.name, None, {"lr": 1})
    assert stored(inert, "runs/") == before

    assert run_of(running).stop().name == running.name and not branch.describe().has_ended
    for job in (running, branch):
        inert.job(job.name).end("Stopped")
        later = resume(job)
        assert later.checkpoint_store().uri == job.checkpoint_store().uri
        assert later.status().branched_from == job.status().branched_from


def test_a_copy_asks_for_nothing_that_the_policy_or_a_foreign_source_would_refuse(inert, running, monkeypatch):
    resume(running, step=5)
    directives = {
        (call.headers["x-amz-tagging-directive"], call.headers["x-amz-object-annotation-directive"])
        for call in inert.calls
        if "x-amz-copy-source" in call.headers
    }
    assert directives == {("REPLACE", "EXCLUDE")}

    monkeypatch.setattr(branching, "ONE_REQUEST_BYTES", 3)
    monkeypatch.setattr(Objects, "owner", lambda *_: {"ExpectedBucketOwner": "123456789012"})
    inert.calls.clear()
    resume(running, step=5)
    of_source = [call for call in inert.made("s3:HeadObject") if "/runs/a/" in call.path]
    assert of_source and not any("x-amz-expected-bucket-owner" in call.headers for call in of_source)


@pytest.mark.parametrize("fault", ["pruned", "damaged", "no quota"])
def test_a_branch_that_fails_starts_no_job_and_leaves_no_copy(inert, running, monkeypatch, fault):
    store, chosen = running.checkpoint_store(), kept_checkpoint(running, 5)
    monkeypatch.setattr(resuming, "kept_checkpoint", lambda *_: chosen)
    if fault == "pruned":
        store.delete(f"{chosen.name}/deep/weights")
    elif fault == "damaged":
        store.write(f"{chosen.name}/deep/weights", b"step 6")
    else:
        inert.exceed_quota(0)
    jobs = set(inert.training.jobs)
    with pytest.raises(LaunchError, match=fault.split()[-1]):
        resume(running, f"checkpoints.uri=s3://{inert.bucket}/runs/b", step=5)
    assert set(inert.training.jobs) == jobs and not inert.keys("runs/b/")


@pytest.mark.parametrize(("prefix", "said"), [("runs/a", "overlaps"), ("runs/a/b", "overlaps"), ("full", "not empty")])
def test_a_branch_is_not_put_among_other_checkpoints(inert, running, prefix, said):
    inert.client("s3").put_object(Bucket=inert.bucket, Key="full/model.pt", Body=b"")
    inert.calls.clear()
    with pytest.raises(UsageError, match=said):
        resume(running, f"checkpoints.uri=s3://{inert.bucket}/{prefix}", step=5)
    assert not inert.made("s3:Put*") and not inert.made("s3:Delete*")


def test_new_code_is_shown_and_sent_and_other_keys_are_named(inert, tmp_path, caplog, monkeypatch):
    (tmp_path / "data.txt").write_text("1")
    keys = "inputs: {train: ../data.txt}\nenv: {OUT: 's3://${bucket}/x'}\nspot: true\n"
    keys += "resources: {fallback: [{spot: false}]}\n"
    write_project(tmp_path / "code", old="")
    first = submitted(tmp_path / "code", keys + "requirements: [timm]\nhyperparameters: {lr: 1, epochs: 2, gone: 1}")
    seal(first, 5)
    inert.job(first.name).end("Failed")
    keys += "requirements: [einops]\nhyperparameters: {lr: a b, epochs: 3}"
    spec = write_project(tmp_path / "elsewhere", PLAIN + keys, train="print()", new="")
    monkeypatch.setenv("LAUNCH_HOME", str(tmp_path / "a teammate's"))
    with caplog.at_level(logging.INFO, "launcher"):
        second = resume(first, "hyperparameters.epochs=4", code=spec)

    changes, record = second.status().code_changes, second.record
    assert (changes.added, changes.removed, changes.changed) == (["new.py"], ["old.py"], ["job.yaml", "train.py"])
    assert (changes.requirements_added, changes.requirements_removed) == (["einops"], ["timm"])
    assert changes.keys_not_taken == ["hyperparameters.lr", "hyperparameters.gone"]
    assert "removed: old.py" in caplog.text and "--set 'hyperparameters.lr=a b'  (the job's is 1)" in caplog.text
    assert record.spec["hyperparameters"] == {"lr": 1, "epochs": 4, "gone": 1} and record.run == first.name
    assert record.code.sha256 in second.channel_uri("launch-bundle") and inert.keys(
        f"launch/bundles/{record.code.sha256}"
    )

    inert.job(second.name).end("Failed", CAPACITY)
    fallen = run_of(second).backend.fall_back(second, second.describe())
    assert fallen.record.code == record.code and [each.first_step for each in fallen.status().code] == [1, 6]


def test_a_hydra_key_that_set_has_settled_is_not_named(inert, tmp_path):
    keys = "argument_style: hydra\nhyperparameters: {optimizer: adam, optimizer.lr: 1}"
    first = submitted(tmp_path / "code", keys)
    inert.job(first.name).end("Failed")
    spec = write_project(tmp_path / "code", PLAIN + keys, train="print()")
    second = resume(first, "hyperparameters.optimizer.lr=2", code=spec)
    assert second.record.spec["hyperparameters"] == {"optimizer": "adam", "optimizer.lr": 2}
    assert second.status().code_changes.keys_not_taken == []


def test_the_flags_in_the_warning_give_the_job_the_files_keys(inert, running, tmp_path, caplog):
    (tmp_path / "data.txt").write_text("1")
    weights = f"weights: '${{job:{running.name}.checkpoint}}'"
    keys = f"hyperparameters: {{gone: 1, tag: a, {weights}}}\ninputs: {{train: ../data.txt}}\nspot: {{max_wait: 2d}}\n"
    first = submitted(tmp_path / "code", keys + "notify: {sns: 'arn:aws:sns:us-east-1:123456789012:jobs'}")
    inert.job(first.name).end("Failed")
    seal(running, 15)
    spec = write_project(tmp_path / "code", f"{PLAIN}hyperparameters: {{tag: '1.10', {weights}}}\nenv: {{A: '[x'}}")
    second = resume(first, code=spec)
    inert.job(second.name).end("Failed")

    lines = [line.partition("  (")[0] for line in caplog.text.splitlines() if line.startswith("  --set")]
    third = resume(second, *(word for word in shlex.split(" ".join(lines)) if word != "--set"), code=spec)
    ours, fresh = third.record.spec, submit(load(spec)).record.spec
    assert ours == fresh and ours["hyperparameters"]["tag"] == "1.10"
    assert sum("checkpoint" in line and "=null" not in line for line in lines) == 1


def test_only_the_code_of_the_spec_must_be_valid_here(inert, tmp_path, caplog):
    write_project(tmp_path, other="")
    first = submitted(tmp_path, "inputs: {train: absent}", "inputs=null", f"entrypoint={tmp_path}/other.py")
    inert.job(first.name).end("Failed")
    spec = tmp_path / "job.yaml"
    assert resume_with_code(first.record).endswith(f"--code {spec} --set entrypoint={tmp_path}/other.py")
    second = resume(first, code=spec)
    assert second.record.code.entrypoint == "train.py" and "inputs.train: no such file" in caplog.text

    inert.job(second.name).end("Failed")
    spec.write_text(PLAIN + "requirments: [timm]")
    with pytest.raises(SpecError, match=r"job.yaml:3: requirments: unknown key"):
        resume(second, code=spec)


def test_an_image_with_the_code_in_it_is_baked_anew(inert, tmp_path, monkeypatch):
    registry = "123456789012.dkr.ecr.us-east-1.amazonaws.com/launch@sha256:"
    monkeypatch.setattr(images, "push_image", lambda account, spec, bundle: registry + bundle.code.sha256)
    first = submitted(tmp_path, build=True)
    inert.job(first.name).end("Failed")
    record = resume(first, code=write_project(tmp_path, PLAIN, train="print()")).record
    assert record.baked and record.image == registry + record.code.sha256 != first.record.image


def test_a_key_that_an_earlier_release_lacked_is_no_difference(inert, tmp_path):
    old, new, other = (submitted(tmp_path, "", f"resources.restarts={count}") for count in (0, 0, 2))
    resources = {key: value for key, value in old.record.spec["resources"].items() if key != "restarts"}
    old.record = replace(old.record, spec=old.record.spec | {"resources": resources})
    assert differences([old, new]) == {} and differences([old, other]) == {"resources.restarts": [0, 2]}


def test_an_unchanged_manifest_is_no_difference_for_new_code(inert, tmp_path):
    (tmp_path / "a.txt").write_text("a")
    (tmp_path / "list.json").write_text('[{"prefix": "./"}, "a.txt"]')
    first = submitted(tmp_path / "code", "inputs: {data: {uri: ../list.json, manifest: true}}")
    seal(first, 5)
    inert.job(first.name).end("Failed")
    assert resume(first, code=tmp_path / "code/job.yaml").status().code_changes.keys_not_taken == []
