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
def standin(standin_server):
    with standin_server.in_use():
        yield standin_server


@pytest.fixture(scope="module")
def module_standin(standin_server):
    with standin_server.in_use():
        yield standin_server
