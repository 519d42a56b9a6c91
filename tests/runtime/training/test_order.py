from itertools import chain, islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher.contract.scaling import resolve_scaling
from launcher.runtime.training.data.feed import Feed, Share, plan_order
from launcher.runtime.training.data.order import Cursor, SampleOrder, number_keys, shuffled


@st.composite
def orders(draw):
    global_batch = draw(st.integers(1, 12))
    drop_last = draw(st.booleans())
    length = draw(st.integers(global_batch if drop_last else 1, 60))
    return SampleOrder(length, global_batch, draw(st.integers(1, global_batch)), drop_last)


@given(orders())
def test_an_epoch_covers_each_place_once(order):
    steps = list(islice(order.steps(Cursor()), order.steps_per_epoch))
    places = [place for step in steps for batch in step.micro_batches for place in batch]
    assert places == list(range(order.length - order.length % order.global_batch * order.drop_last))
    assert [step.ends_epoch for step in steps] == [False] * (len(steps) - 1) + [True]


@given(orders(), st.integers(0, 100))
def test_the_cursor_alone_decides_what_follows(order, done):
    steps = list(islice(order.steps(Cursor()), done + 20))
    assert list(islice(order.steps(steps[done].start), 20)) == steps[done:]
    assert order.position(steps[done].start) == done


@given(orders(), st.integers(1, 12), st.integers(0, 30))
def test_after_a_change_of_batch_the_steps_left_end_with_the_last_epoch(order, batch, done):
    cursor = next(islice(order.steps(Cursor()), done, None)).start
    changed = SampleOrder(order.length, min(batch, order.length), 1, order.drop_last)
    *_, last = islice(changed.steps(cursor), changed.steps_left(cursor, cursor.epoch + 2))
    assert (last.end.epoch, last.end.offset) == (cursor.epoch + 2, 0)


@given(orders(), st.integers(1, 7))
def test_ranks_run_equally_many_micro_batches_and_none_twice(order, world_size):
    for step in islice(order.steps(Cursor()), order.steps_per_epoch):
        hands = [step.dealt_to(rank, world_size) for rank in range(world_size)]
        assert len(set(map(len, hands))) == 1
        assert sorted(filter(None, chain(*hands)), key=min) == step.micro_batches


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=80), st.integers(1, 6), st.integers(0, 2**32 - 1))
def test_groups_mix_only_in_what_is_left_over(keys, size, seed):
    order = shuffled(seed, len(keys), len(keys), number_keys(keys), (size,))
    assert sorted(order) == list(range(len(keys)))
    pure = sum(keys.count(key) // size for key in "abc")
    assert all(len({keys[index] for index in order[run * size : (run + 1) * size]}) == 1 for run in range(pure))


@pytest.mark.parametrize("settings", [{"global_batch": 12}, {"global_batch": 14, "device_batch": 4}])
def test_grouped_steps_are_pure_and_the_same_on_any_world_size(settings):
    def micro_batches(world_size):
        for rank in range(world_size):
            share = Share(rank, world_size, 0, [200])
            order = plan_order(share, resolve_scaling(settings, world_size), settings, drop_last=False)
            feed = Feed(0, share, order, np.arange(200) % 2)
            for step in islice(order.steps(Cursor()), 10):
                real = zip(feed.mine(step), feed.requests([step]), strict=True)
                yield from ((step.start.step, request.indices) for places, request in real if places)

    def samples(world_size):
        return sorted((step, index) for step, indices in micro_batches(world_size) for index in indices)

    assert samples(1) == samples(2) == samples(3)
    assert all(len({index % 2 for index in indices}) == 1 for _, indices in micro_batches(3))


def test_the_order_of_a_seed_never_changes_between_releases():
    order = SampleOrder(10, 10, 10)
    [request] = Feed(1, Share(0, 1, 0, [10]), order, None).requests(islice(order.steps(Cursor()), 1))
    assert request.indices == [8, 3, 5, 4, 7, 6, 2, 9, 0, 1]
