import json
import signal
import subprocess
import threading
import time

import pytest

from launcher.aws.account import Account
from launcher.backends.local.folder import JobFolder
from launcher.backends.local.job import LocalJob, local_names
from launcher.backends.sagemaker.backend import SageMakerBackend
from launcher.errors import UsageError
from launcher.jobs.status import Status
from launcher.spec.model import JobSpec
from launcher.workflows.ranking import ranked
from launcher.workflows.search_space import SearchSpace, parse_grid
from launcher.workflows.sweep import Trial, other_sweeps, plan_trials, run_trials
from tests.support.cloud import PLAIN, run_of
from tests.support.command import LAUNCH, child_process, launch, launch_json, write_project
from tests.support.local_runs import here, launching, plain_project, printed, run, until

SCRIPT = """
    import json, os, time
    x = json.loads(os.environ["SM_HPS"])["x"]
    print("started", flush=True)
    while os.path.exists(os.environ["HOLD"]):
        time.sleep(0.05)
    print(f"loss={(x - 2) ** 2 / x}")
"""


def test_a_grid_splits_only_at_its_own_commas():
    points = parse_grid(["a=1, 2", "b=[8, 4],'x,y',it's"])
    assert (len(points), points[:3]) == (6, [{"a": "1", "b": b} for b in ("[8, 4]", "'x,y'", "it's")])
    for axes in (["a"], ["a=1,,2"], ["a=1", "a=2"], [f"k{n}=1,2" for n in range(60)]):
        with pytest.raises(UsageError):
            parse_grid(axes)


@pytest.mark.job
def test_a_local_sweep_goes_on_after_its_client_died_and_ranks_the_jobs(tmp_path):
    (hold := tmp_path / "hold").touch()
    spec = plain_project(tmp_path / "project", SCRIPT, f"env: {{HOLD: {hold}}}\nmetrics: {{loss: 'loss=(\\S+)'}}")
    command = ["sweep", spec, "--local", "--engine", "process", "--grid", "hyperparameters.x=1,0,2"]
    with launching(*command) as (_, first):
        printed(first, "started")
    until(lambda: first.describe().has_ended)
    hold.unlink()

    result = launch_json(*command, "--parallel", 2, expect=1)
    assert [(job["settings"]["hyperparameters.x"], job["status"]) for job in result["jobs"]] == [
        ("2", "Completed"),
        ("1", "Completed"),
        ("0", "Failed"),
    ]
    before = local_names()
    assert launch(*command, "--maximize", expect=1).stdout.splitlines()[1].split()[2:5] == ["1", "1", "Completed"]
    assert local_names() == before and len(before) == 4


@pytest.mark.job
def test_a_damaged_job_is_not_passed_over_for_an_older_one_and_a_finished_sweep_looks_nothing_up(tmp_path):
    prep = plain_project(tmp_path / "prep", "import os\nopen(os.environ['SM_MODEL_DIR'] + '/m', 'w')", "name: prep")
    _, newer = run(prep), run(prep)
    spec = plain_project(tmp_path / "project", "", "inputs: {start: '${job:prep.model}'}")
    command = ["sweep", spec, "--local", "--engine", "process", "--grid", "hyperparameters.x=1"]
    first = launch_json(*command)

    JobFolder(newer.name).state.write_text("{")
    assert "is damaged" in launch("local", spec, "--engine", "process", expect=1).stderr
    assert launch_json(*command) == first
    assert "cannot tell" in launch("logs", newer.name).stderr


@pytest.mark.job
def test_a_damaged_job_of_another_run_does_not_stop_a_sweep_of_its_name(tmp_path):
    spec = plain_project(tmp_path, "")
    JobFolder(run(spec).name).state.write_text("{")
    result = launch_json("sweep", spec, "--local", "--engine", "process", "--grid", "hyperparameters.x=1")
    assert [job["status"] for job in result["jobs"]] == ["Completed"]


