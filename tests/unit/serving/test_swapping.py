"""The policy and the mover, on layers that only count."""

import itertools
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_plugin.backends.gpu import RouteCounts
from moe_plugin.serving.swapping import mover as mover_module
from moe_plugin.serving.swapping import policy
from moe_plugin.serving.swapping.mover import Mover
from moe_plugin.serving.swapping.policy import Policy, Swap
from moe_plugin.util.errors import PluginError


class Ram:
    def __init__(self):
        self.absent, self.held = set(), []

    def hold(self, expert):
        self.held += [expert] * (expert not in self.absent)
        return expert not in self.absent

    def release(self, expert):
        self.held.remove(expert)


class Layer:
    """It insists that it is given what was copied for it."""

    def __init__(self, staging, experts=32, held=8, expert_bytes=100, staging_bytes=1000):
        self.experts, self.expert_bytes, self.staging_bytes = experts, expert_bytes, staging_bytes
        self.device_experts, self.routes, self._staging = list(range(held)), np.zeros(experts, int), staging
        self.is_broken, self.on_host = False, Ram()

    def route_counts(self):
        return RouteCounts(self.routes.copy(), 0, 0)

    def stage(self, expert, offset):
        assert offset + self.expert_bytes <= self.staging_bytes and expert in self.on_host.held
        self._staging[offset] = self, expert

    def is_staged(self):
        if self.is_broken:
            raise PluginError("the bus is down")
        return True

    def admit(self, expert, offset, evicted):
        assert self._staging[offset] == (self, expert) and expert not in self.device_experts
        self.device_experts[self.device_experts.index(evicted)] = expert


def serve(mover, layers, popularity, steps, seed=0):
    """Returns the number of swaps."""
    generator, before = np.random.default_rng(seed), mover.swaps
    for _ in range(steps):
        mover.step()
        for layer in layers:
            layer.routes += generator.multinomial(8, popularity / popularity.sum())
    return mover.swaps - before


def made(count=4, seconds_per_call=1, staging=None, **options):
    staging = {} if staging is None else staging
    layers = [Layer(staging, **options) for _ in range(count)]
    return Mover(layers, itertools.count(0, seconds_per_call).__next__), layers


LAST_ARE_HOT = np.repeat([1, 10], [24, 8])


def test_the_gpu_follows_the_traffic():
    mover, layers = made()
    for hot in (24, 8):
        serve(mover, layers, np.roll(LAST_ARE_HOT, hot - 24), 300)
        assert all(sorted(layer.device_experts) == list(range(hot, hot + 8)) for layer in layers)


@pytest.mark.parametrize(("margin", "thrashes"), [(policy.MARGIN, False), (0, True)])
def test_steady_traffic_does_not_thrash_even_if_all_experts_are_alike(margin, thrashes, monkeypatch):
    monkeypatch.setattr(policy, "MARGIN", margin)
    mover, layers = made()
    serve(mover, layers, np.ones(32), 500)
    assert (serve(mover, layers, np.ones(32), 1000, seed=1) / 1000 / len(layers) > 0.025) == thrashes


def test_an_expert_moves_only_once_it_is_in_ram():
    mover, (layer,) = made(1)
    layer.on_host.absent = {31}
    assert serve(mover, [layer], LAST_ARE_HOT, 200) and 31 not in layer.device_experts
    layer.on_host.absent = set()
    serve(mover, [layer], LAST_ARE_HOT, 200)
    assert 31 in layer.device_experts and layer.on_host.held == []


def test_swaps_keep_to_both_budgets():
    assert 100 < serve(*made(60, staging_bytes=10**6), LAST_ARE_HOT, 100) <= 200
    each = mover_module.BYTES_PER_SECOND // 4
    mover, layers = made(60, seconds_per_call=0.01, expert_bytes=each, staging_bytes=2 * each)
    assert 4 <= serve(mover, layers, LAST_ARE_HOT, 200) <= 10  # in two seconds


def test_a_long_prompt_is_soon_forgotten():
    mover, layers = made(1)
    layers[0].routes[:8] = 10**6
    serve(mover, layers, LAST_ARE_HOT, 400)
    assert sorted(layers[0].device_experts) == list(range(24, 32))


def test_movers_that_share_a_buffer_never_take_each_others_copies():
    pairs = [made(staging=staging) for staging in [{}] * 2]
    swaps = sum(serve(*pair, LAST_ARE_HOT, 1, seed) for seed in range(200) for pair in pairs)
    assert swaps >= 32


def test_after_three_failures_in_a_row_it_stops_trying(log):
    mover, layers = made(1)
    layers[0].is_broken = True
    assert serve(mover, layers, LAST_ARE_HOT, 200) == 0
    assert mover.failures == 3 and "stay where they are from now on, because the bus is down" in log.text


def test_a_swap_that_fails_at_its_last_step_ends_swapping_and_not_the_server(log):
    mover, layers = made(1)
    layers[0].admit = Mock(side_effect=PluginError("the queue is full"))
    assert serve(mover, layers, LAST_ARE_HOT, 200) == 0
    assert layers[0].admit.call_count == 1 and "from now on, because the queue is full" in log.text


@given(
    st.lists(st.lists(st.tuples(st.integers(0, 1000), st.booleans()), min_size=1, max_size=9), min_size=1),
    st.integers(0, 9),
)
def test_any_proposal_can_be_carried_out_and_gains(layers, most):
    chooser = Policy([len(layer) for layer in layers])
    chooser.observe([np.array([count for count, _ in layer]) for layer in layers])
    held = [[expert for expert, (_, is_held) in enumerate(layer) if is_held] for layer in layers]
    swaps = chooser.propose(held, most)
    assert len(swaps) <= most
    assert len({(index, expert) for index, *pair in swaps for expert in pair}) == 2 * len(swaps)
    for index, expert, evicted in swaps:
        assert evicted in held[index] and expert not in held[index]
        assert layers[index][expert][0] > layers[index][evicted][0]


def test_the_largest_gain_comes_first():
    chooser = Policy([3, 3])
    chooser.observe([np.array([0, 10, 20]), np.array([0, 30, 0])])
    assert chooser.propose([[0], [0]], 5) == [Swap(1, 1, 0), Swap(0, 2, 0)]
