"""What a server does when its engine promises numbers that do not depend on the batch."""

import pytest

from moe_plugin.host.tiers import TIERS
from moe_plugin.serving.frontend import batch_invariance
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.util.errors import PluginError
from support.oracle import random_layer, same_bits


def assert_rows_do_not_depend_on_the_batch(layer, experts, tokens, top_k):
    batch = layer.batch(tokens, top_k)
    whole = experts(*batch)
    for rows in (slice(0, 1), slice(3, 12), slice(tokens - 20, tokens)):
        assert same_bits(experts(*(tensor[rows] for tensor in batch)), whole[rows])


@pytest.mark.parametrize("case", ["bf16", "fp8", "int4", "int8", "q4_k"])
def test_the_cpus_kernels_give_a_token_the_same_bits_in_a_batch_of_any_size(case, isa, precision):
    if isa.startswith("amx"):
        pytest.skip("such a server does not use this tier")
    layer = random_layer(case)
    assert_rows_do_not_depend_on_the_batch(layer, layer.experts(isa=isa, precision=precision), 70, 3)


def test_so_does_a_batch_that_takes_several_passes():
    layer = random_layer("int4")
    assert_rows_do_not_depend_on_the_batch(layer, layer.experts(), 4200, 4)


@pytest.mark.cuda
def test_so_does_a_hand_off_that_streams_nothing(precision):
    layer = random_layer("int4")
    experts = layer.experts(device="cuda", device_experts=[], precision=precision)
    experts._layer.break_even_routes = 1
    with pytest.raises(AssertionError):
        assert_rows_do_not_depend_on_the_batch(layer, experts, 70, 3)
    batch_invariance.stop_streaming([experts._layer])
    assert_rows_do_not_depend_on_the_batch(layer, experts, 70, 3)


def test_amx_gives_way_to_the_next_tier_unless_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(batch_invariance, "candidate_tiers", lambda _: [TIERS["amx"], TIERS["avx512_vnni"]])
    assert batch_invariance.adjusted(Settings(placement="cpu")).isa == "avx512_vnni"
    with pytest.raises(PluginError, match="--flag cannot be honoured with --moe-isa amx"):
        batch_invariance.require_possible(Settings(placement="cpu", isa="amx"), "--flag")
