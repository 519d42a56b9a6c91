"""`runtime.init`: where a process sits, and where its settings come from."""

import json
import os
import subprocess
import sys

import pytest

from launcher.contract.scaling import ScalingError
from launcher.runtime.training.batch_settings import merge_scaling
from launcher.runtime.training.cluster import DistributedEnv, find_distributed_env
from tests.support.ranks import free_port, run_source

SAGEMAKER = {"SM_HOSTS": '["algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-2"}
OPEN_MPI = {
    "OMPI_COMM_WORLD_RANK": "3",
    "OMPI_COMM_WORLD_SIZE": "4",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
}
SMDDP = {"SM_FRAMEWORK_PARAMS": json.dumps({"sagemaker_distributed_dataparallel_enabled": True})}
SLURM = {"SLURM_PROCID": "5", "SLURM_STEP_NUM_TASKS": "8", "SLURM_LOCALID": "1", "SLURM_JOB_ID": "4007"}
TORCHRUN = {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "MASTER_ADDR": "first", "MASTER_PORT": "7777"}


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, DistributedEnv()),
        (TORCHRUN | SLURM, DistributedEnv(2, 4, 0, "first", 7777)),
        (SAGEMAKER, DistributedEnv(1, 2, 0, "algo-1")),
        (SAGEMAKER | {"LAUNCH_SHARED_MACHINE_PORT": "4000"}, DistributedEnv(1, 2, 0, "127.0.0.1", 4000)),
        (SAGEMAKER | OPEN_MPI | SMDDP, DistributedEnv(3, 4, 1, "algo-1", smddp=True)),
        ({"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"}, DistributedEnv(1, 2, 1)),
        (SLURM | {"SLURM_STEP_NODELIST": "gpu[03-05,9],login"}, DistributedEnv(5, 8, 1, "gpu03", 29507)),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}, DistributedEnv()),
    ],
    ids=["python", "torchrun", "a-process-a-host", "local-hosts", "smddp", "mpich", "srun", "sbatch-without-srun"],
)
def test_the_rank_and_address_under(env, expected):
    assert find_distributed_env(env) == expected


def test_mpi_on_several_hosts_asks_for_the_first_hosts_name():
    with pytest.raises(RuntimeError, match="Set MASTER_ADDR"):
        find_distributed_env(OPEN_MPI)


@pytest.mark.job
def test_ranks_meet_on_mpis_variables_and_a_second_init_is_the_same_job(tmp_path):
    source = """
import os, pytest
for ours, mpis in (("RANK", "RANK"), ("WORLD_SIZE", "SIZE"), ("LOCAL_RANK", "LOCAL_RANK")):
    os.environ["OMPI_COMM_WORLD_" + mpis] = os.environ.pop(ours)
from launcher import runtime
job = runtime.init(3)
assert runtime.init() is runtime.init(3) is job
with pytest.raises(RuntimeError, match="other arguments"):
    runtime.init(4)
assert job.gather(job.local_rank) == [0, 1]
"""
    run_source(tmp_path, source, 2)


@pytest.mark.job
def test_plain_python_saves_only_where_it_is_told_to(tmp_path):
    source = """
import os, torch
del os.environ["RANK"], os.environ["SM_MODEL_DIR"]
from launcher import runtime
job = runtime.init()
model = job.wrap(torch.nn.Linear(1, 1))
print("steps", [step.index for step in job.loop(range(100), epochs=1, state={"model": model})])
assert job.save_model(model).exists()
"""
    assert "No checkpoints: set LAUNCH_CHECKPOINT_DIR" in run_source(tmp_path / "none", source).log
    env = {"LAUNCH_CHECKPOINT_DIR": str(tmp_path / "kept")}
    assert "steps [0, 1, 2, 3]" in run_source(tmp_path / "first", source, env=env).log
    assert "steps []" in run_source(tmp_path / "second", source, env=env).log

    def as_sagemaker(layout):
        layout.config.mkdir()
        layout.checkpoint_config.write_text('{"LocalPath": "/opt/ml/saved"}')

    assert list((run_source(tmp_path / "toolkit", source, prepare=as_sagemaker).layouts[0].root / "saved").iterdir())


def finish_under_torchrun(folder, source):
    """Unlike a forked rank, these go through Python's own shutdown."""
    (folder / "train.py").write_text(source)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    env = {**os.environ, "LAUNCH_CHECKPOINT_DIR": "kept", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [*command, f"--master-port={free_port()}", "train.py"], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr


@pytest.mark.job
def test_under_real_torchrun_a_loop_left_open_finishes_its_save_and_exits_quietly(tmp_path):
    source = """
import torch
from launcher import runtime
job = runtime.init()
loop = job.loop(range(640), epochs=1, state={"model": job.wrap(torch.nn.PReLU())}, workers=1)
next(loop).milestone()
next(loop)
"""
    finish_under_torchrun(tmp_path, source)
    assert len(list(tmp_path.glob("kept/step-000000001-*/manifest.json"))) == 1


@pytest.mark.job
@pytest.mark.parametrize(
    ("first", "last"),
    [("", ""), ("", "dist.destroy_process_group()"), ("dist.init_process_group('gloo')", "print(flush=True)")],
    ids=["our-group", "destroyed-by-the-script", "made-by-the-script"],
)
def test_a_finished_rank_is_not_aborted_by_a_gloo_thread_that_waits_for_the_gil(tmp_path, first, last):
    source = f"""
import sys, time, torch, torch.distributed as dist
from launcher import runtime
{first}
job = runtime.init()
model = job.wrap(torch.nn.PReLU())
# As on a busy machine, gloo's thread gets no turn to free these tensors before the script ends.
sys.setswitchinterval(60)
dist.all_reduce_coalesced([torch.ones(1) for _ in range(2000)], async_op=True)
end = time.monotonic() + 1
while time.monotonic() < end:
    pass
{last}
"""
    finish_under_torchrun(tmp_path, source)


def test_flags_override_the_spec_aloud_and_defaults_stay_out_of_what_the_spec_sets():
    said = []
    defaults = {"global_batch": 64, "base_lr": 1.0, "base_batch": 64, "rule": "linear"}
    merged = merge_scaling({"device_batch": 4, "base_lr": None}, {"device_batch": 8}, defaults, said.append)
    assert merged == {"device_batch": 4, "base_lr": 1.0, "base_batch": 64, "rule": "linear"}
    assert said == ["The script sets scaling.device_batch to 4, which overrides the spec's 8."]
    assert merge_scaling({}, {"base_lr": 0.1}, defaults, said.append) == {"global_batch": 64, "base_lr": 0.1}


@pytest.mark.parametrize("flags", [{"lr": 1}, {"global_batch": 0}, {"base_batch": 1.5}, {"rule": "x"}, {"base_lr": -1}])
def test_bad_scaling_names_its_key(flags):
    with pytest.raises(ScalingError, match=f"scaling.{next(iter(flags))}: "):
        merge_scaling(flags, {}, {}, print)
