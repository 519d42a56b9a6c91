import botocore.session
import pytest

from launcher.plan.instances import find_instance, has_gpus, instance_types


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("ml.m5.xlarge", 0),
        ("ml.g5.xlarge", 1),
        ("ml.g5.12xlarge", 4),
        ("ml.g5.16xlarge", 1),
        ("ml.g7e.12xlarge", 2),
        ("ml.p3.16xlarge", 8),
        ("ml.p4d.24xlarge", 8),
        ("ml.p5.4xlarge", 1),
    ],
)
def test_gpu_counts_are_not_guessed_from_the_size(name, gpus):
    instance = find_instance(name)
    assert (instance.gpus, instance.accelerated, has_gpus(name)) == (gpus, gpus > 0, gpus > 0)


def test_memory_is_per_gpu_and_the_local_disk_is_known():
    p4d = find_instance("ml.p4d.24xlarge")
    assert (p4d.gpu_memory_mib, p4d.nvme_gb) == (40960, 8000)
    assert find_instance("ml.p3.8xlarge").gpu_memory_mib == 16384
    assert find_instance("ml.m5.xlarge").nvme_gb == 0


def test_trainium_is_accelerated_without_gpus():
    trainium = find_instance("ml.trn1.32xlarge")
    assert trainium.accelerated and not has_gpus(trainium.type)


def test_a_type_newer_than_the_table_is_judged_by_its_family():
    assert find_instance("ml.p9.48xlarge") is None
    assert has_gpus("ml.p9.48xlarge") and not has_gpus("ml.c9.xlarge")


def test_every_type_in_the_table_is_one_that_sagemaker_accepts():
    accepted = botocore.session.get_session().get_service_model("sagemaker").shape_for("TrainingInstanceType").enum
    assert len(instance_types()) > 200
    assert set(instance_types()) <= set(accepted)
