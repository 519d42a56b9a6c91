"""Each guard names what is wrong, and leaves alone what is meant."""

import gc
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from launcher.contract.catalog import stored_checkpoints
from launcher.contract.storage import FolderStore
from launcher.runtime.training.fingerprint import fingerprints
from launcher.runtime.training.state.inventory import Census
from tests.support.ranks import Run, run_source

HOLDER = """
class Holder:
    value = None
    def state_dict(self): return {"value": self.value}
    def load_state_dict(self, saved): self.value = saved["value"]
state["holder"] = holder = Holder()
"""
# On a busy machine, the search for late objects uses up its share of the time before a short run has made any.
UNHURRIED = """
from launcher.runtime.training.guards import omissions
omissions._FIRST_SEARCH_SECONDS += 600
"""
TEMPERATURE = """
temperature = nn.Parameter(torch.ones(()) {})
optimizer.param_groups[0]["params"].append(temperature)
"""
PART = """
Holder.value = property(lambda _: {key: each for key, each in net.state_dict().items() if "running" not in key})
del state["model"]
"""
PROBE = """
probe = nn.PReLU()
state["probing"] = torch.optim.SGD(probe.parameters(), lr=0.1)
"""
EMA = "ema = torch.optim.swa_utils.AveragedModel(net)\n"


def warnings_in(attempt):
    return [line for line in attempt.log.splitlines() if line.startswith("Warning")]


@pytest.mark.job
@pytest.mark.parametrize(
    ("options", "message", "last_stored"),
    [
        (
            {"during": "if step.index == 8 and job.rank == 1: net[4].bias.data.view(torch.int32)[1] ^= 1 << 9"},
            "model/4.bias differs between the ranks after step 9 (ranks 0, 2 against rank 1)",
            6,
        ),
        (
            {"during": "if step.index == 8 and job.rank == 0: optimizer.state[net[0].bias]['momentum_buffer'] += 1"},
            "optimizer/state/1/momentum_buffer differs between the ranks after step 9 (rank 0 against ranks 1, 2)",
            6,
        ),
        (
            {"before": EMA + "state['ema'] = ema", "during": "ema.module[0].bias.data += loss.item()"},
            "ema/module.0.bias differs between the ranks after step 1",
            None,
        ),
        (
            # The warm-up's first step has an LR of 0, and moves nothing.
            {"before": TEMPERATURE.format(""), "loss": "loss * temperature", "momentum": 0},
            "temperature differs between the ranks after step 2 (rank 0 against rank 1 against rank 2), as do",
            None,
        ),
        ({"before": "model = net"}, "Call the model that job.wrap returned", None),
    ],
    ids=["one-bit", "optimizer", "average", "not-wrapped", "inner-model"],
)
def test_replicas_that_differ_fail_the_job_before_they_are_saved(tmp_path, options, message, last_stored):
    run = Run(tmp_path, every=3, **options)
    failed = run.start(3).finish(1)
    assert failed.log.count(message) == 3
    assert max((each.step for each in stored_checkpoints(FolderStore(run.bucket))), default=None) == last_stored


BY_HAND = """
model = nn.Linear(8, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for each in model.parameters():
    each.register_hook(lambda own: sum(job.gather(own)) / job.world_size)
state = {"model": model, "optimizer": optimizer, "best": best}
del net, schedule
"""
ATTACK = """
noise = torch.zeros(8, requires_grad=True)
noise.grad = torch.full((8,), float(job.rank))
torch.optim.Adam([noise]).step()
"""


@pytest.mark.job
@pytest.mark.parametrize(
    "options",
    [
        {"batch_norm": True, "before": EMA + "state['ema'] = ema", "during": "ema.update_parameters(net)"},
        {
            "batch_norm": True,
            "before": HOLDER,
            "during": "holder.value = __import__('copy').deepcopy(net.state_dict())",
        },
        {"shard": True},
        {"before": BY_HAND + "best._model = model"},
        {"during": ATTACK},
        {"batch_norm": True, "before": "model = torch.compile(model, backend='aot_eager')", "epochs": 1},
    ],
    ids=["batch-norm", "batch-norm-in-a-copy", "shards", "averaged-by-hand", "an-optimizer-for-one-batch", "compiled"],
)
def test_no_alarm_for(tmp_path, options):
    assert warnings_in(Run(tmp_path, **options).start(2).finish()) == []


