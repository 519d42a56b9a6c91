import pytest

from launcher.errors import SpecError
from launcher.spec.code import check_same_code
from launcher.spec.load import respec

STORED = {"entrypoint": "/gone/train.py", "source": "/gone"}


def refused(*overrides, local):
    try:
        check_same_code(respec(STORED), respec(STORED, overrides), {}, local=local)
    except SpecError as error:
        return [problem.key for problem in error.problems]
    return []


@pytest.mark.parametrize("local", [True, False])
def test_both_back_ends_refuse_other_code_and_nothing_that_keeps_the_bundle(local):
    assert refused("requirements=[timm]", "supervisor=toolkit", local=local) == ["requirements", "supervisor"]
    assert refused("supervisor=launcher", "distribution=none", "hyperparameters.lr=1", local=local) == []


def test_a_distribution_that_needs_the_toolkit_matters_only_on_sagemaker():
    assert [refused("distribution=smddp", local=local) for local in (True, False)] == [[], ["distribution"]]
