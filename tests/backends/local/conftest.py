import pytest

from tests.support.local_runs import ENGINES, use_small_image


@pytest.fixture(params=ENGINES)
def engine(request, monkeypatch):
    return use_small_image(request.param, monkeypatch)
