import signal
import subprocess
import time
import uuid
from dataclasses import replace
from types import SimpleNamespace

import pytest

from launcher.aws.account import Account
from launcher.contract.record import Project
from launcher.packaging.bundle import pack
from launcher.workflows.checkup import running
from launcher.workflows.checkup.design import design
from launcher.workflows.doctor import examine_live
from launcher.workflows.prepare import load
from tests.support.command import LAUNCH, child_process, launch, launch_json, write_project
from tests.support.standin.training import wait_until
from tests.support.wheels import wheel

SPEC = "entrypoint: train.py\nresources: {instance_count: 4, hourly_price: 3.6, keep_alive: 1h}\n"
NOT_RUN = "raise SystemExit('the script ran')"


def new_jobs(standin):
    return [standin.job(call.parameters["TrainingJobName"]) for call in standin.made("sagemaker:CreateTrainingJob")]


def live(tmp_path, *overrides):
    return examine_live(write_project(tmp_path, SPEC, train=NOT_RUN), overrides, Account(), lambda checkup: True)


def failed(examination):
    return {name: each for name, each in examination.findings.items() if each.state == "failed"}


@pytest.mark.job
def test_a_sound_account_passes_and_the_summary_names_nothing_of_it(standin, tmp_path):
    for key, body in (("large", b"x" * 99), ("part", b"x"), ("part2", b"xx")):
        standin.client("s3").put_object(Bucket=standin.bucket, Key=f"patients/{key}", Body=body)
    secret = uuid.uuid4().hex
    standin.client("secretsmanager").create_secret(Name=secret, SecretString="hunter22")
    (tmp_path / "mine-1.0-py3-none-any.whl").write_bytes(wheel("mine"))
    more = (
        "name: oncology\ninputs: {scans: 's3://${bucket}/patients/'}\nrequirements: [./mine-1.0-py3-none-any.whl]\n"
        f"secrets: {{HUB_TOKEN: '{secret}'}}\ncheckpoints: {{uri: 's3://${{bucket}}/runs/one'}}\n"
        "scaling: {global_batch: 12, device_batch: 3}\nenv: {BATCH: '${scaling.device_batch}'}\n"
    )
    report = launch_json("doctor", write_project(tmp_path, SPEC + more, train=NOT_RUN), "--live", "--yes")

    (job,) = new_jobs(standin)
    checks = {check["name"]: check for check in report["checks"] if check["name"].startswith("live ")}
    assert {check["state"] for check in checks.values()} == {"ok"}, f"{checks}\n{job.text()}"
    assert len(checks) == 10 and report["passed"]
    assert "among 2 ranks" in checks["live collectives"]["message"]
    assert "MB/s, by gloo over TCP, not EFA" in checks["live collectives"]["message"].replace("GB/s", "MB/s")
    assert checks["live stop"]["message"] == "SIGTERM reached all 2 ranks"

    assert job.status == "Stopped" and "the script ran" not in job.text()
    assert job.request["ResourceConfig"] == {"InstanceType": "ml.m5.xlarge", "InstanceCount": 2, "VolumeSizeInGB": 30}
    billed = job.request["StoppingCondition"]["MaxRuntimeInSeconds"] + 120
    assert report["live"]["worst_case"] == pytest.approx(2 * 3.6 * billed / 3600)
    assert job.request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3Uri"].endswith("/patients/part2")
    assert standin.keys("runs/") == []

    settled = report["live"]["assumptions"]
    assert [name for name, holds in settled.items() if not holds] == [
        "the driver runs the image's CUDA",
        "NCCL needs no host-name shim",
    ]
    private = ("oncology", "scans", "patients", "HUB_TOKEN", secret, standin.bucket, "123456789012", str(tmp_path))
    assert "live resume: ok" in report["live"]["summary"]
    assert not [word for word in private if word in report["live"]["summary"]]


