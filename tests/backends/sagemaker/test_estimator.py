"""The SDK's own estimator is the oracle here. docs/reference/sdk.md lists the differences that these tests allow."""

import json
import sys

import pytest

import launcher
from launcher.aws.account import Account
from launcher.backends.sagemaker.backend import SageMakerBackend
from launcher.contract.layout import HIDDEN_CHANNELS, RECORD_CHANNEL
from launcher.contract.storage import split_s3
from launcher.errors import SpecError, UsageError
from launcher.workflows.find import find_run
from launcher.workflows.prepare import load
from launcher.workflows.start import dry_run
from tests.support.cloud import PLAIN, submitted
from tests.support.command import REPOSITORY, launch, write_project

pytestmark = pytest.mark.lengthy

HYPERPARAMETERS = {"epochs": 3, "amp": True, "cap": None, "widths": [8, 4], "opt": {"m": 0.9}, "note": "it's 1.10"}
TORCHRUN = {"torch_distributed": {"enabled": True}}
P4D = {"instance_type": "ml.p4d.24xlarge", "instance_count": 2}
# Each case is a spec's keys, and the arguments that a user of the SDK would write for the same job.
CASES = {
    "plain": ({"distribution": "none"}, {}),
    "torchrun": ({"resources": P4D}, {**P4D, "distribution": TORCHRUN}),
    "toolkit": ({"resources": P4D, "supervisor": "toolkit"}, {**P4D, "distribution": TORCHRUN}),
    "smddp": (
        {"resources": P4D, "distribution": "smddp", "image": {"pytorch": "2.2"}},
        {
            **P4D,
            "framework_version": "2.2.0",
            "py_version": "py310",
            "distribution": {"smdistributed": {"dataparallel": {"enabled": True}}},
        },
    ),
    **{
        name: (
            {"resources": P4D, "distribution": "smp", "image": {"pytorch": "2.4"}, "model_parallel": parameters},
            {
                **P4D,
                "framework_version": "2.4.1",
                "py_version": "py311",
                "distribution": {
                    **TORCHRUN,
                    "smdistributed": {"modelparallel": {"enabled": True, "parameters": parameters}},
                },
            },
        )
        for name, parameters in {"smp": {"hybrid_shard_degree": 8}, "smp without parameters": {}}.items()
    },
    "spot in a vpc": (
        {
            "distribution": "none",
            "spot": {"max_wait": "2h"},
            "resources": {"max_run": "1h", "volume_gb": 50},
            "env": {"A": "b"},
            "metrics": {"loss": r"loss=(\S+)"},
            "aws": {"tags": {"k": "v"}, "subnets": ["subnet-1"], "security_groups": ["sg-1"], "kms_key": "alias/k"},
        },
        {
            "use_spot_instances": True,
            "max_wait": 7200,
            "max_run": 3600,
            "volume_size": 50,
            "environment": {"A": "b"},
            "metric_definitions": [{"Name": "loss", "Regex": r"loss=(\S+)"}],
            "tags": [{"Key": "k", "Value": "v"}],
            "subnets": ["subnet-1"],
            "security_group_ids": ["sg-1"],
            "output_kms_key": "alias/k",
            "volume_kms_key": "alias/k",
        },
    ),
}


@pytest.fixture(scope="module")
def account(module_standin):
    """Shared, like the session, because each takes a second to load its service models."""
    return Account()


@pytest.fixture(scope="module")
def session(account):
    from launcher.backends.sagemaker.sdk.arguments import plain_session

    return plain_session(account)


@pytest.fixture
def project(standin, tmp_path):
    standin.client("s3").put_object(Bucket=standin.bucket, Key="train/a", Body=b"a")
    return write_project(tmp_path, "entrypoint: train.py\ninputs: {train: 's3://${bucket}/train/'}\n")


def channel_names(request):
    return [channel["ChannelName"] for channel in request["InputDataConfig"]]


def without_documented_differences(request):
    request = json.loads(json.dumps(request))
    request["InputDataConfig"] = [
        each for each in request["InputDataConfig"] if each["ChannelName"] not in HIDDEN_CHANNELS
    ]
    places = {
        "ContainerEntrypoint": request["AlgorithmSpecification"],
        "sagemaker_submit_directory": request["HyperParameters"],
        **dict.fromkeys(("CheckpointConfig", "DebugHookConfig", "ProfilerConfig"), request),
    }
    for name, place in places.items():
        assert f"`{name}`" in (REPOSITORY / "docs/reference/sdk.md").read_text()
        place.pop(name, None)
    return request


