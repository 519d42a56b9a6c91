import pytest

from tests.support.command import REPOSITORY, launch, launch_json
from tests.support.docker import torch_image


@pytest.mark.parametrize(
    "engine", [pytest.param("process", marks=pytest.mark.slow), pytest.param("docker", marks=pytest.mark.docker)]
)
def test_mnist_learns_on_two_hosts(engine):
    if engine == "docker":
        torch_image()
    status = launch_json("local", REPOSITORY / "job_specs/mnist.yaml", "--engine", engine, timeout=590)
    assert status["metrics"]["accuracy"] >= 0.93
    assert status["checkpoint_step"] > 0
    assert "find_unused_parameters" not in launch("logs", status["name"]).stdout