@pytest.mark.job
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"before": "del state['optimizer']"}, "the optimizer `optimizer` (SGD) steps, but is not in `state`"),
        ({"during": "if step.index == 5: fresh = torch.optim.Adam(net.parameters()); fresh.step()"}, "`fresh` (Adam)"),
        ({"during": "if step.index == 6: " + EMA}, "`ema` (AveragedModel) was made after the loop began"),
        (
            {"before": HOLDER + "del state['holder']", "during": "if step.index == 9: holder = Holder(); holder.a = 1"},
            "`holder` (Holder) was made after the loop began",
        ),
        (
            {"before": HOLDER + "stages = [Holder]", "during": "if step.index == 6: late = stages.pop()(); late.a = 1"},
            "`late` (Holder) was made after the loop began",
        ),
        ({"before": EMA, "during": "step.index == 10 and ema.update_parameters(net)"}, "`ema` (AveragedModel) changes"),
        (
            {"during": "if step.index == 6: late = torch.optim.lr_scheduler.StepLR(optimizer, 2)"},
            "`late` (StepLR) was made after the loop began",
        ),
        ({"before": HOLDER + PART, "batch_norm": True}, "changes during training (module.1.running_mean)"),
        ({"before": "del state['best']"}, "`best` (Best), from job.best, is not in `state`"),
        ({"before": "del state['schedule']"}, "`schedule` (Schedule) is not in `state`, so the loop does not apply it"),
        ({"before": "del state['schedule']", "scheduler": "torch"}, "`schedule` (ExponentialLR) is not in `state`"),
        (
            {"before": "del state['model']"},
            "`model` (DistributedDataParallel) changes during training (module.0.weight)",
        ),
        ({"before": EMA, "during": "ema.update_parameters(net)"}, "`ema` (AveragedModel) changes during training"),
        (
            {"before": HOLDER + "del state['holder']", "during": "holder.value = step.index + 0.123"},
            "`holder` (Holder) changes",
        ),
        (
            {"before": HOLDER, "during": "holder.value = job.rank"},
            "holder/value differs between the ranks after step 1",
        ),
        (
            {"before": EMA + "state['ema'] = ema", "during": "job.is_main and ema.update_parameters(net)"},
            "Only rank 0's can be saved",
        ),
        (
            {"before": HOLDER, "during": "holder.value = __import__('collections').defaultdict(int)"},
            "state holder/value is a defaultdict, and would come back as a dict",
        ),
        (
            {"during": "if step.index == 2: net[0].register_buffer('mask', torch.ones(1))"},
            "model has gained or lost 0.mask",
        ),
        (
            {
                "loss": "(step.index == 0 and step._context.own_loss and step.update(idle), loss)[1]",
                "before": "state['idle'] = idle = torch.optim.SGD([nn.Parameter(torch.ones(1))])",
            },
            "steps inside",
        ),
    ],
    ids=lambda each: each.replace(" ", "-")[:40] if isinstance(each, str) else "",
)
def test_one_warning_names_what_only_might_be_wrong(tmp_path, options, message):
    options = options | {"before": UNHURRIED + options.get("before", "")}
    (warning,) = warnings_in(Run(tmp_path, **options).start(2).finish())
    assert message in warning


@pytest.mark.job
@pytest.mark.parametrize(
    ("before", "making"),
    [
        ("", "late = nn.Linear(1, 1)"),
        ("import abc", "late = type('Fresh', (abc.ABC,), {'state_dict': lambda _: {}})(); late.a = 1"),
        (
            HOLDER + "stages, began = [Holder], time.monotonic(); omissions._SEARCH_AFTER_SECONDS = 0",
            "late = stages.pop()(); late.a = 1; time.sleep(time.monotonic() - began)",
        ),
    ],
    ids=["a-known-class", "a-new-class", "hidden-from-the-census"],
)
def test_a_late_object_is_named_in_an_attempt_that_never_gets_to_its_last_save(tmp_path, before, making):
    during = f"if step.index == 6: {making}\nif step.index == 9: raise SystemExit(1)"
    failed = Run(tmp_path, every=3, before=UNHURRIED + "import time\n" + before, during=during).start(1).finish(1)
    (warning,) = warnings_in(failed)
    assert "`late`" in warning


