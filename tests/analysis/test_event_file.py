import signal
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.analysis.curves import Curves
from launcher.analysis.event_file import EventFile, follow
from launcher.analysis.history import feed
from launcher.backends.sagemaker import logs
from launcher.contract.events import AttemptEvent, LoopEvent, format_event
from launcher.jobs.logs import LogLine
from tests.support.cloud import run_of, submitted
from tests.support.command import LAUNCH, launch
from tests.support.local_runs import launching, plain_project, until


def points_in(folder):
    """As a reader finds them while the files grow or are replaced."""
    from tensorboardX.proto.event_pb2 import Event

    found = {}
    for path in sorted(folder.glob("*tfevents*")):
        data, at = path.read_bytes(), 0
        while at + 16 <= len(data) and (end := at + 16 + struct.unpack_from("<Q", data, at)[0]) <= len(data):
            event, at = Event.FromString(data[at + 12 : end - 4]), end
            for value in event.summary.value:
                found.setdefault(value.tag, []).append((event.step, value.simple_value))
    return found


MARKS = [AttemptEvent("algo-1", 1, 1, 0), LoopEvent(0, 9, 1, 1, resumed=False), LoopEvent(2, 9, 1, 1, resumed=True)]
STRETCHES = st.tuples(st.sampled_from("ab"), st.integers(0, 3), st.integers(1, 3))


@given(st.lists(st.one_of(st.sampled_from([*MARKS, None]), STRETCHES), min_size=8, max_size=14), st.booleans())
def test_after_any_line_the_file_holds_what_an_export_would(tmp_path_factory, parts, framework):
    lines = []  # each with how often the platform has started an attempt before it
    for part in parts:
        if isinstance(part, tuple):
            name, first, count = part
            lines += [(f"metrics: step={step} {name}={len(lines)}", 0) for step in range(first, first + count)]
        else:
            lines.append((format_event(part), 0) if part else ("", 1))

    def read(count):
        curves = Curves()
        curves.start_job({}, framework=framework)
        for moment, (text, starts) in enumerate(lines[:count]):
            feed(curves, LogLine(moment, "algo-1", text), starts)
        return curves

    with EventFile(tmp_path_factory.mktemp("events")) as file:
        for count in range(len(lines) + 1):
            file.update(read(count).so_far())
            whole = read(count).by_name.items()
            assert points_in(file.folder) == {name: [point[::2] for point in curve] for name, curve in whole}


def test_a_point_that_is_logged_again_as_it_was_keeps_the_file(tmp_path):
    curves = Curves()
    curves.start_job({}, framework=True)
    with EventFile(tmp_path) as file:
        for moment, step in enumerate((1, 2, 2, 3)):
            feed(curves, LogLine(moment, "algo-1", f"metrics: step={step} epoch=nan"), 0)
            file.update(curves.so_far())
    assert len(list(tmp_path.glob("*tfevents*"))) == 1 and len(points_in(tmp_path)["epoch"]) == 3


def test_it_follows_an_interruption_that_only_the_platform_tells_of_and_a_fallback(inert, tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "SETTLE_SECONDS", 0)
    monkeypatch.setattr(logs, "POLL_SECONDS", 0.05)
    monkeypatch.setattr("launcher.analysis.history._LOOK_SECONDS", 0)
    first = submitted(tmp_path / "code", "spot: true\nresources: {wait: 1s, fallback: [{instance_count: 2}]}")

    def logged(job, value, steps, expected):
        inert.job(job).wait_for_phase("Training")
        for step in steps:
            inert.logs.write(f"{job}/algo-1-{value}", f"metrics: step={step} loss={value}")
        until(lambda: following.done() or points_in(file.folder) == {"loss": list(enumerate(expected, 1))})
        assert not following.done()

    with EventFile(tmp_path / "runs") as file, ThreadPoolExecutor(2) as pool:
        following = pool.submit(follow, run_of(first.sibling(first.name)), file)
        try:
            logged(first.name, 1, (1, 2, 3), [1, 1, 1])
            inert.job(first.name).interrupt()
            logged(first.name, 2, (3, 4), [1, 1, 2, 2])
            inert.training.no_capacity(instance_count=1)
            inert.job(first.name).interrupt()
            before = set(inert.training.jobs)
            pool.submit(run_of(first).wait)
            (second,) = until(lambda: set(inert.training.jobs) - before)
            logged(second, 3, (4, 5), [1, 1, 2, 3, 3])
        finally:
            inert.training.kill()
        assert following.result()


@pytest.mark.job
def test_the_command_grows_the_file_survives_ctrl_c_and_ends_with_a_resumed_job(tmp_path):
    script = f"""
        import os, time
        def wait_for(name):
            while not os.path.exists(os.path.join({str(tmp_path)!r}, name)):
                time.sleep(0.02)
        again = os.path.exists({str(tmp_path / "second")!r})
        print(f"metrics: step={{1 + again}} loss={{1 + again}} other=0")
        wait_for("second")
        print(f"metrics: step={{2 + again}} loss={{1 + again}}")
        wait_for("end")
    """
    runs = tmp_path / "runs"

    def following(job):
        command = [*LAUNCH, "metrics", job.name, "--tensorboard", runs, "--follow", "--metric", "loss"]
        return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)

    def holds(job, *points):
        return points_in(runs / job.name) == {"loss": list(points)}

    with launching("local", plain_project(tmp_path / "code", script), "--engine", "process") as (_, job):
        follower = following(job)
        until(lambda: holds(job, (1, 1)))
        (path,) = runs.glob("*/*tfevents*")
        (tmp_path / "second").touch()
        until(lambda: holds(job, (1, 1), (2, 1)))
        follower.send_signal(signal.SIGINT)
        assert "Traceback" not in follower.communicate()[1] and follower.returncode == 130
        assert path.stat().st_size and holds(job, (1, 1), (2, 1)) and not job.describe().has_ended
        job.stop()
        job.wait()
    with launching("resume", job.name) as (_, job):
        follower = following(job)
        until(lambda: holds(job, (1, 1), (2, 2), (3, 2)))
        assert follower.poll() is None
        (tmp_path / "end").touch()
        assert "Wrote" in follower.communicate()[1] and follower.returncode == 0
    launch("metrics", job.name, "--tensorboard", runs, "--metric", "loss")
    assert len(list((runs / job.name).glob("*tfevents*"))) > 1, "a running TensorBoard needs the emptied file"
    assert holds(job, (1, 1), (2, 2), (3, 2))
    assert (
        "Did you mean loss?"
        in launch("metrics", job.name, "--tensorboard", runs, "-f", "--metric", "los", expect=2).stderr
    )


@pytest.mark.parametrize("flags", [[], ["--tensorboard", "runs", "--csv"], ["--tensorboard", "runs", "--json"]])
def test_follow_is_only_for_an_event_file(flags, tmp_path):
    assert "needs --tensorboard DIR" in launch("metrics", "last", "--follow", *flags, expect=2, cwd=tmp_path).stderr