@pytest.mark.parametrize("case", CASES)
def test_the_request_is_the_sdks_apart_from_the_documented_list(inert, account, session, project, case):
    from sagemaker.inputs import TrainingInput
    from sagemaker.pytorch import PyTorch

    from launcher.backends.sagemaker.sdk.arguments import channels, estimator_for

    keys, arguments = CASES[case]
    data = f"s3://{inert.bucket}/train/"
    inputs = {"train": data, "shards": {"uri": data, "mode": "FastFile", "sharded": True}}
    common = {"entrypoint": "train.py", "image": {"pytorch": "2.8"}, "hyperparameters": HYPERPARAMETERS}
    project.write_text(json.dumps({**common, "inputs": inputs, **keys}))
    ours = dry_run(SageMakerBackend(account), load(project))[0]
    inert.client("s3").put_object(Bucket=inert.bucket, Key=split_s3(ours.record_uri)[1], Body=b"")
    inert.client("s3").put_object(Bucket=inert.bucket, Key=split_s3(ours.record.bundle_uri)[1], Body=b"")

    defaults = {
        "instance_type": "ml.m5.xlarge",
        "instance_count": 1,
        "framework_version": "2.8.0",
        "py_version": "py312",
    }
    PyTorch(
        "train.py",
        source_dir=str(project.parent),
        role=inert.role,
        output_path=f"s3://{inert.bucket}/launch/jobs",
        hyperparameters=dict(HYPERPARAMETERS),
        sagemaker_session=session,
        **defaults | arguments,
    ).fit(
        {"train": data, "shards": TrainingInput(data, distribution="ShardedByS3Key", input_mode="FastFile")},
        job_name=ours.name,
        wait=False,
    )
    assert without_documented_differences(ours.request) == without_documented_differences(inert.job(ours.name).request)

    estimator = estimator_for(PyTorch, load(project), ours, session)
    through_sdk = f"{ours.name}-2"
    estimator.fit(channels(ours), job_name=through_sdk, wait=False)
    assert json.loads(json.dumps(inert.job(through_sdk).request).replace(through_sdk, ours.name)) == ours.request


@pytest.mark.job
def test_submit_sdk_prints_the_name_alone_and_the_job_runs(standin, tmp_path):
    spec = write_project(tmp_path, PLAIN + "args: [--fast]\n", train="import sys; print('argv', sys.argv[1:])")
    name = launch("submit", spec, "--sdk").stdout.removesuffix("\n")
    assert standin.job(name).wait() == "Completed"
    assert "argv ['--fast']" in standin.job(name).text()


def test_aws_refusals_through_the_sdk_are_launchs_own_errors(inert, account, tmp_path):
    inert.exceed_quota(limit=0)
    with pytest.raises(launcher.LaunchError, match="Service Quotas"):
        submitted(tmp_path, account=account, sdk=True)


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("resources.fallback=[{instance_type: ml.m5.2xlarge}]", "resources.fallback"),
        ("resources.fallback=[{spot: true}]", "resources.fallback"),
        ("aws.request.ExperimentConfig.RunName=one", "aws.request.ExperimentConfig"),
    ],
)
def test_what_an_estimator_cannot_send_is_refused(standin, session, project, override, key):
    with pytest.raises(SpecError) as refused:
        launcher.to_estimator(project, [override], session=session)
    assert [problem.key for problem in refused.value.problems] == [key]


def test_the_estimator_sends_a_manifest_and_plain_output(inert, account, tmp_path):
    (tmp_path / "row").write_text("1")
    (tmp_path / "list.json").write_text('[{"prefix": "."}, "row"]')
    spec = "compress_output: false\ninputs: {data: {uri: list.json, manifest: true}}"
    request = inert.job(submitted(tmp_path, spec, account=account, sdk=True).name).request
    assert request["OutputDataConfig"]["CompressionType"] == "NONE"
    assert request["InputDataConfig"][0]["DataSource"]["S3DataSource"]["S3DataType"] == "ManifestFile"


def test_without_the_sdk_the_error_names_the_extra(project, monkeypatch):
    monkeypatch.delitem(sys.modules, "launcher.backends.sagemaker.sdk", raising=False)
    monkeypatch.setitem(sys.modules, "sagemaker.pytorch", None)
    with pytest.raises(UsageError, match="extra `sdk`"):
        launcher.to_estimator(project)


