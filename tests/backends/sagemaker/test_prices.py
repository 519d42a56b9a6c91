import threading
import time

import pytest

from launcher.aws.account import Account
from launcher.backends.sagemaker import prices
from launcher.backends.sagemaker.prices import cached_prices, hourly_prices
from tests.support.price_list import price_list

G5 = "ml.g5.xlarge"
ASK = "pricing:GetProducts"


@pytest.fixture
def later(monkeypatch):
    now = time.time
    return lambda seconds: monkeypatch.setattr(prices.time, "time", lambda: now() + seconds)


def test_the_price_is_the_one_for_training_and_is_then_known_offline(standin):
    standin.reply(ASK, price_list)
    assert cached_prices("eu-west-1", [G5]) == {}
    assert hourly_prices(Account("eu-west-1"), [G5, "ml.p9.xlarge"]) == {G5: 1.5}
    assert {"Type": "TERM_MATCH", "Field": "regionCode", "Value": "eu-west-1"} in standin.made(ASK)[0].parameters[
        "Filters"
    ]
    assert cached_prices("eu-west-1", [G5]) == {G5: 1.5}
    assert cached_prices("us-east-1", [G5]) == {}

    asked = len(standin.made(ASK))
    assert hourly_prices(Account("eu-west-1"), [G5, "ml.p9.xlarge"]) == {G5: 1.5}
    assert len(standin.made(ASK)) == asked


@pytest.mark.parametrize(("code", "status"), [("AccessDeniedException", 400), ("InternalErrorException", 500)])
def test_a_failure_costs_one_call_and_is_remembered_for_a_while(standin, later, code, status):
    standin.fail(ASK, code, status=status, times=1)
    standin.reply(ASK, price_list)
    assert hourly_prices(Account(), [G5]) == hourly_prices(Account(), [G5]) == {}
    assert len(standin.made(ASK)) == 1
    later(3600)
    assert hourly_prices(Account(), [G5]) == {G5: 1.5}


def test_an_old_price_outlives_a_failed_refresh(standin, later):
    standin.reply(ASK, price_list, times=2)
    hourly_prices(Account(), [G5])
    later(30 * 86400)
    assert hourly_prices(Account(), [G5]) == {G5: 1.5}
    assert len(standin.made(ASK)) == 3


def test_an_endpoint_that_hangs_is_not_waited_for(standin, monkeypatch):
    released = threading.Event()
    standin.reply(ASK, lambda parameters: released.wait() and {"PriceList": []})
    monkeypatch.setattr(prices, "_PATIENCE_SECONDS", 0.05)
    try:
        assert hourly_prices(Account(), [G5]) == {}
    finally:
        released.set()


def test_an_unreachable_endpoint_gives_no_price():
    assert hourly_prices(Account(), [G5]) == {}


@pytest.mark.parametrize("region", ["cn-north-1", "us-gov-west-1", "eusc-de-east-1"])
def test_other_partitions_are_not_asked_for_in_the_commercial_one(standin, region):
    assert hourly_prices(Account(region), [G5]) == {}
    assert not standin.made(ASK)


def test_a_damaged_cache_is_replaced(standin, launch_home):
    standin.reply(ASK, price_list)
    hourly_prices(Account(), [G5])
    (file,) = launch_home.rglob("*.json")
    file.write_text("[")
    assert cached_prices("us-east-1", [G5]) == {}
    assert hourly_prices(Account(), [G5]) == {G5: 1.5}
