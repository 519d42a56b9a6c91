import pytest

from launcher.errors import SpecError
from launcher.plan.images import ImageError, aws_image, base_image, distribution_problems
from launcher.spec.model import DEFAULT_PYTORCH, JobSpec

VIRGINIA = "763104351884.dkr.ecr.us-east-1.amazonaws.com"


def image(pytorch, region="us-east-1", gpu=True, python=None, distribution="ddp"):
    return aws_image(pytorch=pytorch, python=python, region=region, gpu=gpu, distribution=distribution)


def spec(**keys):
    return JobSpec.model_validate({"entrypoint": "train.py", **keys})


@pytest.mark.parametrize(
    ("pytorch", "gpu", "name"),
    [
        ("2.14", True, "pytorch:2.14-cu133-amzn2023-sagemaker"),
        ("2.14", False, "pytorch:2.14-cpu-amzn2023-sagemaker"),
        ("2.11", True, "pytorch:2.11-cu130-amzn2023-sagemaker"),
        ("2.10", True, "pytorch-training:2.10.0-gpu-py313"),
        ("2.1", False, "pytorch-training:2.1.0-cpu-py310"),
        ("2.0", True, "pytorch-training:2.0.1-gpu-py310"),
        ("2.0.0", True, "pytorch-training:2.0.0-gpu-py310"),
    ],
)
def test_both_naming_schemes_resolve(pytorch, gpu, name):
    assert image(pytorch, gpu=gpu) == f"{VIRGINIA}/{name}"


@pytest.mark.parametrize(
    ("region", "registry"),
    [
        ("af-south-1", "626614931356.dkr.ecr.af-south-1.amazonaws.com"),
        ("cn-north-1", "727897471807.dkr.ecr.cn-north-1.amazonaws.com.cn"),
        ("us-gov-west-1", "442386744353.dkr.ecr.us-gov-west-1.amazonaws.com"),
        ("us-iso-east-1", "886529160074.dkr.ecr.us-iso-east-1.c2s.ic.gov"),
    ],
)
def test_each_partition_has_its_own_account_and_domain(region, registry):
    assert image("2.13", region).split("/")[0] == registry


def test_the_smp_image_is_named_for_pytorch_and_cuda():
    assert image("2.4", distribution="smp") == (
        "658645717510.dkr.ecr.us-east-1.amazonaws.com/smdistributed-modelparallel:2.4.1-gpu-py311-cu121"
    )


@pytest.mark.parametrize(
    ("arguments", "key", "says"),
    [
        ({"pytorch": "2.99"}, "image.pytorch", "2.9, 2.10, 2.11"),
        ({"pytorch": "2"}, "image.pytorch", "It has 2.0"),
        ({"pytorch": "2.14.1"}, "image.pytorch", "Write 2.14."),
        ({"pytorch": "2.14", "region": "cn-north-1"}, "image.pytorch", "2.12, 2.13."),
        ({"pytorch": "2.14", "region": "us-east-9"}, "aws.region", "us-east-9"),
        ({"pytorch": "2.10", "python": "3.10"}, "image.python", "Python 3.13 only, not 3.10"),
        ({"pytorch": "2.14", "python": "3.10"}, "image.python", "no choice"),
        ({"pytorch": "2.14", "distribution": "smddp"}, "image.pytorch", "It has 2.0, 2.1, 2.2."),
    ],
)
def test_a_missing_image_names_the_key_and_what_exists(arguments, key, says):
    with pytest.raises(ImageError) as refused:
        image(**arguments)
    assert refused.value.key == key
    assert says in str(refused.value)


def test_a_spec_gets_the_image_for_its_instance_unless_it_names_one():
    assert f"{DEFAULT_PYTORCH}-cpu-" in base_image(spec(), "us-east-1")
    assert f"{DEFAULT_PYTORCH}-cu" in base_image(spec(resources={"instance_type": "ml.g5.xlarge"}), "us-east-1")
    assert base_image(spec(image={"base": "mine:1"}), "nowhere") == "mine:1"
    with pytest.raises(SpecError, match=r"aws\.region"):
        base_image(spec(), "nowhere")


def test_smddp_checks_the_version_and_every_choice_of_instance():
    resources = {"instance_type": "ml.p4d.24xlarge", "fallback": [{"instance_type": "ml.g5.48xlarge"}]}
    instance, version = distribution_problems(spec(distribution="smddp", resources=resources))
    assert "fallback" in instance.key and "not on ml.g5.48xlarge" in instance.message
    assert version.key == "image.pytorch"


@pytest.mark.parametrize("chosen", [{"pytorch": "2.2"}, {"uri": "mine:1"}])
@pytest.mark.parametrize("distribution", ["smddp", "smp"])
def test_a_supported_version_or_an_image_of_ones_own_passes(distribution, chosen):
    resources = {"instance_type": "ml.p4d.24xlarge"}
    assert distribution_problems(spec(distribution=distribution, image=chosen, resources=resources)) == []