@pytest.mark.job
def test_a_withheld_sigterm_fails_the_stop_alone(standin, tmp_path):
    standin.withhold("sigterm")
    standin.training.grace_seconds = 1
    alone = ("resources.instance_count=1", "distribution=none", "inputs.small=.")
    examination = live(tmp_path, *alone, "checkpoints.sync=direct")
    assert examination.findings["live inputs"].state == "unknown"
    assert "live secrets: ok, the spec has none" in examination.live.summary
    assert list(failed(examination)) == ["live stop"]
    assert "checkpoints.every" in examination.findings["live stop"].remedy
    assert examination.findings["live resume"].state == "ok"
    assert "a stop sends SIGTERM: DOES NOT HOLD" in examination.live.summary


@pytest.mark.job
def test_hosts_without_a_route_fail_the_collectives(standin, tmp_path):
    standin.withhold("route")
    examination = live(tmp_path, "env.LAUNCH_JOIN_SECONDS=1")
    assert list(failed(examination)) == ["live collectives"]
    assert "must allow all traffic from itself" in examination.findings["live collectives"].remedy
    assert examination.findings["live stop"].state == "unknown"


@pytest.mark.job
def test_a_bucket_that_the_role_cannot_write_fails_the_resume(standin, tmp_path):
    standin.withhold("write")
    examination = live(tmp_path, "resources.instance_count=1", "distribution=none")
    assert list(failed(examination)) == ["live s3", "live resume"]
    assert "s3:PutObject" in examination.findings["live resume"].remedy
    assert standin.bucket in examination.findings["live s3"].message
    assert standin.bucket not in examination.live.summary


@pytest.mark.job
def test_what_an_isolated_job_cannot_try_is_not_called_ok(standin, tmp_path):
    isolated = ("aws.network_isolation=true", "checkpoints.uri=s3://${bucket}/mine")
    wheels = ("inputs.wheels=.", "requirements=[mine]", "env.PIP_FIND_LINKS=${channel:wheels}")
    findings = live(tmp_path, "resources.instance_count=1", "distribution=none", *isolated, *wheels).findings
    assert findings["live resume"].state == "warning" and "checkpoints.uri" in findings["live resume"].message
    assert findings["live requirements"].state == "unknown" and "wheels" in findings["live requirements"].message


@pytest.mark.parametrize(
    ("listed", "env"),
    [
        ("mine", {"PIP_FIND_LINKS": "${channel:wheels}"}),
        ("--find-links ${SM_CHANNEL_WHEELS}\nmine", {}),
        ("--find-links ${DATA_WHEELS}\nmine", {"DATA_WHEELS": "${channel:wheels}"}),
    ],
)
def test_an_input_that_pip_reads_stays_whole(inert, tmp_path, listed, env):
    inert.client("s3").put_object(Bucket=inert.bucket, Key="files/README", Body=b"a")
    (tmp_path / "requirements.txt").write_text(listed)
    more = "requirements: requirements.txt\ninputs: {wheels: 's3://${bucket}/files/', data: 's3://${bucket}/files/'}\n"
    spec = write_project(tmp_path, f"{SPEC}{more}env: {env | {'DATA': '${channel:data}'}}")
    checkup = design(load(spec), Account())
    sent = checkup.plan.record.spec
    assert [each["uri"].partition("/files")[2] for each in sent["inputs"].values()] == ["/", "/README"]
    assert sent["env"].keys() == {"LAUNCH_JOIN_SECONDS", *env}