def test_without_the_sdk_submit_uploads_nothing(inert, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "launcher.backends.sagemaker.sdk", raising=False)
    monkeypatch.setitem(sys.modules, "sagemaker.pytorch", None)
    with pytest.raises(UsageError, match="extra `sdk`"):
        submitted(tmp_path, sdk=True)
    assert not inert.made("s3:Put*")


@pytest.mark.job
def test_each_fit_is_a_job_of_its_own_with_the_estimators_changes(standin, project):
    from sagemaker.pytorch import PyTorch

    (project.parent / "train.py").write_text("import sys; print('argv', sys.argv[1:])")
    estimator = launcher.to_estimator(project, ["distribution=none", "hyperparameters.lr=0.1"])
    assert isinstance(estimator, PyTorch) and list(estimator.inputs) == ["train"]
    assert not standin.made("s3:Put*")
    (project.parent / "train.py").write_text("raise SystemExit('an edit after to_estimator')")

    estimator.fit(wait=False)
    estimator.set_hyperparameters(lr=0.2)
    estimator.fit({"more": f"s3://{standin.bucket}/train/"}, wait=False)
    first, second = (standin.job(job.name) for job in estimator.jobs)
    assert (first.wait(), second.wait()) == ("Completed", "Completed")
    assert "argv ['--lr', '0.1']" in first.text() and "argv ['--lr', '0.2']" in second.text()
    assert {"train", "more"} < set(channel_names(second.request))
    assert first.request["CheckpointConfig"] != second.request["CheckpointConfig"]
    assert find_run("last", Account()).job.record.name == second.name


@pytest.mark.parametrize("pytorch", ["2.8", "2.14"])
def test_the_sdk_attaches_to_a_job_that_launch_submitted(inert, account, session, tmp_path, pytorch):
    from sagemaker.pytorch import PyTorch

    keys = f"image: {{pytorch: '{pytorch}'}}\nhyperparameters: {json.dumps(HYPERPARAMETERS)}\n"
    name = submitted(tmp_path, keys, account=account).name
    inert.job(name).end()
    attached = PyTorch.attach(name, session)
    assert attached.entry_point == "train.py"
    assert attached.model_data == f"s3://{inert.bucket}/launch/jobs/{name}/output/model.tar.gz"
    assert {key: json.loads(attached.hyperparameters()[key]) for key in HYPERPARAMETERS} == HYPERPARAMETERS


def tuning_definition(standin, estimator):
    from sagemaker.tuner import ContinuousParameter, HyperparameterTuner

    operation = "sagemaker:CreateHyperParameterTuningJob"
    standin.reply(operation, {"HyperParameterTuningJobArn": "arn"})
    ranges = {"lr": ContinuousParameter(0.1, 1)}
    HyperparameterTuner(estimator, "loss", ranges, estimator.metric_definitions).fit(estimator.inputs, wait=False)
    return standin.made(operation)[0].parameters["TrainingJobDefinition"]


@pytest.mark.job
def test_a_tuners_trial_runs_under_our_supervisor_though_it_has_no_entrypoint(standin, session, project):
    (project.parent / "train.py").write_text("import sys; print('argv', sys.argv[1:])")
    overrides = ["distribution=none", "hyperparameters.lr=0.1", "args=['${channel:train}']", r"metrics.loss=loss=(\S+)"]
    estimator = launcher.to_estimator(project, overrides, session=session)
    definition = tuning_definition(standin, estimator)
    assert channel_names(definition) == ["train", RECORD_CHANNEL]
    assert "CheckpointConfig" not in definition

    trial = standin.job(start_trial(standin, definition, "0.25"))
    assert trial.wait() == "Completed", trial.text()
    assert "[rank 0] argv ['--lr', '0.25', '" in trial.text() and "input/data/train']" in trial.text()

    standin.training.run_jobs = False
    estimator.fit(wait=False)
    request = standin.job(estimator.latest_training_job.name).request
    assert request["HyperParameters"]["sagemaker_program"] == '"train.py"'
    assert "ContainerEntrypoint" in request["AlgorithmSpecification"] and "CheckpointConfig" in request


def test_trials_may_not_share_a_checkpoint_prefix(standin, session, project):
    overrides = ["checkpoints.uri=s3://${bucket}/one/", r"metrics.loss=loss=(\S+)"]
    with pytest.raises(SpecError, match=r"checkpoints\.uri"):
        tuning_definition(standin, launcher.to_estimator(project, overrides, session=session))


