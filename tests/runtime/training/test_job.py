"""The job's methods. Each script makes its own assertions, on every rank."""

import gzip
import io
import json
import math
import tarfile
import zlib

import pytest
import safetensors.torch
import torch

from launcher import runtime
from launcher.runtime.training.peers import Peers
from launcher.runtime.training.weights import load_weights
from tests.support.ranks import run_source

PREAMBLE = """
import copy, random, numpy, pytest, torch
from torch import nn
from launcher import runtime
"""


def check(folder, source, world=1, **options):
    return run_source(folder, PREAMBLE + source, world, **options)


@pytest.mark.job
@pytest.mark.parametrize(
    ("wrapping", "tolerance"), [("", 1e-6), ("reduce_dtype='bfloat16', bucket_mb=1", 2e-2), ("shard=nn.Linear", 1e-6)]
)
def test_the_gradient_is_the_global_batchs_mean_however_unevenly_it_is_dealt(tmp_path, wrapping, tolerance):
    source = f"""
job = runtime.init(scaling={{"global_batch": 11, "device_batch": 3}})
data = torch.randn(13, 4)
net = nn.Sequential(nn.Linear(4, 2))
reference, model = copy.deepcopy(net), job.wrap(net, {wrapping})
for step in job.loop(range(13), epochs=1):
    mine = []
    for indices in step:
        step.backward(model(data[indices]).square().mean())
        mine += indices.tolist()[: step.samples]
    everyones = sum(job.gather(mine), [])
    assert len(everyones) == len(set(everyones)) == (11, 2)[step.index]
    loss = reference(data[everyones]).square().mean()
    loss.backward()
    assert step.loss == pytest.approx(loss.item())
    gradient = net[0].weight.grad
    gradient = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
    torch.testing.assert_close(gradient, reference[0].weight.grad, atol={tolerance}, rtol=0)
    assert gradient.equal(gradient.bfloat16().float()) == ({tolerance} > 1e-3)
    model.zero_grad(), reference.zero_grad()
"""
    check(tmp_path, source, 3)


@pytest.mark.job
@pytest.mark.parametrize("shard", [None, "nn.Linear"])
def test_evaluation_counts_each_sample_once_with_rank_zeros_buffers(tmp_path, shard):
    source = f"""
job = runtime.init(scaling={{"device_batch": 4}})
net = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
plain, model = copy.deepcopy(net).eval(), job.wrap(net, shard={shard})
net[2].eval()
optimizer, held_out = torch.optim.SGD(model.parameters(), lr=0.1), torch.randn(7, 2)
for step in job.loop(torch.randn(24, 2), epochs=1):
    for batch in step:
        step.backward(model(batch).square().mean())
    step.update(optimizer, clip=0.1)
    with job.evaluating(model) as inner:
        outputs = [inner(batch) for batch in job.shard(held_out, batch_size=(2, 4)[step.index])]
    total = job.sum(count=sum(map(len, outputs)), sum=sum(output.sum() for output in outputs))
    assert (net[1].training, net[2].training) == (True, False)
    path = job.gather(job.save_model(model))[0]
    plain.load_state_dict(torch.load(path))
    assert total == {{"count": 7, "sum": pytest.approx(plain(held_out).sum().item(), abs=1e-5)}}
    assert not hasattr(net, "unshard") or net[0].weight.to_local().shape[0] < 4
other = job.wrap(copy.deepcopy(plain).apply(lambda part: getattr(part, "reset_parameters", int)()), shard={shard})
job.load_weights(other, path)
with job.evaluating(other) as inner:
    assert inner(held_out).equal(plain(held_out))
"""
    check(tmp_path, source, 3)


