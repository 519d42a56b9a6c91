import socket

import pytest

from launcher.contract.layout import SHARED_MACHINE_PORT_VARIABLE
from launcher.runtime.supervisor import links
from launcher.runtime.supervisor.console import Console
from launcher.runtime.supervisor.failures import SetupError
from launcher.runtime.supervisor.host import Host
from tests.support.hosts import Cluster, free_port


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(links, "time", Clock())
    return links.time


def delay_name(monkeypatch, clock, late, seconds):
    def resolve(name):
        if name == late and clock.now < seconds:
            raise socket.gaierror("not yet")

    monkeypatch.setattr(socket, "gethostbyname", resolve)


def test_a_late_name_is_awaited_aloud(clock, capsys, monkeypatch):
    delay_name(monkeypatch, clock, "algo-2", 5)
    links.wait_for_names(["algo-1", "algo-2"], Console())
    assert 5 <= clock.now < 7
    assert capsys.readouterr().out == "[launch] waiting for the address of algo-2\n"


def test_a_name_that_never_resolves_fails_at_the_deadline(clock, monkeypatch):
    delay_name(monkeypatch, clock, "algo-2", float("inf"))
    with pytest.raises(SetupError, match=r"900 s of waiting for the address of algo-2\.") as raised:
        links.wait_for_names(["algo-1", "algo-2"], Console())
    assert raised.value.kind == "network"


@pytest.mark.parametrize(("present", "absent"), [(0, "algo-2"), (1, "algo-1")])
def test_a_peer_that_never_starts_is_named(tmp_path, monkeypatch, present, absent):
    monkeypatch.setenv(SHARED_MACHINE_PORT_VARIABLE, str(free_port()))
    host = Host(Cluster(tmp_path, {"train.py": ""}, hosts=2)[present].layout)
    with pytest.raises(SetupError, match=f"waiting for {absent} to start"):
        links.HostLinks(host).join(Console(), seconds=0.2)


@pytest.mark.job
def test_hosts_may_start_in_any_order(tmp_path):
    job = Cluster(tmp_path, {"train.py": "print('ran')"}, hosts=2)
    job.start(job[1])
    job[1].wait_for("waiting for algo-1 to start")
    assert job.run().output.count("] ran") == 2
