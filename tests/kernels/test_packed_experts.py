"""Packed experts depend on nothing but their weights, and any layer can be handed them."""

import dataclasses

import pytest

from moe_plugin import Activation
from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.packing.experts import pack
from moe_plugin.backends.registry import open_backend
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.host.cores import Cores, process_cores
from support.oracle import TOLERANCE, random_layer, same_bits
from support.packed import expert_bytes

THREE_NODES = Cores(tuple((2000 + cpu,) for cpu in range(6)), nodes=(0, 1, 1, 1, 2, 2))


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4", 4, 352, 160, bias=True)


@pytest.fixture(scope="module")
def definition(layer):
    return LayerDefinition(*(sample.weight() for sample in layer.samples.values()), Activation("silu"))


def test_the_bytes_do_not_depend_on_tier_threads_slices_or_slot(definition, isa, pretend_cores):
    usual = pack(definition, configure(definition, Options()), range(4))
    other = pack(definition, configure(definition, Options(isa=isa, threads=5, cores=THREE_NODES)), [3, 1])
    assert other.layout == usual.layout and len(other.slices) == 3
    assert [expert_bytes(other, slot) for slot in (0, 1)] == [expert_bytes(usual, slot) for slot in (3, 1)]
    assert expert_bytes(usual, 0) != expert_bytes(usual, 1)


@pytest.mark.parametrize("threads", [1, 4])
def test_a_layer_runs_bytes_that_were_packed_for_other_threads_and_nodes(
    layer, definition, backend, threads, pretend_cores
):
    config = configure(definition, Options(isa=backend.get("isa"), threads=6, cores=THREE_NODES))
    packed, batch = pack(definition, config, range(4)), layer.batch(20)
    config = dataclasses.replace(config, options=Options(threads=threads, cores=process_cores()))
    held, device = [2, 0] if backend.is_gpu else [], open_backend("device", backend.get("device", "cpu"))
    if backend.is_gpu:  # whose buffers are sized for the slices
        config = dataclasses.replace(config, options=dataclasses.replace(config.options, cores=THREE_NODES))
    handed = device.prepare(config, Split.ADAPTING if held else Split.FIXED).build(packed, packed, held)
    assert handed.on_host is packed and layer.error(handed, *batch) <= TOLERANCE["fast"]
    assert backend.is_gpu or same_bits(handed(*batch), layer.experts(**backend)(*batch))
