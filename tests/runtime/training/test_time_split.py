"""Where the ranks say that their time went. The scripts sleep, so no figure depends on the machine's speed."""

import pytest

from launcher.runtime.training.time_split import RankTimes, next_exchange, summed_up
from tests.support.ranks import run_source

SCRIPT = """
import time, torch
from launcher import runtime
job = runtime.init(scaling={{"device_batch": 2}})

class Samples:
    def __len__(self):
        return 36
    def __getitem__(self, index):
        time.sleep(0.01)
        return torch.randn(2)

model = job.wrap(torch.nn.Sequential(torch.nn.Linear(2, 2), {layer}))
for step in job.loop(Samples(), epochs=1):
    for batch in step:
        time.sleep(0.3 * (job.rank == {slow}))
        step.backward(model(batch).sum())
"""


@pytest.mark.job
@pytest.mark.parametrize(("layer", "slow"), [("", 2), ("torch.nn.BatchNorm1d(2)", 0)], ids=["gradients", "buffers"])
def test_the_rank_that_the_others_wait_for_is_found(tmp_path, layer, slow):
    *_, event = run_source(tmp_path, SCRIPT.format(layer=layer, slow=slow), 3).events("time")
    assert (event["step"], event["steps"], event["slowest_rank"]) == (6, 5, slow)
    assert event["slowest_lag"] > 0.75 and event["peers"] > 0.5 and event["data"] >= 0.1
    assert event["data"] + event["peers"] < event["seconds"]


@pytest.mark.parametrize(
    ("step_seconds", "exchanges"),
    [(0.0001, [1, 65, 4161, 20001]), (0.03, [1, 65, 130, 260]), (0.3, [1, 7, 14, 28]), (20, [1, 2, 4, 7])],
)
def test_the_ranks_meet_first_for_a_report_and_then_ever_less_often(step_seconds, exchanges):
    assert [next_exchange(steps, steps * step_seconds) for steps in exchanges[:-1]] == exchanges[1:]


def test_waiting_for_a_rank_that_saves_counts_as_saving():
    event = summed_up(9, 8, [RankTimes(10, 1, 0.5, 4), RankTimes(10, 1, 4.5, 0)], knows_peers=True)
    assert (event.saving, event.peers, event.slowest_lag) == (4, 0.5, 0)