def test_each_execution_of_a_pipeline_gets_its_own_checkpoints(standin, session, project):
    from sagemaker.workflow.parameters import ParameterInteger
    from sagemaker.workflow.pipeline import Pipeline
    from sagemaker.workflow.pipeline_context import PipelineSession
    from sagemaker.workflow.steps import TrainingStep

    session = PipelineSession(session.boto_session, default_bucket=standin.bucket)
    estimator = launcher.to_estimator(project, session=session)
    estimator.instance_count = hosts = ParameterInteger("hosts", 2)
    with pytest.warns(UserWarning, match="PipelineSession"):
        step = TrainingStep("train", step_args=estimator.fit())
    pipeline = Pipeline("nightly", [hosts], steps=[step], sagemaker_session=session)
    request = json.loads(pipeline.definition())["Steps"][0]["Arguments"]

    assert not standin.made("sagemaker:Create*")
    assert request["ResourceConfig"]["InstanceCount"] == {"Get": "Parameters.hosts"}
    assert {"Get": "Execution.PipelineExecutionId"} in request["CheckpointConfig"]["S3Uri"]["Std:Join"]["Values"]
    assert "ContainerEntrypoint" in request["AlgorithmSpecification"]
    stored = {f"s3://{standin.bucket}/{key}" for key in standin.keys("launch/")}
    assert {each["DataSource"]["S3DataSource"]["S3Uri"] for each in request["InputDataConfig"][1:]} == stored


def resumed(standin, name, *options):
    standin.job(name).end("Stopped")
    done = launch("resume", name, *options)
    return standin.job(done.stdout.strip()), done.stderr


def test_a_resume_keeps_what_was_changed_on_the_estimator_or_says_so(inert, session, project):
    estimator = launcher.to_estimator(project, ["hyperparameters={lr: 0.1, out: '${model_dir}'}"], session=session)
    estimator.set_hyperparameters(lr=0.2)
    estimator.checkpoint_s3_uri = f"s3://{inert.bucket}/mine"
    estimator.fit({"more": f"s3://{inert.bucket}/train/"}, wait=False)

    job, said = resumed(inert, estimator.latest_training_job.name)
    assert (job.request["HyperParameters"]["lr"], job.request["HyperParameters"]["out"]) == ("0.2", '"${model_dir}"')
    assert job.request["CheckpointConfig"]["S3Uri"] == f"s3://{inert.bucket}/mine/"
    assert f"--set inputs.more=s3://{inert.bucket}/train/" in said and "inputs.train" not in said


def test_a_resume_keeps_an_input_of_fit_that_a_text_names_and_no_variable_that_was_removed(inert, session, project):
    estimator = launcher.to_estimator(project, ["env={A: a}"], session=session)
    estimator.set_hyperparameters(val="${channel:more}", slip="${channel:none}")
    estimator.environment = {"B": "b"}
    estimator.fit({"more": (uri := f"s3://{inert.bucket}/train/")}, wait=False)
    launch("status", estimator.latest_training_job.name)

    job, said = resumed(inert, estimator.latest_training_job.name)
    sources = {each["ChannelName"]: each["DataSource"]["S3DataSource"] for each in job.request["InputDataConfig"]}
    assert sources["more"]["S3Uri"] == uri and "inputs.more" not in said
    assert (job.request["HyperParameters"]["val"], job.request["Environment"]) == ('"${channel:more}"', {"B": "b"})


def start_trial(standin, definition, lr):
    """What SageMaker makes of a tuner's definition."""
    request = dict(definition)
    standin.client("sagemaker").create_training_job(
        TrainingJobName=(name := f"trial-{lr.replace('.', '')}-{standin.bucket}"),
        HyperParameters=request.pop("StaticHyperParameters") | {"lr": lr, "_tuning_objective_metric": "loss"},
        ResourceConfig=request.pop("HyperParameterTuningResourceConfig"),
        **request,
    )
    return name


