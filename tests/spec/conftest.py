import pytest

from launcher.workflows.prepare import load
from tests.support.command import write_project


@pytest.fixture
def spec_of(tmp_path):
    def read(text, *overrides, local=False):
        return load(write_project(tmp_path, "entrypoint: train.py\n" + text), overrides, local=local)

    return read
