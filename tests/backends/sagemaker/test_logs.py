import subprocess
import sys
import time
import uuid
from itertools import islice

import pytest

from launcher.aws.account import Account
from launcher.backends.sagemaker import logs
from launcher.backends.sagemaker.job import SageMakerJob
from launcher.errors import NoSuchJob, ServiceError
from tests.support.cloud import foreign_job
from tests.support.command import LAUNCH, child_process

GET = "logs:GetLogEvents"
LONG_AGO = time.time() - 5000


@pytest.fixture
def job(inert):
    return SageMakerJob(Account(), foreign_job(inert, f"logs-{uuid.uuid4().hex[:8]}").name)


@pytest.fixture
def unpaced(monkeypatch):
    for name in ("_CALLS_PER_SECOND", "_FEWER_CALLS_PER_SECOND", "_IDLE_CALLS_PER_SECOND"):
        monkeypatch.setattr(logs, name, 10_000)
    monkeypatch.setattr(logs, "POLL_SECONDS", 0.05)


def stream(job, host, attempt=0):
    return f"{job.name}/algo-{host}-{1700000000 + attempt}"


def texts(lines):
    return [line.text for line in lines]


def numbers(lines):
    return [int(line.text.split()[3]) for line in lines]


def test_64_hosts_come_once_and_in_order_through_empty_pages_and_throttling(inert, job, unpaced):
    inert.logs.generate(job.name, hosts=64, lines=3000)
    inert.logs.generate(f"{job.name}-2", hosts=1, lines=5)
    inert.logs.empty_pages, inert.logs.page_events = True, 30
    inert.throttle(GET, times=2, after=70)
    inert.throttle("logs:DescribeLogStreams", after=1)
    lines = list(job.logs())
    assert numbers(lines) == list(range(3000))
    assert [line.host for line in lines[:64]] == [f"algo-{n}" for n in range(1, 65)]


@pytest.mark.parametrize("page", [1, 3, 100])
def test_both_directions_agree_across_restarts_and_equal_times(inert, job, unpaced, page):
    written = []
    for attempt, hosts in enumerate((2, 3, 1)):
        for number in range(12):
            host, at = number % hosts + 1, LONG_AGO + 600 * attempt + number // 4
            written.append((at, host, f"{attempt}.{number}"))
            inert.logs.write(stream(job, host, attempt), f"{attempt}.{number}", at)
    inert.logs.empty_pages, inert.logs.page_events = page == 3, page
    for lines in (list(job.lines()), list(job.lines_backwards())[::-1]):
        assert [line.time for line in lines] == sorted(line.time for line in lines)
        for host in (1, 2, 3):
            assert [line.text for line in lines if line.host == f"algo-{host}"] == [
                t for _, h, t in written if h == host
            ]


def test_since_is_inclusive_and_a_host_filter_reads_that_host_alone(inert, job):
    for number in range(4):
        for host in (1, 10):
            inert.logs.write(stream(job, host), f"{host}: {number}", LONG_AGO + number / 1000)
    since = list(job.logs(host="algo-10"))[2].time
    inert.calls.clear()
    assert texts(job.logs(since=since, host="algo-1")) == ["1: 2", "1: 3"]
    assert {call.parameters["logStreamName"] for call in inert.made(GET)} == {stream(job, 1)}


def test_an_event_of_several_lines_is_several_lines(inert, job):
    inert.logs.write(stream(job, 1), "one\ntwo\n")
    assert texts(job.logs()) == ["one", "two"]
    assert texts(job.logs(tail=1)) == ["two"]


def test_tail_does_not_read_the_whole_log(inert, job):
    inert.logs.generate(job.name, hosts=4, lines=1_000_000)
    assert numbers(job.logs(tail=10)) == list(range(999_990, 1_000_000))
    assert inert.logs.events_served <= 2000


def test_a_job_with_no_log_has_no_lines_and_one_that_is_absent_is_an_error(inert, job):
    inert.fail("logs:DescribeLogStreams", "ResourceNotFoundException", times=1)
    assert list(job.logs()) == list(job.logs(tail=5)) == []
    with pytest.raises(NoSuchJob):
        list(SageMakerJob(job.account, "absent").logs())