def test_each_trial_resumes_with_its_tuned_values_and_a_prefix_of_its_own(inert, session, project):
    overrides = ["hyperparameters.lr=0.1", r"metrics.loss=loss=(\S+)"]
    definition = tuning_definition(inert, launcher.to_estimator(project, overrides, session=session))
    prefixes = set()
    for lr in ("0.25", "0.5"):
        request = resumed(inert, start_trial(inert, definition, lr))[0].request
        assert request["HyperParameters"]["lr"] == lr and "_tuning_objective_metric" not in request["HyperParameters"]
        prefixes.add(request["CheckpointConfig"]["S3Uri"])
    assert len(prefixes) == 2


COUNTS_ITS_STARTS = """
import os, pathlib
model = pathlib.Path(os.environ["SM_MODEL_DIR"])
saved = model.parent / "checkpoints/starts"
starts = int(saved.read_text()) + 1 if saved.exists() else 1
print("start", starts, "finds", sorted(os.listdir(model)))
saved.write_text(str(starts))
(model / os.environ["TRAINING_JOB_NAME"]).write_text("weights")
"""


LOOPS = """
import torch
from launcher import runtime
job = runtime.init()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in job.loop(torch.ones(8, 1), state={"model": model, "optimizer": optimizer}, epochs=1):
    print("trains a step")
    for batch in step:
        step.backward(model(batch).sum())
    optimizer.step()
    optimizer.zero_grad()
"""


def pipeline_of(standin, session, project, script, *overrides, prefix=None):
    """Gives a function that runs the training step as a job of an execution."""
    from sagemaker.workflow.pipeline import Pipeline
    from sagemaker.workflow.pipeline_context import PipelineSession
    from sagemaker.workflow.steps import TrainingStep

    (project.parent / "train.py").write_text(script)
    session = PipelineSession(session.boto_session, default_bucket=standin.bucket)
    estimator = launcher.to_estimator(project, ["distribution=none", *overrides], session=session)
    estimator.checkpoint_s3_uri = prefix or estimator.checkpoint_s3_uri
    with pytest.warns(UserWarning, match="PipelineSession"):
        step = TrainingStep("train", estimator.fit())
    definition = Pipeline("nightly", steps=[step], sagemaker_session=session).definition()

    def execute(execution, attempt=1):
        def evaluate(node):
            if "Std:Join" in node:
                return node["Std:Join"]["On"].join(node["Std:Join"]["Values"])
            return execution if "Get" in node else node

        request = json.loads(definition, object_hook=evaluate)["Steps"][0]["Arguments"]
        name = f"{execution}-{attempt}-{standin.bucket}"
        standin.client("sagemaker").create_training_job(TrainingJobName=name, **request)
        assert standin.job(name).wait() == "Completed"
        return standin.job(name)

    return execute


def log_of_resume(standin, name):
    job = standin.job(launch("resume", name).stdout.strip())
    assert job.wait() == "Completed"
    return job.text()


@pytest.mark.job
def test_a_pipelines_retry_and_resume_go_on_from_the_checkpoints_and_files_of_their_execution(
    standin, session, project
):
    execute = pipeline_of(standin, session, project, COUNTS_ITS_STARTS)
    first, second = execute("first"), execute("second")
    assert "start 1 finds []" in second.text()
    assert f"start 2 finds ['{first.name}']" in log_of_resume(standin, first.name)
    assert f"start 2 finds ['{second.name}']" in execute("second", attempt=2).text()


@pytest.mark.job
def test_no_execution_of_a_pipeline_resumes_another_in_a_prefix_that_was_set_on_the_estimator(
    standin, session, project, caplog
):
    execute = pipeline_of(standin, session, project, COUNTS_ITS_STARTS, prefix=f"s3://{standin.bucket}/mine")
    assert "a folder of its own" in caplog.text
    for name in ("first", "second"):
        job = execute(name)
        assert "start 1 finds []" in job.text()
        assert job.request["CheckpointConfig"]["S3Uri"] == f"s3://{standin.bucket}/mine/{name}/train/"


