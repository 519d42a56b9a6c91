import json
import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.contract.lines import format_metrics
from launcher.contract.record import RUNTIME, Code, JobRecord, RecordError
from launcher.contract.scaling import ResolvedScaling
from launcher.errors import SpecError
from launcher.plan.build import make_plan
from launcher.plan.choices import choices
from launcher.plan.locations import Locations
from launcher.plan.model import Context
from launcher.plan.names import base_name, job_name, without_suffix
from launcher.spec.load import load_spec
from tests.support.command import write_project

CODE = Code("a" * 64, "train.py", logged_metrics=["loss", "val/loss"], runtime=RUNTIME)
CONTEXT = Context("job-1", Locations.in_bucket("bkt"), role="arn:aws:iam::123456789012:role/sm")
P4D = "resources: {instance_type: ml.p4d.24xlarge, instance_count: 2}\n"
VPC = "aws: {subnets: [subnet-1], security_groups: [sg-1]}\n"


@pytest.fixture
def plan_of(tmp_path):
    def plan(text, *overrides, code=CODE, **context):
        spec = load_spec(write_project(tmp_path, "entrypoint: train.py\n" + text), overrides)
        return make_plan(spec, code, replace(CONTEXT, **context))

    return plan


def test_hyperparameters_are_in_the_estimators_format_and_the_specs_order(plan_of):
    request = plan_of(P4D + "hyperparameters: {z: adam, code: '007', n: 12, widths: [8, 4], cap: null}\n").request
    assert list(request["HyperParameters"].items()) == [
        ("z", '"adam"'),
        ("code", '"007"'),
        ("n", "12"),
        ("widths", "[8, 4]"),
        ("cap", "null"),
        ("sagemaker_submit_directory", f'"s3://bkt/launch/bundles/{"a" * 64}/sourcedir.tar.gz"'),
        ("sagemaker_program", '"train.py"'),
        ("sagemaker_container_log_level", "20"),
        ("sagemaker_job_name", '"job-1"'),
        ("sagemaker_region", '"us-east-1"'),
        ("sagemaker_instance_type", '"ml.p4d.24xlarge"'),
        ("sagemaker_torch_distributed_enabled", "true"),
    ]


def test_a_local_request_differs_only_in_where_things_are(plan_of, tmp_path):
    text = "spot: true\nenv: {A: b}\nhyperparameters: {a: 1}\ncheckpoints: {uri: 's3://team/run'}\n"
    cloud = plan_of(text, image="image").request
    local = plan_of(text, image="image", locations=Locations.in_folder(tmp_path)).request
    assert cloud.pop("CheckpointConfig") == {"S3Uri": "s3://team/run/"}
    assert local.pop("CheckpointConfig") == {"S3Uri": f"{tmp_path.as_uri()}/jobs/job-1/checkpoints/"}
    assert json.dumps(local).replace(tmp_path.as_uri(), "s3://bkt/launch") == json.dumps(cloud)


def test_spot_waits_twice_the_run_and_direct_sync_keeps_sagemakers_agent_out(plan_of):
    plan = plan_of("spot: true\nresources: {max_run: 1h30m}\ncheckpoints: {sync: direct, every: 200 steps}\n")
    assert plan.request["EnableManagedSpotTraining"] is True
    assert plan.request["StoppingCondition"] == {"MaxRuntimeInSeconds": 5400, "MaxWaitTimeInSeconds": 10800}
    assert "CheckpointConfig" not in plan.request
    assert (plan.record.settings.checkpoints.every_steps, plan.record.settings.checkpoints.every_seconds) == (200, None)


