import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import launcher
from launcher.aws.account import Account
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.errors import ServiceError, UsageError
from tests.support.cloud import PLAIN, resume, run_of, submitted
from tests.support.command import launch, write_project

pytestmark = pytest.mark.lengthy

THREE_CHOICES = """
spot: true
resources:
  instance_count: 2
  wait: 1s
  fallback: [{instance_count: 3, wait: 1s}, {instance_count: 4, spot: false}]
"""
CREATE = "sagemaker:CreateTrainingJob"


def finishing(standin, but=None):
    """An `on_change` that completes each job, except `but`, as soon as it trains."""

    def on_change(status):
        if status.phase == "Training" and status.name != but:
            standin.job(status.name).end()

    return on_change


def requests(standin):
    return [call.parameters for call in standin.made(CREATE)]


def counts(standin):
    return [request["ResourceConfig"]["InstanceCount"] for request in requests(standin)]


def elsewhere(job):
    return SageMakerJob(Account(), job.name)


def test_the_walk_keeps_one_prefix_and_one_global_batch_and_never_runs_two_jobs(inert, tmp_path):
    inert.training.no_capacity(spot=True)
    first = submitted(tmp_path, THREE_CHOICES + "scaling: {device_batch: 4}")
    last = run_of(first).wait(finishing(inert))
    assert last.status().status == "Completed"
    assert counts(inert) == [2, 3, 4]
    assert [each.get("EnableManagedSpotTraining", False) for each in requests(inert)] == [True, True, False]
    assert len({each["CheckpointConfig"]["S3Uri"] for each in requests(inert)}) == 1
    assert (last.record.run, last.record.settings.scaling["global_batch"]) == (first.name, 8)
    jobs = [inert.job(each["TrainingJobName"]) for each in requests(inert)]
    assert jobs[0].ended <= jobs[1].created and jobs[1].ended <= jobs[2].created

    assert run_of(elsewhere(first)).wait().name == last.name
    assert len(requests(inert)) == 3


def test_two_clients_that_walk_at_once_start_each_choice_once(inert, tmp_path):
    inert.training.no_capacity(spot=True, error=True)
    before = set(inert.training.jobs)
    first = submitted(tmp_path, THREE_CHOICES)
    with ThreadPoolExecutor(2) as pool:
        ends = set(pool.map(lambda job: run_of(job).wait(finishing(inert)).name, [first, elsewhere(first)]))
    assert len(ends) == 1
    assert len(set(inert.training.jobs) - before) == 3


def test_another_client_takes_over_from_one_that_died_after_stopping_the_job(inert, tmp_path):
    inert.training.no_capacity(instance_count=2)
    first = submitted(tmp_path, THREE_CHOICES)
    inert.expire(CREATE, times=2)
    with pytest.raises(ServiceError, match="expired"):
        run_of(first).wait()
    assert run_of(elsewhere(first)).wait(finishing(inert)).status().instance_count == 3


@pytest.mark.parametrize("ending", ["stop", "script", "time"])
def test_only_a_lack_of_capacity_moves_on(inert, tmp_path, ending):
    first = submitted(tmp_path, THREE_CHOICES, "resources.wait=1h")
    running = inert.job(first.name)
    running.wait_for_phase("Training")
    if ending == "script":
        running.end("Failed", "AlgorithmError: CapacityError is only a word in this message")
    else:
        running.stop("MaxWaitTimeExceeded" if ending == "time" else "Stopped")
    assert run_of(first).wait().name == first.name


def test_a_job_that_its_owner_stops_while_it_waits_stays_stopped(inert, tmp_path):
    inert.training.no_capacity(spot=True)
    first = submitted(tmp_path, THREE_CHOICES, "resources.wait=1h")
    first.stop()
    assert run_of(first).wait().name == first.name


def test_sagemakers_own_limit_on_waiting_moves_on(inert, tmp_path):
    inert.training.no_capacity(instance_count=2)
    first = submitted(tmp_path, THREE_CHOICES, "resources.wait=1h")
    inert.job(first.name).time_out("MaxWaitTimeExceeded")
    assert run_of(first).wait(finishing(inert)).status().instance_count == 3


@pytest.mark.parametrize(("waited", "hosts"), [(3600, 3), (3000, 2)])
def test_a_plain_stop_is_a_lack_of_capacity_only_once_the_pending_limit_has_passed(inert, tmp_path, waited, hosts):
    inert.training.no_capacity(instance_count=2)
    resources = "{instance_type: ml.g5.xlarge, instance_count: 2, wait: 1h, fallback: [{instance_count: 3}]}"
    first = submitted(tmp_path, f"resources: {resources}")
    inert.job(first.name).stop_after_waiting(waited)
    assert run_of(first).wait(finishing(inert)).status().instance_count == hosts