@pytest.mark.filterwarnings("ignore:.*(PipelineSession|deprecat)")
def test_each_form_of_step_gets_a_folder_of_its_own_in_the_estimators_prefix(inert, session, project):
    from sagemaker.workflow.condition_step import ConditionStep
    from sagemaker.workflow.conditions import ConditionEquals
    from sagemaker.workflow.pipeline import Pipeline
    from sagemaker.workflow.pipeline_context import PipelineSession
    from sagemaker.workflow.steps import TrainingStep

    session = PipelineSession(session.boto_session, default_bucket=inert.bucket)
    estimator = launcher.to_estimator(project, session=session)
    estimator.checkpoint_s3_uri = prefix = f"s3://{inert.bucket}/mine/"
    steps = [TrainingStep("older", estimator=estimator, inputs=estimator.inputs), TrainingStep("a", estimator.fit())]
    branch = [TrainingStep(name, estimator.fit()) for name in "bc"]
    steps.append(ConditionStep("if", conditions=[ConditionEquals(1, 1)], if_steps=branch))

    *plain, condition = json.loads(Pipeline("nightly", steps=steps, sagemaker_session=session).definition())["Steps"]
    assert {
        step["Name"]: step["Arguments"]["CheckpointConfig"]["S3Uri"]["Std:Join"]["Values"]
        for step in [*plain, *condition["Arguments"]["IfSteps"]]
    } == {name: [prefix, {"Get": "Execution.PipelineExecutionId"}, f"/{name}/"] for name in ("older", "a", "b", "c")}


@pytest.mark.job
def test_a_resume_takes_the_checkpoints_of_a_pipelines_loop_for_its_own(standin, session, project):
    job = pipeline_of(standin, session, project, LOOPS, "scaling.global_batch=2")("first")
    assert "trains a step" in job.text() and "trains a step" not in log_of_resume(standin, job.name)


@pytest.mark.job
def test_a_resume_puts_back_the_files_of_a_job_whose_prefix_was_set_on_the_estimator(standin, session, project):
    (project.parent / "train.py").write_text(COUNTS_ITS_STARTS)
    estimator = launcher.to_estimator(project, ["distribution=none"], session=session)
    estimator.checkpoint_s3_uri = f"s3://{standin.bucket}/mine"
    estimator.fit(wait=False)
    standin.job(name := estimator.latest_training_job.name).wait()
    assert f"start 2 finds ['{name}']" in log_of_resume(standin, name)


def test_a_job_whose_checkpoints_take_a_whole_bucket_writes_to_no_other_and_can_be_stopped(inert, session, project):
    estimator = launcher.to_estimator(project, session=session)
    estimator.checkpoint_s3_uri = f"s3://{inert.bucket}"
    estimator.fit(wait=False)
    job = inert.job(estimator.latest_training_job.name)
    assert not job.request.get("Environment")
    launch("stop", job.name)
    assert job.wait() == "Stopped" and "is a whole bucket" in launch("resume", job.name, expect=2).stderr


def test_a_tuner_with_one_prefix_for_all_trials_gets_a_warning(inert, session, project, caplog):
    estimator = launcher.to_estimator(project, [r"metrics.loss=loss=(\S+)"], session=session)
    estimator.checkpoint_s3_uri = f"s3://{inert.bucket}/mine"
    definition = tuning_definition(inert, estimator)
    assert "each may resume from another's checkpoints" in caplog.text and not definition.get("Environment")
    said = resumed(inert, start_trial(inert, definition, "0.5"))[1]
    assert "a trial's model and output files are not put back" in said


@pytest.mark.parametrize(
    ("supervisor", "written"),
    [("launcher", "$${bucket} $${who} ${model_dir}"), ("toolkit", "${bucket} ${who} ${model_dir}")],
)
def test_a_resume_gives_the_script_the_texts_that_were_set_on_the_estimator(
    inert, session, project, supervisor, written
):
    estimator = launcher.to_estimator(project, [f"supervisor={supervisor}", "env={A: a, B: b}"], session=session)
    estimator.set_hyperparameters(text=(text := "${bucket} ${who} ${model_dir}"))
    estimator.environment |= {"B": text, "C": "c"}
    estimator.fit(wait=False)
    request = resumed(inert, estimator.latest_training_job.name)[0].request
    assert json.loads(request["HyperParameters"]["text"]) == written
    assert request["Environment"] == {"A": "a", "B": written, "C": "c"}


def test_a_hyperparameter_that_is_set_later_is_sent_as_one_from_the_spec_is(inert, session, project):
    from_spec = launcher.to_estimator(project, [f"hyperparameters={json.dumps(HYPERPARAMETERS)}"], session=session)
    later = launcher.to_estimator(project, session=session)
    later.set_hyperparameters(**HYPERPARAMETERS)
    for estimator in (from_spec, later):
        estimator.fit(wait=False)
        sent = inert.job(estimator.latest_training_job.name).request["HyperParameters"]
        assert {name: json.loads(sent[name]) for name in HYPERPARAMETERS} == HYPERPARAMETERS