def test_channels_vpc_keys_and_passed_through_fields(plan_of):
    text = (
        VPC
        + "inputs:\n  a: {uri: 's3://data/a/', mode: FastFile, sharded: true}\n  b: {fsx: fs-0123456789, path: /m/b}\n"
    )
    overrides = ["aws.kms_key=key", "aws.tags.team=vision", "aws.request.RetryStrategy.MaximumRetryAttempts=2"]
    request = plan_of(text, *overrides, "resources.keep_alive=10m").request
    a, b = request["InputDataConfig"][:2]
    assert (a["InputMode"], a["DataSource"]["S3DataSource"]["S3DataDistributionType"]) == ("FastFile", "ShardedByS3Key")
    assert b["DataSource"]["FileSystemDataSource"]["FileSystemType"] == "FSxLustre"
    assert request["VpcConfig"] == {"Subnets": ["subnet-1"], "SecurityGroupIds": ["sg-1"]}
    assert request["Tags"] == [{"Key": "team", "Value": "vision"}]
    assert request["RetryStrategy"] == {"MaximumRetryAttempts": 2}
    assert request["ResourceConfig"]["KeepAlivePeriodInSeconds"] == 600
    assert request["ResourceConfig"]["VolumeKmsKeyId"] == request["OutputDataConfig"]["KmsKeyId"] == "key"
    assert "VolumeKmsKeyId" not in plan_of(P4D, "aws.kms_key=key").request["ResourceConfig"]
    warned = [any("alias" in str(each) for each in plan_of(on, "aws.kms_key=alias/a").warnings) for on in ("", P4D)]
    assert warned == [True, False]


def test_each_metric_definition_finds_its_own_value_in_job_logs_line(plan_of):
    line = "[rank 0] " + format_metrics(7, {"val/loss": 0.5, "loss": 2.5e-07})
    definitions = plan_of("").request["AlgorithmSpecification"]["MetricDefinitions"]
    assert {each["Name"]: re.search(each["Regex"], line)[1] for each in definitions} == {
        "loss": "2.5e-07",
        "val/loss": "0.5",
    }


@pytest.mark.parametrize(
    ("scaling", "expected"),
    [
        ("{device_batch: 112, base_lr: 0.1, base_batch: 512, rule: linear}", ResolvedScaling(1792, 112, 1, 0.35)),
        ("{global_batch: 64, base_lr: 0.1, base_batch: 16, rule: sqrt}", ResolvedScaling(64, 4, 1, 0.2)),
        ("{global_batch: 100, device_batch: 2, base_lr: 0.1}", ResolvedScaling(100, 2, 4, 0.1)),
    ],
)
def test_batch_and_learning_rate_on_sixteen_gpus(plan_of, scaling, expected):
    plan = plan_of(P4D + f"scaling: {scaling}\n")
    assert (plan.world_size, plan.scaling) == (16, expected)


def test_max_cost_becomes_a_time_limit_that_counts_the_grace_period(plan_of):
    prices = {"ml.p4d.24xlarge": 40.0}
    plan = plan_of(P4D, "resources.max_cost=400", hourly_prices=prices)
    assert plan.request["StoppingCondition"]["MaxRuntimeInSeconds"] == 5 * 3600 - 120
    assert (plan.cost.hourly, plan.cost.worst_case) == (80, 400)
    later = plan_of(P4D, "resources.max_cost=400", hourly_prices=prices, spent=320)
    assert later.request["StoppingCondition"]["MaxRuntimeInSeconds"] == 3600 - 120


@pytest.mark.parametrize(
    ("overrides", "dollars"),
    [
        ([], 120),
        (["spot=true"], 80 + 120),
        (["spot=true", "resources.max_cost=150"], 150),
        (["spot=true", "resources.fallback=[{instance_type: ml.p5.48xlarge}]"], None),
    ],
)
def test_the_worst_case_covers_the_whole_fallback_list(plan_of, overrides, dollars):
    an_hour = ["resources.max_run=58m", "resources.hourly_price=40", "resources.fallback=[{instance_count: 3}]"]
    cost = plan_of(P4D, *an_hour, *overrides).cost
    assert (cost.hourly, cost.worst_case) == (80, dollars)


def test_on_demand_fallbacks_become_one_request(plan_of):
    plan = plan_of(P4D, "resources.fallback=[{instance_type: ml.p5.48xlarge, instance_count: 1, wait: 1h}]")
    assert plan.request["ResourceConfig"] == {
        "InstancePreferences": [
            {"InstanceType": "ml.p4d.24xlarge", "InstanceCount": 2},
            {"InstanceType": "ml.p5.48xlarge", "InstanceCount": 1},
        ],
        "VolumeSizeInGB": 30,
    }
    assert plan.request["StoppingCondition"]["MaxPendingTimeInSeconds"] == 1800 + 3600