@pytest.mark.job
def test_random_draws_differ_between_samples_and_micro_batches_and_agree_around_them(tmp_path):
    source = """
def draw():
    return torch.rand(1).item(), random.random(), numpy.random.rand()

class Draws:
    __len__ = lambda self: 8
    __getitem__ = lambda self, index: draw()

job = runtime.init(scaling={"global_batch": 4, "device_batch": 1})
own, shared = [], []
for step in job.loop(torch.utils.data.Subset(Draws(), range(8)), epochs=2, collate=lambda samples: samples[0] + draw()):
    shared += draw()
    for batch in step:
        own += batch + draw()
    shared += draw()
assert job.gather(shared) == [shared] * 2
everything = sum(job.gather(own), shared)
assert len(set(everything)) == len(everything) == 16 * 9 + 4 * 6
"""
    check(tmp_path, source, 2)


@pytest.mark.job
def test_a_resume_loads_only_the_samples_that_it_trains_on(tmp_path):
    source = """
class Counting:
    loaded = 0
    __len__ = lambda self: 100
    def __getitem__(self, index):
        Counting.loaded += 1
        return index

job = runtime.init(scaling={"global_batch": 5})
indices = [step.index for step in job.loop(Counting(), steps=100, pause_after=3, state={"model": nn.PReLU()})]
print(indices, Counting.loaded)
"""
    env = {"LAUNCH_CHECKPOINT_DIR": str(tmp_path / "kept")}
    assert "[0, 1, 2] 15" in check(tmp_path / "first", source, env=env).log
    assert "[3, 4, 5] 15" in check(tmp_path / "second", source, env=env).log


@pytest.mark.job
def test_a_resume_passes_over_only_the_weights_that_its_checkpoint_replaces(tmp_path):
    torch.save(torch.nn.PReLU(init=7).state_dict(), tmp_path / "seven.pt")
    source = f"""
job, seven = runtime.init(), {str(tmp_path / "seven.pt")!r}
student, teacher = nn.PReLU(), nn.PReLU()
job.load_weights(student, "absent.pt" if job.resuming else seven)
job.load_weights(teacher, seven)
for step in job.loop(range(64), epochs=1, pause_after=1, state={{"model": student}}):
    student.weight.data += teacher.weight.data
print("trained to", student.weight.item())
job.load_weights(student, seven)
assert student.weight.item() == 7
"""
    env = {"LAUNCH_CHECKPOINT_DIR": str(tmp_path / "kept")}
    assert "trained to 14.0" in check(tmp_path / "first", source, env=env).log
    assert "trained to 21.0" in check(tmp_path / "second", source, env=env).log


@pytest.mark.job
def test_a_sharded_channel_is_not_divided_again_and_its_hosts_keep_step(tmp_path):
    source = """
job = runtime.init(scaling={"global_batch": 8, "device_batch": 1})
host = job.rank // 2
data = [range(8), range(100, 104)][host]
assert job.steps_per_epoch(data) == 2
seen = [index.item() for step in job.loop(data, epochs=1) for index in step]
assert sorted(sum(job.gather(seen), [])) == [*range(8), *sorted([*range(100, 104)] * 2)]
scored = [index.item() for index in job.shard(data, batch_size=1)]
assert sorted(sum(job.gather(scored), [])) == [*range(8), *range(100, 104)]
assert job.sum(seen=len(list(job.shard(range(5), batch_size=1))))["seen"] == 5
with pytest.raises(ValueError, match=r"a host has no samples \\(host 0: 3, host 1: 0\\)"):
    job.loop(range(0 if host else 3), epochs=1)
with pytest.raises(ValueError, match="rank 1: 8, rank 2: 4"):
    job.loop(data, epochs=1, per_host=False)
"""
    channels = {"train": {"S3DistributionType": "ShardedByS3Key"}, "val": {"S3DistributionType": "FullyReplicated"}}
    attempt = check(tmp_path, source, 4, hosts=2, env={"SM_INPUT_DATA_CONFIG": json.dumps(channels)})
    assert "Each host trains on its own samples (8, 4)" in attempt.log


