"""`why` does not take part of a log for all of it."""

from launcher.analysis.diagnosis import diagnose
from launcher.contract.events import AttemptEvent, Failure, format_event
from tests.support.cloud import submitted


def failed(standin, folder, lines=()):
    job = submitted(folder)
    for line in lines:
        standin.logs.write(f"{job.name}/algo-1-1700000000", line)
    standin.job(job.name).end("Failed", "AlgorithmError: see the log")
    return job


def test_a_log_that_cannot_be_read_is_said(inert, tmp_path, caplog):
    job = failed(inert, tmp_path)
    inert.throttle("logs:*", times=None)
    assert diagnose(job).message == "AlgorithmError: see the log"
    assert "AWS kept throttling logs:" in caplog.text


def test_the_real_error_is_found_behind_much_output_of_the_other_ranks(inert, tmp_path):
    real = Failure("algo-1", "a slip", type="ValueError", rank=0, time=1)
    later = Failure("algo-1", "Connection closed by peer", type="RuntimeError", rank=1, time=2, knock_on=True)
    start = AttemptEvent("algo-1", 1, 2, 0)
    lines = [format_event(start), format_event(real), *["[rank 1] NCCL INFO"] * 20_000, format_event(later)]
    assert diagnose(failed(inert, tmp_path, lines)).message == "ValueError: a slip"
