"""The stand-in's fixtures. server.py says how to use it."""

import pytest


@pytest.fixture(scope="session")
def standin_server():
    # Imported late: moto takes a second that most tests need not pay.
    from tests.support.standin.server import StandIn

    server = StandIn()
    yield server
    server.close()


@pytest.fixture
def standin(standin_server, monkeypatch):
    # monkeypatch is undone after this fixture ends. Unless it knows the earlier values, it puts the stand-in's back.
    for name in standin_server.environment():
        monkeypatch.setenv(name, "")
    with standin_server.in_use():
        yield standin_server


@pytest.fixture(scope="module")
def module_standin(standin_server):
    with standin_server.in_use():
        yield standin_server


@pytest.fixture
def inert(standin, monkeypatch):
    """The stand-in with jobs that run nothing, and with botocore's back-off in this process cut to a hundredth."""
    from botocore.retries.standard import ExponentialBackoff

    delay = ExponentialBackoff.delay_amount
    monkeypatch.setattr(ExponentialBackoff, "delay_amount", lambda self, context: delay(self, context) / 100)
    standin.training.run_jobs = False
    return standin