def test_a_stop_that_is_denied_says_what_may_be_billed(inert, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(running, "_is_ready", lambda *_: True)
    inert.deny("sagemaker:StopTrainingJob")
    assert "StopTrainingJob" in failed(live(tmp_path))["live start"].message
    assert "may be billed for its whole 15m" in caplog.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_doctor_leaves_no_job_running(inert, tmp_path, number):
    command = [*LAUNCH, "doctor", write_project(tmp_path, SPEC), "--live", "--yes"]
    with child_process(command, stderr=subprocess.PIPE, text=True) as doctor:
        wait_until(lambda: inert.made("sagemaker:CreateTrainingJob") or doctor.poll() is not None)
        doctor.send_signal(number)
        said = doctor.communicate()[1]
    assert doctor.returncode and "Stopped job-doctor-" in said, said
    assert new_jobs(inert)[0].wait() == "Stopped"


def test_a_doctor_that_loses_sight_of_its_job_stops_it(inert, tmp_path):
    inert.deny("logs:*")
    assert list(failed(live(tmp_path))) == ["live start"]
    assert new_jobs(inert)[0].wait() == "Stopped"


def test_a_silent_job_is_stopped_but_the_download_of_its_image_does_not_count(monkeypatch):
    monkeypatch.setattr(running, "_SILENT_SECONDS", 5)
    seconds, stopped_at = [0], []
    monkeypatch.setattr(
        running, "time", SimpleNamespace(monotonic=lambda: seconds[0], time=time.time, sleep=lambda _: None)
    )

    def describe():
        seconds[0] += 1
        message = "Downloading the training image" if seconds[0] <= 20 else "Training in progress."
        phases = [SimpleNamespace(name="Training", message=message, started=0)]
        return SimpleNamespace(status="InProgress", phase="Training", has_ended=False, summary="", phases=phases)

    job = SimpleNamespace(name="job", poll_seconds=0, describe=describe, lines=list)
    job.request_stop = lambda: stopped_at.append(seconds[0])
    assert not running._stop_when_ready(job, 1)
    assert stopped_at == [26]


def test_nothing_is_started_unasked_or_after_a_failed_check(inert, tmp_path):
    spec = write_project(tmp_path, SPEC)
    unasked = launch("doctor", spec, "--live", expect=2, stdin=subprocess.DEVNULL).stderr
    assert "2 x ml.m5.xlarge" in unasked and "at most 17m, which costs $2.04" in unasked and "--yes" in unasked
    assert examine_live(spec, [], Account(), lambda checkup: False).findings["live start"].state == "unknown"
    assert "role has failed" in live(tmp_path, "aws.role=absent").findings["live start"].message
    assert not inert.made("sagemaker:Create*") and not inert.made("s3:Put*")


def test_the_job_keeps_the_network_and_the_first_choice_and_copies_no_large_input(inert, tmp_path):
    inert.client("s3").put_object(Bucket=inert.bucket, Key="data/a", Body=b"a")
    inert.deny("s3:ListObjectsV2")
    spec = """entrypoint: train.py
framework: lightning
spot: true
notify: {sns: 'arn:aws:sns:us-east-1:123456789012:jobs'}
resources: {instance_type: ml.p5.48xlarge, instance_count: 16, fallback: [{spot: false}], max_run: 3d}
inputs: {train: {uri: 's3://${bucket}/data/', sharded: true}, small: .}
aws: {subnets: [subnet-1], security_groups: [sg-1]}
"""
    checkup = design(load(write_project(tmp_path, spec)), Account())
    request = checkup.plan.request
    assert (request["ResourceConfig"]["InstanceType"], checkup.plan.world_size) == ("ml.p5.48xlarge", 16)
    assert request["VpcConfig"] == {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}
    assert request["StoppingCondition"] == {"MaxRuntimeInSeconds": 900, "MaxWaitTimeInSeconds": 2700}
    modes = {each["ChannelName"]: each.get("InputMode") for each in request["InputDataConfig"]}
    assert modes == {"train": "FastFile", "launch-job": None, "launch-bundle": None}
    assert not checkup.plan.record.settings.notify and len(checkup.plan.record.choices) == 1


def test_the_live_job_runs_its_own_file_and_drops_the_project_with_the_requirements(inert, tmp_path, monkeypatch):
    def packed_as_a_package(spec):
        bundle = pack(spec)
        return replace(bundle, code=replace(bundle.code, module="pkg.train", import_root="src", project=Project()))

    monkeypatch.setattr("launcher.workflows.checkup.design.pack", packed_as_a_package)
    (tmp_path / "wheels").mkdir()
    more = "inputs: {wheels: ./wheels}\nenv: {PIP_FIND_LINKS: '${channel:wheels}'}\n"
    code = design(load(write_project(tmp_path, SPEC + more)), Account()).plan.record.code
    assert (code.module, code.import_root, code.installs_anything) == (None, "", False)