def test_spot_fallbacks_are_separate_requests_with_the_first_ones_global_batch(plan_of, tmp_path):
    text = P4D + "spot: true\nscaling: {device_batch: 6}\n"
    fallback = "resources.fallback=[{instance_count: 1}, {spot: false, wait: 1h}]"
    plans = [plan_of(text, fallback, choice=index) for index in range(3)]
    assert [(plan.hosts, plan.record.settings.spot, plan.scaling.global_batch) for plan in plans] == [
        (2, True, 96),
        (1, True, 96),
        (2, False, 96),
    ]
    assert [choice.wait for choice in choices(load_spec(tmp_path / "job.yaml", [fallback]))] == [1800, 1800, 3600]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"hyperparameters: {{big: {'x' * 2499}}}", ":2: hyperparameters.big: is 2,501 characters"),
        ("hyperparameters: {" + ", ".join(f"k{n}: 1" for n in range(95)) + "}", "hyperparameters: is 102 entries"),
        ("hyperparameters: {" + ", ".join(f"k{n}: {'x' * 2400}" for n in range(60)) + "}", "together they take 144 KB"),
        ("hyperparameters: {sagemaker_program: x}", "launch sets this itself"),
        (f"env: {{A: {'x' * 513}}}", "env.A: is 513 characters"),
        ("inputs: {'a b': 's3://data/'}", "inputs.a b: 'a b' is not made of letters"),
        ("inputs: {a: 'https://data/x'}", "is not an S3 URI"),
        ("inputs: {a: {efs: fs-0123456789, path: /x}}", "reached through a VPC"),
        ("inputs: {" + ", ".join(f"c{n}: 's3://data/'" for n in range(19)) + "}", "inputs: is 21 entries"),
        ("aws: {tags: {a: 'x,y'}}", "aws.tags.a: 'x,y' is not made of"),
        ("aws: {bucket: 's3://mine'}", "Give the name alone"),
        ("aws: {subnets: [subnet-1]}", "needs subnets and security_groups"),
        ("aws: {request: {RetryStrategi: {}}}", "aws.request.RetryStrategi: is no field of CreateTrainingJob. Did you"),
        ("aws: {request: {RetryStrategy: {MaximumRetryAttempts: 31}}}", "MaximumRetryAttempts: is 31, and"),
        ("aws: {request: {InputDataConfig: []}}", "aws.request.InputDataConfig: would replace what launch sets"),
        ("aws: {request: {StoppingCondition: {MaxRuntimeInSeconds: 9}}}", "Use resources.max_run."),
        (
            "distribution: smddp\nimage: {pytorch: 2.2}\n"
            "resources: {instance_type: ml.p4d.24xlarge, fallback: [{instance_type: ml.g5.xlarge}]}",
            "not on ml.g5.xlarge",
        ),
        ("aws: {network_isolation: true}\ncheckpoints: {sync: direct}", "checkpoints.sync: needs the network"),
        ("resources: {max_run: 29d}", "at most 28d"),
        ("resources: {max_cost: 10}", "the price of ml.m5.xlarge is unknown"),
        (
            "resources: {max_cost: 9, hourly_price: 1, fallback: [{instance_type: ml.c5.xlarge}]}",
            "off the fallback list",
        ),
        ("resources: {keep_alive: 7h}", "resources.keep_alive: is 25,200"),
        ("resources: {instance_type: p4d.24xlarge}", "Did you mean ml.p4d.24xlarge?"),
        ("resources: {instance_type: ml.g5.xlarge, processes_per_host: 2}", "more than the 1 GPUs"),
        ("spot: true\nresources: {keep_alive: 1h}", "cannot be combined with spot"),
        ("spot: {max_wait: 1h}", "at least resources.max_run (1d)"),
        (P4D + "scaling: {global_batch: 64, device_batch: 8}", "8 of 16 processes would idle"),
        ("scaling: {rule: linear, base_lr: 1}", "linear needs base_lr, base_batch"),
        ("supervisor: toolkit\nargs: [--amp]", "args: AWS's toolkit cannot honour this"),
        ("model_parallel: {a: 1}", "no effect without distribution: smp"),
    ],
    ids=lambda value: value[:40],
)
def test_what_aws_would_refuse_is_refused_offline_at_its_key(plan_of, text, message):
    with pytest.raises(SpecError) as raised:
        plan_of(text + "\n")
    assert [message in str(problem) for problem in raised.value.problems] == [True], str(raised.value)


