"""Whether the hosts train one model."""

import pytest

from launcher.workflows.prepare import load

JOIN = "import os, torch.distributed as dist\ndist.init_process_group({})\n"
HOSTS = "hosts = json.loads(os.environ['SM_HOSTS'])\nrank = hosts.index(os.environ['SM_CURRENT_HOST'])\n"
LOCAL_RANK = "local = int(os.environ['LOCAL_RANK'])\n"
SPAWN = "def work(i):\n dist.init_process_group('gloo', rank=i)\nmp.spawn(work, nprocs=4)\n"
PARTS = "def start():\n dist.init_process_group()\ndef other():\n mp.spawn(start)\n"

# The script, the distribution, and whether the spec says that hosts would train copies.
SCRIPTS = {
    "torchrun's group": (JOIN.format(""), "ddp", False),
    "joined in a module": ("from parts import start as go\ngo()", "ddp", False),
    "a module whose join is never called": ("import parts", "none", True),
    "only asks whether there is a group": ("import torch.distributed as d\nd.is_initialized()", "none", True),
    "Accelerate": ("from accelerate import Accelerator\nAccelerator()", "ddp", False),
    "only Accelerate's seed": ("from accelerate.utils import set_seed\nset_seed(1)", "none", True),
    "TRL": ("import trl\ntrl.SFTTrainer().train()", "ddp", False),
    "Lightning": ("import lightning as L\nL.Trainer().fit()", "ddp", False),
    "a rank from SM_HOSTS": (HOSTS + JOIN.format("rank=rank"), "none", False),
    "RANK set from SM_HOSTS": (HOSTS + "os.environ['RANK'] = str(rank)\n" + JOIN.format(""), "none", False),
    "SM_HOSTS only for a message": (HOSTS + JOIN.format(""), "ddp", False),
    "SM_HOSTS with LOCAL_RANK": (HOSTS + LOCAL_RANK + JOIN.format("rank=rank * 8 + local"), "ddp", False),
    "spawns on one host": (SPAWN, "none", True),
    "spawns on each of SM_HOSTS": (HOSTS + SPAWN, "none", False),
    "spawns and meets at localhost": (HOSTS + "os.environ['MASTER_ADDR'] = 'localhost'\n" + SPAWN, "none", True),
    "spawns unless torchrun did": (JOIN.format("") + "if 'LOCAL_RANK' not in os.environ: mp.spawn(f)", "ddp", False),
    "a rank that spawns helpers": (JOIN.format("") + "mp.spawn(decode)", "ddp", False),
    "starts torchrun": (HOSTS + "subprocess.run(['torchrun', 'inner.py'])", "none", False),
    "only speaks of torchrun": ("'''torchrun train.py'''\nsubprocess.run(['ls'])\nAccelerator()", "ddp", False),
}


@pytest.mark.parametrize(("script", "distribution", "copies"), SCRIPTS.values(), ids=SCRIPTS)
def test_the_distribution_fits_the_way_that_the_script_gets_its_rank(init, script, distribution, copies):
    written = init({"train.py": script, "parts.py": PARTS})
    assert (written.spec.distribution, "each train a copy" in written.text) == (distribution, copies)


def test_spot_is_offered_under_framework_and_is_on_once_the_line_is_uncommented(init, tmp_path):
    assert not init(SCRIPTS["TRL"][0]).spec.spot
    path = tmp_path / "job.yaml"
    path.write_text(path.read_text().replace("# spot:", "spot:"))
    assert load(path).spot


def test_spot_is_not_offered_to_a_script_that_may_not_resume(init):
    assert "spot" not in init(JOIN.format("")).text


def test_a_script_that_is_told_its_cluster_by_options_is_told(init):
    spec = init("""
parser.add_argument("--world-size", type=int, default=-1)
parser.add_argument("--rank", type=int, default=-1)
parser.add_argument("--dist-url", default="tcp://127.0.0.1:23456")
parser.add_argument("--backend")
parser.add_argument("--multiprocessing-distributed", action="store_true")
def work(gpu):
    dist.init_process_group(args.backend, args.dist_url, rank=args.rank * 8 + gpu)
if args.multiprocessing_distributed:
    mp.spawn(work, nprocs=8)
""").spec
    assert (spec.distribution, spec.args) == ("none", ["--multiprocessing-distributed"])
    told = {"world-size": "${hosts}", "rank": "${host_rank}", "dist-url": "env://", "backend": "gloo"}
    assert spec.hyperparameters == told


def test_the_switch_that_guards_the_join_is_given_and_no_rank_is_fixed(init):
    written = init("""
parser.add_argument("--ddp", action="store_true")
parser.add_argument("--local_rank", type=int, default=0)
def setup(): dist.init_process_group()
if args.ddp: setup()
""")
    assert (written.spec.args, written.spec.hyperparameters) == (["--ddp"], {})
    assert "expects --local_rank" in written.said


def test_fabric_is_told_of_the_other_hosts(init):
    spec = init("import lightning as L\nL.Fabric(devices=1).launch()").spec
    assert (spec.distribution, spec.env) == ("ddp", {"LT_NUM_NODES": "${hosts}", "LT_DEVICES": "auto"})


def test_a_local_run_does_without_a_gpu(init):
    written = init("p.add_argument('--device', default='cuda:0')\np.add_argument('--backend', default='nccl')")
    assert written.spec.hyperparameters == {"device": "cuda:0", "backend": "nccl"}
    assert written.local.hyperparameters == {"device": "cpu", "backend": "gloo"}


@pytest.mark.parametrize(
    ("script", "locally", "said"),
    [
        ("if 'RANK' in os.environ:\n init_process_group()\n torch.cuda.set_device(0)", "none", "one plain process"),
        ("if world_size > 1:\n init_process_group()\n DDP(m, device_ids=[0])", "ddp", "run it on one host"),
        ("init_process_group('nccl')", "ddp", "cannot run on a machine without one"),
    ],
)
def test_a_script_that_is_distributed_only_on_gpus_is_named(init, script, locally, said):
    written = init(script)
    assert (written.spec.distribution, written.local.distribution) == ("ddp", locally) and said in written.said