def test_the_first_jobs_name_stops_and_fetches_the_job_that_the_run_fell_back_to(inert, tmp_path):
    inert.training.no_capacity(spot=True, error=True)
    first, stopped = submitted(tmp_path, THREE_CHOICES), []

    def on_change(status):
        if status.phase == "Training" and not stopped:
            stopped.append(launcher.find_job(first.name).stop().name)
            assert stopped == [status.name]
            assert inert.job(status.name).wait() == "Stopped"

    last = run_of(first).wait(on_change)
    assert counts(inert) == [2, 3, 4] and stopped == [last.name]
    model = shutil.make_archive(tmp_path / "model", "gztar", tmp_path, "job.yaml")
    inert.client("s3").upload_file(model, inert.bucket, f"launch/jobs/{last.name}/output/model.tar.gz")
    assert (launcher.find_job(first.name).fetch(tmp_path / "out")[0] / "job.yaml").exists()


@pytest.mark.timeout(60)
def test_a_new_message_within_a_phase_is_told(inert, tmp_path):
    first, told = submitted(tmp_path), []
    running = inert.job(first.name)
    running.wait_for_phase("Training")

    def on_change(status):
        told.append(status.phases[-1].message)
        running.end() if "news" in told else running._enter("Training", "news")

    run_of(first).wait(on_change)
    assert told[1] == "news" and len(told) == 3


def test_the_wait_starts_again_after_an_interruption_and_the_budget_does_not(inert, tmp_path):
    first = submitted(tmp_path, THREE_CHOICES, "resources.hourly_price=10", "resources.max_cost=100")
    running = inert.job(first.name)
    running.wait_for_phase("Training")
    running.training_seconds = 10_000
    inert.training.no_capacity(spot=True)
    running.interrupt()
    run_of(first).wait(finishing(inert))
    spent = 10_000 * 0.3 * 2 * 10 / 3600
    limits = [each["StoppingCondition"]["MaxRuntimeInSeconds"] for each in requests(inert)]
    budgets = [(100, 2), (100 - spent, 3), (100 - spent, 4)]
    assert limits == pytest.approx([dollars / (hosts * 10) * 3600 - 120 for dollars, hosts in budgets], abs=3)


def test_a_choice_without_quota_is_passed_over(inert, tmp_path, caplog):
    inert.training.no_capacity(instance_count=2, error=True)
    first = submitted(tmp_path, THREE_CHOICES)
    inert.exceed_quota(limit=0, times=1)
    assert run_of(first).wait(finishing(inert)).status().instance_count == 4
    assert "Ask for more" in caplog.text


def test_a_choice_that_the_region_refuses_is_passed_over(inert, tmp_path, caplog):
    inert.training.no_capacity(instance_count=2, error=True)
    first = submitted(tmp_path, THREE_CHOICES)
    inert.fail(CREATE, "ValidationException", "not offered here", times=1)
    assert run_of(first).wait(finishing(inert)).status().instance_count == 4
    assert "not offered here" in caplog.text


def test_when_no_choice_has_capacity_the_last_job_is_the_outcome(inert, tmp_path, caplog):
    inert.training.no_capacity(error=True)
    assert run_of(submitted(tmp_path, THREE_CHOICES)).wait().status().failure_reason.startswith("CapacityError")
    assert counts(inert) == [2, 3, 4] and "no choice is left" in caplog.text


def test_an_old_job_is_not_walked_once_the_run_was_resumed(inert, tmp_path):
    inert.training.no_capacity(instance_count=2, error=True)
    first = submitted(tmp_path, THREE_CHOICES)
    inert.job(first.name).wait()
    resumed = resume(first, ["resources.instance_count=1"])
    inert.job(resumed.name).end()
    with pytest.raises(UsageError, match=f"gone on as {resumed.name}"):
        run_of(first).wait()


def test_plain_submit_says_when_the_list_needs_a_client(inert, tmp_path):
    spec = write_project(tmp_path, PLAIN + THREE_CHOICES)
    done = launch("submit", spec)
    assert f"launch wait {done.stdout.strip()}" in done.stderr
    on_demand = ["--set", "spot=false", "--set", "resources.fallback=[{instance_type: ml.c5.xlarge}]"]
    assert "launch wait" not in launch("submit", spec, *on_demand).stderr