def test_an_instance_type_that_the_table_lacks_is_only_a_warning(plan_of):
    plan = plan_of("resources: {instance_type: ml.p9.48xlarge}\nscaling: {global_batch: 64, base_lr: 0.1}\n")
    assert "not in launch's table" in plan.warnings[0]
    assert (plan.world_size, plan.scaling.global_batch, plan.scaling.lr) == (None, 64, 0.1)


@given(st.text(max_size=80))
def test_any_name_gives_job_names_that_sagemaker_takes(name):
    for job in (job_name(name), job_name(name, "key")):
        assert len(job) <= 63 and re.fullmatch(r"[a-zA-Z0-9](-*[a-zA-Z0-9])*", job)
        assert without_suffix(job) == base_name(name)


def test_names_are_unique_unless_a_key_is_given():
    assert len({job_name("my_net.v2") for _ in range(3)}) == 3
    assert job_name("a", "key") == job_name("a", "key") != job_name("a", "other")


def test_a_record_opens_whole_passes_over_later_keys_and_refuses_a_later_format(plan_of):
    record = plan_of(P4D + "spot: true\n").record
    stored = json.loads(record.to_json())
    assert JobRecord.from_json(json.dumps(stored | {"added_later": 1})) == record
    with pytest.raises(RecordError, match="Upgrade launch"):
        JobRecord.from_json(json.dumps(stored | {"format": 2}))


def test_a_training_plan_holds_only_for_its_own_instance_type(plan_of):
    arn = "arn:aws:sagemaker:us-east-1:123456789012:training-plan/reserved"
    planned = (P4D, f"resources.training_plan={arn}")
    assert plan_of(*planned).request["ResourceConfig"]["TrainingPlanArn"] == arn

    listed = plan_of(*planned, "resources.fallback=[{instance_type: ml.p5.48xlarge}]").request["ResourceConfig"]
    assert [each.get("TrainingPlanArns") for each in listed["InstancePreferences"]] == [[arn], None]
    assert "TrainingPlanArn" not in listed
    later = plan_of(*planned, "resources.fallback=[{instance_type: ml.c5.xlarge}]", choice=1).request
    assert "TrainingPlanArn" not in later["ResourceConfig"]


def test_the_toolkit_is_told_the_type_that_each_fallback_runs_on(plan_of):
    overrides = ("supervisor=toolkit", "resources.fallback=[{instance_type: ml.g5.12xlarge}]")
    request = plan_of(P4D, *overrides, choice=1).request
    assert request["HyperParameters"]["sagemaker_instance_type"] == '"ml.g5.12xlarge"'
    assert request["ResourceConfig"]["InstanceType"] == "ml.g5.12xlarge"


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("image: {repository: Team/Images}", "image.repository"),
        ("aws: {tags: {'aws:owner': me}}", "aws.tags"),
        ("aws: {codeartifact: my-repository}", "aws.codeartifact"),
        (
            "aws: {codeartifact: 'arn:aws:codeartifact:us-east-1:123456789012:repository/d/r'}\n"
            "secrets: {PIP_INDEX_URL: index}",
            "aws.codeartifact",
        ),
    ],
)
def test_names_that_other_services_refuse_are_refused_offline(plan_of, text, key):
    with pytest.raises(SpecError) as refused:
        plan_of(text)
    assert [problem.key.startswith(key) for problem in refused.value.problems] == [True]


@pytest.mark.parametrize(
    ("text", "says"),
    [("image: {uri: 'python:3.12'}", "private ECR"), ("resources: {instance_type: ml.trn1.2xlarge}", "CPU image")],
)
def test_an_image_that_does_not_suit_sagemaker_is_a_warning(plan_of, text, says):
    (warning,) = plan_of(text).warnings
    assert says in warning


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("resources.restarts=1", "resources.restarts"),
        ("resources.stall_timeout=auto", "resources.stall_timeout"),
        ("checkpoints.every=auto", "checkpoints.every"),
        ("notify.webhook=slack", "notify"),
    ],
)
def test_a_key_that_the_container_would_ignore_is_refused(plan_of, override, key):
    earlier = replace(CODE, runtime=1)
    assert plan_of("", override) and plan_of("", "resources.stall_timeout=5m", code=earlier)
    with pytest.raises(SpecError, match=rf"{key}: an earlier release packed .* --code SPEC"):
        plan_of("", override, code=earlier)
    if key != "checkpoints.every":
        with pytest.raises(SpecError, match=f"{key}: AWS's toolkit cannot honour"):
            plan_of("supervisor: toolkit", override)