def test_reading_stays_inside_the_lowest_rate_limit(inert, job):
    inert.logs.generate(job.name, hosts=8, lines=80)
    started = time.monotonic()
    assert len(list(SageMakerJob(Account("eu-west-1"), job.name).logs())) == 80
    assert len(inert.made(GET)) == 16
    assert time.monotonic() - started >= 15 / 10


def test_follow_loses_nothing_to_a_late_host_a_restart_or_the_end(inert, job, unpaced, monkeypatch):
    monkeypatch.setattr(logs, "SETTLE_SECONDS", 1)
    write, lines = inert.logs.write, job.logs(follow=True)
    write(stream(job, 1), "first", LONG_AGO + 10)
    assert next(lines).text == "first"
    write(stream(job, 2), "an hour late, in a new stream", LONG_AGO)
    assert next(lines).text == "an hour late, in a new stream"
    write(stream(job, 1), "last words", LONG_AGO + 11)
    write(stream(job, 1, attempt=1), "restarted", LONG_AGO + 12)
    assert texts(islice(lines, 2)) == ["last words", "restarted"]
    inert.job(job.name).end()
    write(stream(job, 1), "from the old stream", LONG_AGO + 11)
    write(stream(job, 1, attempt=1), "after the end")
    assert texts(lines) == ["from the old stream", "after the end"]


def test_follow_holds_a_fresh_line_back_for_an_earlier_one_from_a_slower_host(inert, job, unpaced, monkeypatch):
    monkeypatch.setattr(logs, "SETTLE_SECONDS", 600)
    lines, now = job.logs(follow=True), time.time()
    inert.logs.write(stream(job, 1), "old", LONG_AGO)
    inert.logs.write(stream(job, 1), "second", now)
    assert next(lines).text == "old"
    inert.logs.write(stream(job, 2), "first", now - 1)
    inert.job(job.name).end()
    monkeypatch.setattr(logs, "SETTLE_SECONDS", 0)
    assert texts(lines) == ["first", "second"]


def test_expired_credentials_end_a_follow_with_the_way_back(inert, job, unpaced):
    inert.logs.write(stream(job, 1), "old", LONG_AGO)
    inert.logs.write(stream(job, 1), "held back", time.time() + 600)
    inert.throttle(GET, times=2)
    inert.expire("*", after=8)
    seen = []
    with pytest.raises(ServiceError, match=f"(?s)expired.*still runs.*launch logs -f {job.name}") as caught:
        seen.extend(line.text for line in job.logs(follow=True))
    assert seen == ["old", "held back"]
    assert str(caught.value).count("still runs") == 1


@pytest.mark.skipif(sys.platform != "linux", reason="ru_maxrss is in kilobytes only on Linux")
@pytest.mark.lengthy
@pytest.mark.slow
def test_following_a_million_lines_holds_under_150_mb(inert, job):
    inert.logs.generate(job.name, hosts=64, lines=1_000_000)
    inert.job(job.name).end()
    # Through a small parent, because a forked child starts with its parent's peak.
    measure = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", measure, *LAUNCH, "logs", "-f", job.name]
    with child_process(command, stdout=subprocess.PIPE) as process:
        for number, line in zip(range(1_000_000), process.stdout, strict=False):
            assert b" line %d " % number in line
        kilobytes = int(process.stdout.read())
    print(f"peak: {kilobytes / 1000:.0f} MB")
    assert kilobytes < 150_000


def test_a_search_keeps_to_the_days_of_its_job_and_goes_past_empty_pages(inert, job):
    for host, text in enumerate(["other", 'a "needle"'], 1):
        inert.logs.write(stream(job, host), text)
    for has_ended in (False, True):
        if has_ended:
            inert.job(job.name).end("Completed")
        created = job.describe().created
        assert texts(job.search('"needle"', since=0)) == ['a "needle"']
        asked = inert.made("logs:FilterLogEvents")[-1].parameters
        assert created - 2 * 86400 < asked["startTime"] / 1000 < created
        assert (created < asked.get("endTime", 0) / 1000 < created + 2 * 86400) == has_ended