@pytest.mark.job
def test_misuse_gets_a_clear_error(tmp_path):
    source = """
job = runtime.init(precision="float16", scaling={"global_batch": 4})
model = nn.PReLU()
assert job.channel("Train-2").name == "data" and job.hyperparameters == {"augment": False}

def refused(message, call):
    with pytest.raises(Exception, match=message):
        call()

def loop(data=range(8), body=list, **options):
    return lambda: [body(step) for step in job.loop(data, **{"epochs": 1, **options})]

refused("no input channel 'training'. The channels are Train-2", lambda: job.channel("training"))
refused("and name is 'run'", lambda: job.log(name="run"))
refused("no such module", lambda: job.wrap(model, shard=[nn.Linear]))
refused("no effect on a sharded model", lambda: job.wrap(model, shard=[nn.PReLU], bucket_mb=1))
refused("Use one of float32", lambda: job.wrap(model, reduce_dtype="int8"))
refused("not a map-style dataset", loop(torch.utils.data.DataLoader(range(8))))
refused("not a map-style dataset", loop(torch.utils.data.ChainDataset([])))
refused("the dataset is empty", loop([]))
refused("either epochs= or steps=", loop(steps=1))
refused("epochs=1.5", loop(epochs=1.5))
refused("drop_last leaves no step", loop(range(3), drop_last=True))
refused("group_by has 2 keys", loop(group_by=[0, 1]))
refused("Pass the object itself", loop(state={"model": model.state_dict()}))
refused("micro-batches once", loop(body=lambda step: (list(step), list(step))))
refused("belongs inside", loop(body=lambda step: step.backward(model.weight)))
refused("mean loss", loop(body=lambda step: [step.backward(model(batch.float())) for batch in step]))
refused("known only after", loop(body=lambda step: step.loss))
refused("Call step.update", loop(body=lambda step: [step.backward(model.weight) for batch in step]))
model.state_dict = lambda: {"source": object()}
refused("state model/source is a object", loop(state={"model": model}, body=lambda step: pytest.fail("too late")))
refused("only one job.loop", loop(state={"model": model}))
"""
    env = {
        "SM_CHANNELS": '["Train-2", "launch-job"]',
        "SM_CHANNEL_TRAIN-2": "/data",
        "SM_CHANNEL_LAUNCH-JOB": "/hidden",
        "SM_HPS": '{"augment": false}',
        "LAUNCH_CHECKPOINT_DIR": str(tmp_path / "kept"),
    }
    check(tmp_path, source, env=env)


@pytest.mark.job
def test_a_step_whose_gradient_would_depend_on_the_cluster_does_not_pass_in_silence(tmp_path):
    source = """
job, model = runtime.init(scaling={"global_batch": 4, "device_batch": 2}), nn.PReLU()
for step in job.loop(torch.ones(8), epochs=1, state={"model": model}):
    for batch in step:
        model(batch).mean().backward()
for step in job.loop(torch.ones(8), epochs=1):
    step.backward(model(next(iter(step))).mean())
"""
    log = check(tmp_path, source, expect=1).log
    assert log.count("did not call step.backward") == 1
    assert "only some of its micro-batches, and left 1" in log


@pytest.mark.job
def test_an_error_in_the_script_ends_the_rank_and_its_loader_workers(tmp_path):
    source = """
loop = runtime.init().loop(range(1000), epochs=1, workers=2)
for step in loop:
    list(step), 1 / 0
"""
    assert "ZeroDivisionError" in check(tmp_path, source, expect=1).log


def test_schedules_scale_each_groups_own_rate():
    groups = [{"params": [torch.zeros(1)], "lr": lr} for lr in (1.0, 10.0)]
    schedule = runtime.Schedule(torch.optim.SGD(groups), runtime.step_decay([6, 5], 0.1), warmup=4, warmup_from=0.2)
    rates = []
    for step in range(7):
        schedule.apply(step)
        rates.append(groups[0]["lr"])
        assert groups[1]["lr"] == pytest.approx(10 * rates[-1])
    assert rates == pytest.approx([0.2, 0.4, 0.6, 0.8, 1, 0.1, 0.01])
    curve = runtime.cosine(10, floor=0.1, start=2)
    expected = [1, 1, 0.55 + 0.45 * math.sqrt(0.5), 0.55, 0.1, 0.1]
    assert [curve(step) for step in (0, 2, 4, 6, 10, 99)] == pytest.approx(expected)


