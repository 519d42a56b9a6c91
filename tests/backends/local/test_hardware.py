"""Cores and GPUs. A script stands in for nvidia-smi."""

import os

import pytest

from launcher.backends.local.hardware import gpus_per_host, threads_for, visible_gpus
from tests.support.local_runs import log_of, plain_project, run


@pytest.fixture
def four_gpus(tmp_path, monkeypatch):
    tool = tmp_path / "bin/nvidia-smi"
    tool.parent.mkdir()
    tool.write_text('#!/bin/sh\nfor n in 0 1 2 3; do echo "GPU $n: A100"; done\n')
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tool.parent), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.job
def test_gpus_are_dealt_out_among_the_hosts(four_gpus, tmp_path):
    script = "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], 'of', os.environ['SM_NUM_GPUS'])"
    log = log_of(run(plain_project(tmp_path / "job", script, hosts=2)))
    assert "[rank 0] 0,1 of 2" in log
    assert "[rank 1] 2,3 of 2" in log


@pytest.mark.parametrize(("chosen", "gpus"), [("3, 1", ["3", "1"]), ("", []), ("-1", [])])
def test_the_shell_narrows_the_gpus_down(four_gpus, monkeypatch, chosen, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", chosen)
    assert visible_gpus() == gpus


def test_ranks_never_share_a_gpu(caplog):
    assert gpus_per_host(["0", "1"], hosts=2, processes_per_host=2) == 0
    assert "all run on the CPU" in caplog.text


def test_ranks_share_the_cores(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert [threads_for(ranks) for ranks in (1, 3, 16)] == [8, 2, 1]
