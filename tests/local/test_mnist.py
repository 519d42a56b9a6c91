import pytest

from tests.support.command import REPOSITORY, launch_json
from tests.support.docker import torch_image
from tests.support.local_runs import ENGINES


@pytest.mark.parametrize("engine", ENGINES)
def test_mnist_learns_on_two_hosts(engine):
    if engine == "docker":
        torch_image()
    status = launch_json("local", REPOSITORY / "job_specs/mnist.yaml", "--engine", engine)
    assert status["metrics"]["accuracy"] >= 0.93
    assert status["checkpoint_step"] > 0