@pytest.fixture
def saved(tmp_path):
    """One model's weights, in every form."""
    weights = torch.nn.Linear(2, 3).state_dict()
    (tmp_path / "folder").mkdir()
    for name in ("folder/model.pt", "folder/best.pt"):
        torch.save(weights if "model" in name else {}, tmp_path / name)
    torch.save({"epoch": 3, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, tmp_path / "apex.pth.tar")
    safetensors.torch.save_file(weights, tmp_path / "w.safetensors")
    (tmp_path / "output").mkdir()
    with tarfile.open(tmp_path / "output" / "model.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "folder", ".")
    (tmp_path / "model.pt").symlink_to("epoch-3")
    with tarfile.open(tmp_path / "linked.tgz", "w:gz") as archive:
        archive.add(tmp_path / "folder/model.pt", "epoch-3")
        archive.add(tmp_path / "model.pt", "model.pt")
    return weights


@pytest.mark.parametrize(
    "source",
    ["folder/model.pt", "folder", "apex.pth.tar", "w.safetensors", "output/model.tar.gz", "output", "linked.tgz"],
)
def test_initial_weights_load_from(tmp_path, saved, source):
    model = torch.nn.Linear(2, 3)
    load_weights(model, str(tmp_path / source), Peers(), print, strict=True)
    assert model.weight.equal(saved["weight"])


def test_weights_that_do_not_fit_are_refused_or_listed(tmp_path, saved):
    model, said = torch.nn.Linear(5, 3), []
    with pytest.raises(ValueError, match=r"weight is \(3, 2\) and the model's is \(3, 5\)"):
        load_weights(model, str(tmp_path / "folder"), Peers(), print, strict=True)
    load_weights(model, str(tmp_path / "folder"), Peers(), said.append, strict=False)
    assert model.bias.equal(saved["bias"])
    assert "Left out: weight is" in said[0]
    with pytest.raises(ValueError, match="do not fit"):
        load_weights(torch.nn.BatchNorm1d(1), str(tmp_path / "folder"), Peers(), print, strict=False)


@pytest.mark.parametrize("name", ["pickled.pt", "text.pt", "text.safetensors", "text.tar.gz", "absent.pt", "."])
def test_unusable_weights_are_named(tmp_path, name):
    torch.save(torch.nn.PReLU(), tmp_path / "pickled.pt")
    for suffix in ("pt", "safetensors", "tar.gz"):
        (tmp_path / f"text.{suffix}").write_text("not weights at all")
    with pytest.raises((ValueError, FileNotFoundError), match=str(tmp_path / name)):
        load_weights(torch.nn.PReLU(), str(tmp_path / name), Peers(), print, strict=True)


@pytest.mark.parametrize("damage", ["a bit of the weights", "the compression"])
def test_weights_from_a_damaged_archive_are_refused(tmp_path, damage):
    model, packed = torch.nn.Linear(300, 300), io.BytesIO()
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(tmp_path / "model.safetensors", "model.safetensors")
    tar = packed.getvalue()
    if damage == "the compression":
        packer = zlib.compressobj(wbits=31)
        data = bytearray(packer.compress(tar[: len(tar) // 2]) + packer.flush(zlib.Z_FULL_FLUSH) + b"\xff" * 100)
    else:
        data = bytearray(gzip.compress(tar, compresslevel=0))
        data[data.index(tar[5000:5016])] ^= 1
    (tmp_path / "model.tar.gz").write_bytes(data)
    with pytest.raises(ValueError, match="is not a whole tar archive"):
        load_weights(model, str(tmp_path / "model.tar.gz"), Peers(), print, strict=True)


@pytest.mark.job
def test_a_steps_loss_stays_when_its_tensor_is_overwritten(tmp_path):
    source = """
job, weight = runtime.init(scaling={"device_batch": 1}), torch.ones((), requires_grad=True)
for step in job.loop(range(1), epochs=1):
    for _ in step:
        step.backward(loss := weight * 3)
    loss.detach().zero_()
    assert step.loss == 3
"""
    check(tmp_path, source)
