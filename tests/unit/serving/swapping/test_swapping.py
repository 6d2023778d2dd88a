"""The forecast, the policy and the mover, on layers that only count, and the command that replays routes."""

import json
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moe_plugin.backends.gpu.uploads import VACANT
from moe_plugin.serving.swapping import ledger, policy
from moe_plugin.serving.swapping import mover as mover_module
from moe_plugin.serving.swapping.forecast import Forecast, RouteRates
from moe_plugin.serving.swapping.mover import Mover
from moe_plugin.serving.swapping.policy import Swap
from moe_plugin.util.errors import PluginError
from support.selection.marks import exhaustive_row
from support.tools import ROOT

sys.path.append(str(ROOT / "benchmarks"))
import placement
from replay import caches, traffic
from replay.machine import CountingLayer, Machine, replay

LAYERS, EXPERTS, HELD, TOP_K = 8, 128, 32, 8


def topic(tokens, seed=0, skew=1.2, experts=EXPERTS, top_k=TOP_K):
    return traffic.topic(np.random.default_rng(seed), (tokens, LAYERS, top_k), experts, skew)


def best_fixed_rate(routes, experts=EXPERTS):
    counts = [np.bincount(routes[:, layer].ravel(), minlength=experts) for layer in range(routes.shape[1])]
    return np.sort(counts)[:, -experts // 4 :].sum() / routes.size


def rates_of(routes, tokens, experts=EXPERTS, **options):
    """Hits and uploads among those tokens, for each route."""
    outcome = replay(routes, experts, experts // 4, Machine(), **options)
    return [each[tokens].mean() / routes[0].size for each in outcome]


class Server:
    def __init__(self, machine=None, clock=float, sizes=((EXPERTS, HELD),) * LAYERS):
        self.layers = [CountingLayer(*size, machine or Machine()) for size in sizes]
        self.mover = Mover(self.layers, clock)
        self.link = self.layers[0].link

    def serve(self, steps, carried=1e12):
        """Returns the share of the routes that were hits."""
        hits = 0
        for step in steps:
            self.mover.step()
            hits += sum(
                layer.run(step[..., index, :].reshape(-1, TOP_K)).sum() for index, layer in enumerate(self.layers)
            )
            self.link.carry(carried)
        return hits / steps.size


@pytest.mark.parametrize(("experts", "top_k"), [(32, 8), (128, 4), (384, 8)])
@pytest.mark.parametrize("step_tokens", [1, 2, 5])
def test_it_recovers_within_64_tokens_of_a_change_and_then_settles(experts, top_k, step_tokens):
    old, new = (topic(400, seed, experts=experts, top_k=top_k) for seed in (0, 1))
    routes, best = np.concatenate([old, new]), best_fixed_rate(new, experts)
    machine = Machine(2_500_000 * 32 // experts)  # or the link would decide, with so few layers
    hits, uploads = (each / routes[0].size for each in replay(routes, experts, experts // 4, machine, step_tokens))
    assert hits[400:404].mean() < 0.6 * best and hits[464:496].mean() > 0.9 * best
    assert hits[700:].mean() > 0.93 * best and uploads[700:].mean() < 0.06


def test_routes_that_cannot_be_foretold_move_nothing():
    assert rates_of(topic(300, skew=0), slice(30, None))[1] < 0.001


def short_topics(tokens_a_topic):
    return np.concatenate([topic(tokens_a_topic, seed) for seed in range(384 // tokens_a_topic)])


def extra_reads(routes, upload_reads, step_tokens):
    """What moving costs beyond the credit and what it saves, over a fixed placement's reads, if RAM is never idle."""
    server, fixed, moving = Server(Machine(upload_reads=upload_reads)), 0, 0

    def reads(ids, held):
        missed = [each for each in ids.ravel().tolist() if each not in held]
        return len(set(missed)) + len(missed) / policy.ROUTES_PER_READ

    for step in routes.reshape(-1, step_tokens, LAYERS, TOP_K):
        server.serve(step[None])
        fixed += sum(reads(step[:, index], range(HELD)) for index in range(LAYERS))
        moving += sum(reads(step[:, index], layer.device_experts) for index, layer in enumerate(server.layers))
    return (moving + upload_reads * (server.link.started - LAYERS * HELD) - fixed) / fixed


@pytest.mark.parametrize("step_tokens", [1, 3, 32])
@pytest.mark.parametrize("upload_reads", [1, 3])
@pytest.mark.parametrize("tokens_a_topic", [2, 8, 64])
def test_uploads_cost_no_more_than_they_save_even_if_topics_end_too_soon(tokens_a_topic, upload_reads, step_tokens):
    assert extra_reads(short_topics(tokens_a_topic), upload_reads, step_tokens) <= 0.05  # the allowance, and luck


@pytest.mark.parametrize(("burst", "period"), [(6, 24), exhaustive_row(16, 64), (24, 48), exhaustive_row(12, 160)])
@pytest.mark.parametrize("upload_reads", [1, 3])
def test_nor_do_they_if_bursts_interrupt_traffic_that_the_first_placement_serves(burst, period, upload_reads):
    routes = topic(1600, skew=0, experts=HELD)
    for number, start in enumerate(range(0, len(routes), period)):
        routes[start : start + burst] = HELD + number % 12 * TOP_K + np.arange(TOP_K)
    assert extra_reads(routes, upload_reads, 1) <= 0.05


def test_without_the_ledger_they_would(monkeypatch):
    monkeypatch.setattr(ledger, "ALLOWANCE", 1000)
    assert extra_reads(short_topics(8), 3, 3) > 0.2


def test_a_prompt_is_followed_by_a_burst_and_is_soon_forgotten():
    server, routes = Server(), topic(2100)
    server.serve(routes[None, :2048])
    server.serve(routes[2048:2052])
    assert server.serve(routes[2052:2060]) > 0.9 * best_fixed_rate(routes)
    server.serve(routes[:2048].reshape(32, 64, LAYERS, TOP_K).repeat(8, 1))  # a long one, in chunks
    server.serve((other := topic(200, seed=1))[:64])
    assert server.serve(other[64:96]) > 0.85 * best_fixed_rate(other)


def test_one_prompt_does_not_upset_a_large_batch():
    server, routes = Server(), topic(64 * 60).reshape(60, 64, LAYERS, TOP_K)
    server.serve(routes[:56])
    before = server.mover.swaps
    server.serve(topic(2048, seed=1)[None])
    server.serve(routes[56:])
    assert server.mover.swaps - before < LAYERS * HELD / 2


def test_saved_scores_hold_their_experts_against_the_first_routes():
    routes = topic(2000)
    counts = np.array([np.bincount(routes[:, layer].ravel(), minlength=EXPERTS) for layer in range(LAYERS)])
    slots, swaps = (-counts).argsort(1)[:, :HELD], []
    for forecast in (Forecast([EXPERTS] * LAYERS, counts), Forecast([EXPERTS] * LAYERS)):
        for token in routes[:4]:
            forecast.observe(np.array([np.bincount(ids, minlength=EXPERTS) for ids in token]), TOP_K)
        swaps.append(len(list(policy.propose(forecast.rates(), slots, slots >= 0, np.ones(LAYERS)))))
    assert swaps[0] < swaps[1] / 2


def test_layers_may_differ_in_experts_and_slots():
    server = Server(sizes=[(EXPERTS, HELD), (16, 3), (16, 15)] + [(EXPERTS, 1)] * 5)
    routes = topic(100)
    routes[:, 1:3] = 15 - np.arange(TOP_K) % 3
    server.serve(routes)
    assert sorted(server.layers[1].device_experts) == [13, 14, 15] and 15 in server.layers[2].device_experts
    assert all(max(layer.device_experts) < layer.experts for layer in server.layers)


def test_an_expert_moves_only_once_it_is_in_ram_and_is_held_there_meanwhile():
    server, routes, absent, held = Server(), topic(80), {127}, []
    routes[:, 0, 0], ram = 127, server.layers[0].on_host
    ram.hold, ram.release = lambda expert: expert not in absent and not held.append(expert), held.remove
    server.serve(routes[:40], carried=0)
    assert len(held) == server.layers[0].device_experts.count(VACANT) > 0
    server.serve(routes[:40])
    assert 127 not in server.layers[0].device_experts
    absent.clear()
    server.serve(routes[40:])
    assert 127 in server.layers[0].device_experts and len(held) == server.layers[0].device_experts.count(VACANT)


@pytest.mark.parametrize(("size", "reads", "most"), [(8 << 20, 1, 24), (8 << 20, 3, 8), (1 << 30, 1, 1), (1, 3, 64)])
def test_a_link_that_stalls_holds_up_no_step_and_gets_only_the_budget(size, reads, most):
    server = Server(Machine(size, upload_reads=reads))
    server.serve(topic(60), carried=0)
    assert server.link.started == most and server.mover.swaps == 0


@pytest.mark.parametrize(("step_seconds", "decisions"), [(20, 80), (2, 20), (0, 10)])
def test_decisions_keep_to_their_share_of_the_time(step_seconds, decisions, monkeypatch):
    now = [0]
    monkeypatch.setattr(policy, "propose", Mock(side_effect=lambda *_: now.append(now[-1] + 1) or ()))
    monkeypatch.setattr(mover_module, "TIME_SHARE", 1 / 9)
    server = Server(clock=lambda: now[-1])
    for token in topic(80):
        server.serve(token[None])
        now.append(now[-1] + step_seconds)
    assert policy.propose.call_count == decisions


def test_routes_between_a_pause_and_the_next_step_do_not_count():
    server = Server()
    server.serve(np.tile(np.arange(TOP_K), (20, LAYERS, 1)))
    server.mover.pause()
    for layer in server.layers:
        layer.routes[100:] += 1000
    assert server.layers[0].chooser.worth_keeping(server.layers[0].routes) == []
    server.serve(np.tile(np.arange(TOP_K), (20, LAYERS, 1)))
    assert server.link.started == 0 and server.layers[0].chooser.worth_keeping(server.layers[0].routes)


@pytest.mark.parametrize("method", ["start", "last_arrived"])
def test_after_three_failures_in_a_row_it_stops_trying(method, log):
    server = Server()
    setattr(server.link, method, Mock(side_effect=PluginError("the bus is down")))
    server.serve(topic(40))
    assert (server.mover.swaps, server.mover.failures) == (0, 3)
    assert "stay where they are from now on, because the bus is down" in log.text


def test_the_slots_that_a_failure_left_vacant_are_filled_later():
    server, routes = Server(), topic(300)
    server.serve(routes[:4], carried=0)
    server.link.last_arrived = Mock(side_effect=PluginError("a passing fault"))
    server.serve(routes[4:5])
    del server.link.last_arrived
    assert sum(layer.device_experts.count(VACANT) for layer in server.layers) > 20
    server.serve(routes[5:200])
    assert server.mover.failures == 1 and server.serve(routes[200:]) > 0.95 * best_fixed_rate(routes)


def test_maps_that_cannot_be_changed_end_swapping_and_not_the_server(log):
    server = Server()
    server.link._remap = Mock(side_effect=PluginError("the queue is full"))
    server.serve(topic(40))
    assert (server.link._remap.call_count, server.link.started) == (1, 0)
    assert "from now on, because the queue is full" in log.text


@given(st.integers(0, 2**32 - 1), st.integers(1, 9), st.floats(0, 1), st.floats(0, 9))
def test_any_proposal_can_be_carried_out_and_gains(seed, experts, noise, cost):
    generator = np.random.default_rng(seed)
    routes = generator.integers(0, 5, (3, experts)) / 4
    slots = generator.permuted(np.tile(np.arange(experts), (3, 1)), axis=1)[:, : generator.integers(1, experts + 1)]
    slots[generator.random(slots.shape) < 0.2] = VACANT
    is_open = generator.random(slots.shape) < 0.8
    swaps = list(policy.propose(RouteRates(routes, noise), slots, is_open, np.full(3, cost)))
    assert len({swap[:2] for swap in swaps}) == len({swap[::2] for swap in swaps}) == len(swaps)
    for index, expert, slot in swaps:
        lost = 0 if slots[index, slot] == VACANT else routes[index, slots[index, slot]]
        assert is_open[index, slot] and expert not in slots[index] and routes[index, expert] > lost


def test_the_largest_gain_comes_first_and_a_dear_upload_needs_a_larger_one():
    rates, slots = RouteRates(np.array([[0, 0.1, 0.05], [0, 0.3, 0]]), 0), np.zeros((2, 1), int)
    assert list(policy.propose(rates, slots, slots == 0, np.ones(2))) == [Swap(1, 1, 0), Swap(0, 1, 0)]
    assert list(policy.propose(rates, slots, slots == 0, np.full(2, 9))) == [Swap(1, 1, 0)]


def test_the_two_caches_on_a_textbooks_case():
    """With three slots, LRU misses 12 of these. The best misses 9 if it must hold what it missed, and 8 if not."""
    routes = np.array([7, 0, 1, 2, 0, 3, 0, 4, 2, 3, 0, 3, 2, 1, 2, 0, 1, 7, 0, 1]).reshape(-1, 1, 1) + 3
    misses = [20 - each(routes, 11, 3).hits.sum() for each in (caches.least_recently_used, caches.best_possible)]
    assert misses == [12, 8]


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    def run(routes, *options):
        path = tmp_path / "routes.npy"
        path.write_bytes(routes) if isinstance(routes, bytes) else np.save(path, routes)
        monkeypatch.setattr(sys, "argv", ["placement.py", "--routes", str(path), *options])
        placement.main()
        return capsys.readouterr().out

    return run


def test_the_command_reports_the_second_half(command):
    routes = topic(101).astype(np.uint8)
    printed = json.loads(command(routes, "--experts", "128", "--held", "25%", "--json"))
    hits, uploads = rates_of(routes.astype(int), slice(50, None))
    assert [printed["hit_rate"], printed["uploads_per_token"]] == pytest.approx([hits, uploads * LAYERS * TOP_K])
    assert printed["lru"]["hit_rate"] < printed["hit_rate"] < printed["best"]["hit_rate"] < 1
    assert f"{hits:.3f}" in command(routes, "--held", "32", "--experts", "128")
    assert json.loads(command(routes, "--held", "100%", "--json"))["hit_rate"] == 1
    assert json.loads(command(routes, "--link-gb-per-s", "1e-6", "--json"))["hit_rate"] < 0.3
    padded = np.where(np.arange(101)[:, None, None] % 2, -1, routes.astype(int))
    assert json.loads(command(padded, "--held", "100%", "--json"))["best"]["hit_rate"] == 1


@pytest.mark.parametrize(
    ("routes", "options", "named"),
    [
        (b"1,2,3", [], "cannot read"),
        (np.zeros((4, 2)), [], "[tokens, layers, k]"),
        (np.zeros((0, 2, 2), int), [], "two tokens"),
        (np.full((4, 2, 2), 9), ["--experts", "8"], "below --experts"),
        (np.full((4, 2, 2), 2**40), [], "at most 4096"),
        (np.full((4, 2, 2), -1), ["--experts", "8"], "padding"),
        *((np.full((4, 2, 2), 7), ["--held", held], "--held") for held in ("0", "9", "half")),
        (np.full((4, 2, 2), 7), ["--step-tokens", "0"], "--step-tokens"),
    ],
)
def test_the_command_names_what_is_wrong(routes, options, named, command, capsys):
    with pytest.raises(SystemExit):
        command(routes, *options)
    assert named in capsys.readouterr().err.splitlines()[-1]
