"""The two promises, held against each release as git history has it.

A program written against a release keeps working, and what was stored with one opens whole. These tests use only
what a user has: the command and the public API. Where one fails, change the code and not the test.
"""

import pytest

from tests.support.releases import RELEASES, install


@pytest.fixture(scope="session", params=RELEASES)
def release(request, tmp_path_factory):
    return install(RELEASES[request.param], tmp_path_factory.mktemp("release"))