@pytest.mark.job
def test_the_last_save_names_a_late_object_though_the_search_has_had_its_share_of_the_time(tmp_path):
    before = UNHURRIED + "omissions._FIRST_SEARCH_SECONDS = -600"
    (warning,) = warnings_in(Run(tmp_path, before=before, during="if step.index == 6: " + EMA).start(1).finish())
    assert "`ema` (AveragedModel) was made after the loop began" in warning


@pytest.mark.job
def test_slow_searches_between_the_saves_leave_the_saves_their_share_of_the_time(tmp_path):
    before = """
import time
from launcher.runtime.training.guards import omissions
search = omissions.stateful_objects
omissions.stateful_objects = lambda: time.sleep(0.6) or search()
"""
    during = (
        f"if step.index == 0: passing = nn.ReLU()\nif step.index == 1: {EMA}if step.index == 3: raise SystemExit(1)"
    )
    (warning,) = warnings_in(Run(tmp_path, every=3, before=before, during=during).start(1).finish(1))
    assert "`ema` (AveragedModel) was made after the loop began" in warning


@pytest.mark.job
def test_no_alarm_for_a_model_that_is_gone_by_the_next_save(tmp_path):
    during = f"if step.index == 0: {EMA}if step.index == 1: del ema"
    assert warnings_in(Run(tmp_path, every=3, during=during).start(1).finish()) == []


@pytest.mark.job
def test_only_the_last_save_searches_all_objects_if_none_has_come(tmp_path):
    before = """
search = omissions.stateful_objects
omissions.stateful_objects = lambda: print("searching after", step.index + 1, flush=True) or search()
"""
    attempt = Run(tmp_path, every=2, before=UNHURRIED + before).start(1).finish()
    searches = {int(line.split()[-1]) for line in attempt.log.splitlines() if line.startswith("searching")}
    assert searches - {1} == {max(attempt.metric("loss"))}


def test_the_census_keeps_no_class_alive():
    class Passing:
        def state_dict(self): ...

    census, reference = Census(), weakref.ref(Passing)
    assert id(Passing) in census.take()
    del Passing
    gc.collect()
    assert reference() is None


@pytest.mark.job
def test_what_the_first_step_puts_in_the_state_and_cannot_be_stored_is_refused_then(tmp_path):
    failed = Run(tmp_path, every=300.0, before=HOLDER, during="holder.value = object()").start(2).finish(1)
    assert failed.log.count("state holder/value is a object") >= 2
    assert list(failed.metric("loss")) == [1]


@pytest.mark.job
def test_a_probe_that_each_rank_trains_by_itself_goes_on_with_a_warning(tmp_path):
    during = "probe.weight.grad = loss.detach()[None]; state['probing'].step()"
    attempt = Run(tmp_path, before=PROBE, during=during).start(2).finish()
    assert "Warning: probe/weight differs between the ranks after step 1" in attempt.log


@pytest.mark.job
def test_gradients_that_each_rank_carries_by_itself_are_warned_of(tmp_path):
    source = """
import torch
from launcher import runtime
job = runtime.init(scaling={"device_batch": 2})
model = job.wrap(torch.nn.Linear(2, 1))
for step in job.loop(torch.randn(8, 2), epochs=1, state={"model": model}):
    with model.no_sync():
        for batch in step:
            step.backward(model(batch).mean())
"""
    attempt = run_source(tmp_path, source, 2, env={"LAUNCH_CHECKPOINT_DIR": str(tmp_path / "kept")})
    assert "the gradient that outlives the step for model/weight differs between the ranks" in attempt.log


def test_a_compressed_sparse_tensor_is_not_made_dense():
    graphs = [torch.sparse_coo_tensor([[1], [to]], [1.0], (10**6, 10**6)).to_sparse_csr() for to in (2, 3)]
    assert len(set(fingerprints(zip("ab", graphs, strict=True)).values())) == 2


@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.uint8]),
    st.integers(2, 5000),
    st.data(),
)
def test_a_fingerprint_changes_with_any_bit_and_not_with_the_layout(dtype, size, data):
    tensor = torch.arange(2 * size).remainder(251).to(dtype).view(size, 2)
    flipped = tensor.clone()
    raw = flipped.view(-1).view(torch.uint8)
    raw[data.draw(st.integers(0, len(raw) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    found = fingerprints(
        {"own": tensor, "moved": tensor.t().contiguous().t(), "bit": flipped, "swapped": tensor.flip(1)}.items()
    )
    assert found["own"] == found["moved"] != found["bit"]
    assert found["own"] != found["swapped"]