def test_a_sweep_on_sagemaker_keeps_its_cap_and_starts_each_job_once_across_clients(inert, tmp_path):
    text = "name: grid\nresources: {hourly_price: 2, max_run: 58m}\ncheckpoints:\n  uri: s3://${bucket}/runs/\n"
    command = ["sweep", write_project(tmp_path, PLAIN + text), "--grid", "hyperparameters.x=1,2,3", "--parallel", "2"]

    def jobs():
        return [job for name, job in list(inert.training.jobs.items()) if name.startswith("grid-")]

    with child_process([*LAUNCH, *command], stderr=subprocess.PIPE, text=True) as client:
        assert client.stderr.readline() == "3 jobs, 2 at a time, worst-case cost: $6.00.\n"
        until(lambda: len(jobs()) == 2)
        client.kill()
    assert "still run" not in launch(*command, "--dry-run").stderr
    changed = launch(*command, "--dry-run", "--set", "env.A=b").stderr
    assert all(job.name in changed.partition("still run")[2] for job in jobs())
    with child_process(
        [*LAUNCH, *command, "--json"], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as client:
        until(lambda: "nothing new was started" in client.stderr.readline())
        assert len(jobs()) == 2
        (tmp_path / "train.py").write_text("edited while the sweep runs")
        jobs()[0].end()
        until(lambda: len(jobs()) == 3)
        for job in jobs():
            job.end()
        result = json.loads(client.communicate()[0])
    assert sorted(job["name"] for job in result["jobs"]) == sorted(job.name for job in jobs())
    assert len({job.request["CheckpointConfig"]["S3Uri"] for job in jobs()}) == 3
    assert sum("/bundles/" in call.path for call in inert.made("s3:PutObject")) == 1


def test_ctrl_c_leaves_a_sweeps_jobs_running_and_blames_no_trial(inert, tmp_path):
    spec = write_project(tmp_path, PLAIN + "name: left\n")
    with child_process(
        [*LAUNCH, "sweep", spec, "--grid", "hyperparameters.x=1,2,3,4,5,6", "--parallel", "6"],
        stderr=subprocess.PIPE,
        text=True,
    ) as client:
        until(lambda: any(name.startswith("left-") for name in list(inert.training.jobs)))
        client.send_signal(signal.SIGINT)
        said = client.stderr.read()
    assert client.returncode == 130 and "The same command picks the sweep up again." in said
    assert "Traceback" not in said and "Error" not in said
    assert {job.status for name, job in inert.training.jobs.items() if name.startswith("left-")} == {"InProgress"}


def test_a_ctrl_c_that_wakes_no_wait_still_ends_a_sweep(tmp_path):
    spec = write_project(tmp_path)
    trials = plan_trials(spec, SearchSpace(["hyperparameters.x=1"], (), None, 0), (), Account(), local=True)
    heard, gave_up = threading.Event(), threading.Event()

    class Busy:
        def pick_up(self, *_):
            time.sleep(0.5)
            signal.raise_signal(signal.SIGINT)  # in the trial's thread
            if not heard.wait(30):
                gave_up.set()
            raise UsageError("no job is wanted")

    with pytest.raises(KeyboardInterrupt):
        run_trials(trials, Busy(), 1, threading.Event())
    heard.set()
    assert not gave_up.is_set()


@pytest.mark.job
def test_one_bad_point_stops_the_sweep_before_any_job(tmp_path):
    done = launch("sweep", plain_project(tmp_path, ""), "--local", "--grid", "scaling.device_batch=1,zero", expect=2)
    assert "--grid: scaling.device_batch: must be a whole number" in done.stderr and local_names() == []


def test_a_misspelt_hyperparameter_in_the_grid_gets_a_warning(tmp_path):
    spec = plain_project(tmp_path, "", "hyperparameters: {dropout: 0, seed: 1, optimizer: {lr: 1}}")
    grid = [f"--grid=hyperparameters.{name}=1,2" for name in ("droput", "seed", "width", "optimizer.lr")]
    warnings = [
        line for line in launch("sweep", spec, "--local", "--dry-run", *grid).stderr.splitlines() if ":" in line
    ]
    assert warnings == ["warning: --grid: the spec has no hyperparameter droput. Did you mean dropout?"]


def test_a_warning_about_an_option_names_the_flag_that_gave_it(tmp_path):
    script = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--lr')\nparser.parse_args()"
    flags = ["--grid=hyperparameters.depth=1,2", "--random=hyperparameters.width=1..9", "--set=hyperparameters.seed=1"]
    said = launch("sweep", plain_project(tmp_path, script), "--local", "--dry-run", "--trials=1", *flags).stderr
    for flag in flags:
        assert "warning: {}: {}: the script has no such option".format(*flag.split("=")) in said


@pytest.mark.job
def test_a_local_sweep_runs_the_code_that_it_began_with(tmp_path):
    script = f"print('loss=1')\nopen({str(tmp_path / 'train.py')!r}, 'w').write('print(\"loss=2\")')"
    spec = plain_project(tmp_path, script, "metrics: {loss: 'loss=(.)'}")
    result = launch_json("sweep", spec, "--local", "--engine", "process", "--grid", "env.X=a,b")
    assert [job["metrics"] for job in result["jobs"]] == [{"loss": 1}, {"loss": 1}]


@pytest.mark.parametrize(
    ("names", "metric", "best"),
    [
        ("epoch loss val_loss", "val_loss", 1),
        ("loss train_accuracy val_accuracy", "val_accuracy", 2),
        ("train_acc val_loss", "val_loss", 1),
        ("accuracy test_loss lr", "accuracy", 2),
        ("epoch grad_accum eval_wer", "eval_wer", 1),
        ("Loss box_ap box_ap50", "box_ap", 2),
    ],
)
def test_the_default_ranking_prefers_held_out_scores_and_knows_their_direction(names, metric, best):
    assert default_ranking(names) == (metric, best)


@pytest.mark.parametrize(
    ("framework", "names", "metric", "best"),
    [
        ("transformers", "epoch eval_loss eval_runtime loss mean_token_accuracy train_loss", "eval_loss", 1),
        ("transformers", "eval_f1 eval_loss eval_rewards/chosen loss", "eval_f1", 2),
        ("transformers", "kl loss reward reward_std train_loss", "reward", 2),
        ("lightning", "epoch lr-AdamW train/acc train/loss_step val/loss", "val/loss", 1),
    ],
)
def test_the_default_ranking_knows_a_frameworks_names(framework, names, metric, best):
    assert default_ranking(names, framework) == (metric, best)


def default_ranking(names, framework=None):
    spec = JobSpec(entrypoint="train.py", framework=framework)
    statuses = [Status("job", "local", "Completed", metrics=dict.fromkeys(names.split(), value)) for value in (1, 2)]
    chosen, order = ranked([Trial({}, spec, None, "", None, status) for status in statuses], None, None)
    return chosen, order[0].status.metrics[chosen]


@pytest.mark.job
def test_a_local_sweep_ranks_by_an_evaluation_that_is_far_from_the_end_of_the_log(tmp_path):
    script = """
        import os
        print(f"metrics: step=1 val_accuracy={os.environ['X']}")
        print(f"metrics: step=2 train_loss={os.environ['X']}\\n" * 10_001)
    """
    result = launch_json(
        "sweep", plain_project(tmp_path, script), "--local", "--engine", "process", "--grid", "env.X=1,2"
    )
    assert (result["metric"], result["jobs"][0]["settings"]) == ("val_accuracy", {"env.X": "2"})


def trials_of(folder, values, spec=""):
    return plan_trials(
        write_project(folder, PLAIN + spec), SearchSpace([f"env.X={values}"]), (), Account(), local=False
    )


def started(trial):
    return SageMakerBackend(Account()).start(trial.spec, trial.bundle, trial.key)


def swept(trials):
    return run_trials(trials, SageMakerBackend(Account()), 1, threading.Event())


def test_a_trial_on_sagemaker_has_the_metrics_and_the_cost_of_its_whole_run(inert, tmp_path):
    spec = "spot: true\nresources: {hourly_price: 3600, wait: 0.1s, fallback: [{spot: false}]}"
    [trial] = trials_of(tmp_path, "1", spec)
    first = inert.job(started(trial).name)
    first.wait_for_phase("Training")
    first.training_seconds = 1000
    for line in ["metrics: step=1 val_accuracy=0.5", *["metrics: step=2 train_loss=1"] * 10_001]:
        inert.logs.write(f"{first.name}/algo-1-1700000000", line)
    inert.training.no_capacity(spot=True)
    first.interrupt()

    def finish(status):
        if status.phase == "Training":
            assert other_sweeps([trial], Account()) == []
            inert.job(status.name).end()

    last = run_of(started(trial)).wait(finish)
    [result] = swept([trial])
    assert result.status.metrics == {"val_accuracy": 0.5, "train_loss": 1}
    assert result.status.cost == pytest.approx(first.describe()["BillableTimeInSeconds"] + last.status().cost)


def test_a_log_that_cannot_be_read_is_the_trials_error_and_the_others_go_on(inert, tmp_path, caplog):
    trials = trials_of(tmp_path, "1,2")
    for trial in trials:
        inert.job(started(trial).name).end()
    inert.throttle("logs:*", times=10)
    results = swept(trials)
    assert [(each.status.status, bool(each.error)) for each in results] == [("Completed", True), ("Completed", False)]
    assert f"{trials[0].name}: AWS kept throttling" in caplog.text


def test_any_error_in_a_worker_is_said_and_ends_the_sweep(inert, tmp_path, caplog):
    inert.reply("sagemaker:DescribeTrainingJob", {})
    results = swept(trials_of(tmp_path, "1,2"))
    assert [type(each.error) for each in results] == [KeyError, type(None)]
    assert f"{results[0].name}: KeyError" in caplog.text


def test_a_sweep_says_when_it_cannot_look_for_earlier_ones(inert, tmp_path, caplog):
    inert.throttle("sagemaker:ListTrainingJobs", times=None)
    assert other_sweeps(trials_of(tmp_path, "1"), Account()) == []
    assert "cannot tell whether an earlier sweep" in caplog.text


@pytest.mark.job
def test_a_local_sweep_does_not_resume_a_job_that_is_stopped_while_it_waits_for_it(tmp_path, monkeypatch):
    script = f"import os, time\nprint('ready', flush=True)\nos.path.exists({str(tmp_path / 'go')!r}) or time.sleep(999)"
    spec = plain_project(tmp_path / "project", script)
    [trial] = plan_trials(spec, SearchSpace(["env.X=1"]), (), Account(), local=True)
    with launching("sweep", spec, "--local", "--engine", "process", "--grid", "env.X=1") as (_, job):
        printed(job, "ready")
        (tmp_path / "go").touch()
        wait = LocalJob.wait
        monkeypatch.setattr(LocalJob, "wait", lambda self: job.stop() and wait(self))
        [result] = run_trials([trial], here(), 1, threading.Event())
    assert (result.status.status, local_names()) == ("Stopped", [job.name])
