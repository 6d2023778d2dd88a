"""Negative controls: with a fault put in, the parity tests and the start-up check both go red."""

import dataclasses

import pytest

from moe_plugin.backends.cuda.linear.choice import LinearChooser
from moe_plugin.jit import cache
from moe_plugin.util.errors import PluginError
from support.oracle import TOLERANCE, random_dense, random_layer, same_bits
from support.selection.marks import exhaustive_except
from support.splits import split

_PIPELINED, _STEPS = "cuda/kernels/product/pipelined.h", "cuda/kernels/product/pipelined_steps.h"
# The format, a header, and what to replace in it.
FAULTS = {
    "swapped nibble planes": ("int4", "formats/codec.h", "word >> 4 * half", "word >> 4 * (1 - half)"),
    "wrong high-bit index": ("q5_0", "formats/gguf/gguf_legacy.h", ">> (quad - 4)", ">> (7 - quad)"),
    "swapped fragments": ("bf16", _STEPS, "low[row], low[row + 1], high[row]", "low[row], high[row], low[row + 1]"),
    "a missing barrier": ("int4", "cuda/kernels/product/few_tokens.h", "  __syncthreads();\n", ""),
    "an unwritten route": ("int4", "cuda/kernels/product/group_block.h", "first < count;", "first < 1;"),
    "a missing barrier between chunks": ("bf16", _PIPELINED, "__syncthreads();  // every", "// every"),
}
_PRODUCTS = "cuda/kernels/linear/products.h"
# A header and what to replace in it, the batch that this spoils, and the largest that our kernels may then take.
LINEAR_FAULTS = {
    "swapped tokens": (_PRODUCTS, "lane % 4 * 2 + index % 2;", "lane % 4 * 2 + 1 - index % 2;", 20, 16),
    "a missing barrier": (_PRODUCTS, "    __syncthreads();\n", "", 1, 0),
    "a wrong quad": ("cuda/kernels/linear/decoding.h", "2 * octet + 1)", "2 * octet)", 70, None),
}
# It waits for one batch too few, but for the last chunk: a copy that outlasts its kernel is an error of its own.
_TOO_FEW = "left > Shape::kChunkBytes ? wait_for_copies<kStages - 1>() : wait_for_copies<0>()"
EARLY_READ = (_PIPELINED, "wait_for_copies<kStages - 2>()", _TOO_FEW)


@pytest.fixture
def put_in(gpu, emulator, monkeypatch, tmp_path):
    def fault(header, old, new):
        source, sound = (cache.SOURCE_ROOT / header).read_text(), gpu.libraries
        assert source.count(old) == 1
        (tmp_path / header).parent.mkdir(parents=True)
        (tmp_path / header).write_text(source.replace(old, new))

        def faulty(codecs):
            runtime, *others = sound(codecs)
            return [runtime, *(dataclasses.replace(each, flags=(f"-iquote{tmp_path}", *each.flags)) for each in others)]

        monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))
        monkeypatch.setattr(gpu, "libraries", faulty)

    monkeypatch.setattr(gpu, "_checked", {})
    return fault


@pytest.mark.parametrize("fault", exhaustive_except(FAULTS, "swapped fragments", "an unwritten route"))
def test_a_faulty_kernel_is_noticed(fault, gpu, put_in, monkeypatch):
    case, *change = FAULTS[fault]
    monkeypatch.setenv("MOE_PLUGIN_PREFILL_KERNEL", "pipelined")
    layer = random_layer(case)
    layer.experts(device="cuda")  # loads all that is not to be broken
    put_in(*change)
    experts = layer.experts(device="cuda")  # on the strength of the sound kernel's check
    assert max(layer.error(experts, *layer.batch(tokens)) for tokens in (1, 40)) > 5 * TOLERANCE["fast"]
    gpu._checked.clear()
    with pytest.raises(PluginError, match=f"{case}/sm_80/fast failed its start-up check"):
        layer.experts(device="cuda")


@pytest.mark.parametrize("fault", exhaustive_except(LINEAR_FAULTS, "swapped tokens"))
def test_a_faulty_linear_kernel_is_noticed_and_left_out(fault, gpu, put_in, monkeypatch, caplog):
    *change, tokens, most_tokens = LINEAR_FAULTS[fault]
    dense = random_dense(["int4"], [48], 512)
    x = dense.inputs(tokens)
    dense.linear(device="cuda")  # loads all that is not to be broken
    put_in(*change)
    assert dense.error(dense.linear(device="cuda"), x) > 5 * TOLERANCE["fast"]  # on the sound kernel's check
    monkeypatch.setattr(gpu, "_linears", LinearChooser(gpu))
    linear = dense.linear(device="cuda")
    assert getattr(linear._layer, "most_tokens", None) == most_tokens
    assert "int4/sm_80/fast failed its start-up check" in caplog.text
    assert dense.error(linear, x) <= TOLERANCE["fast"]


def test_a_missing_wait_is_noticed_and_the_plain_kernel_takes_over(gpu, put_in, monkeypatch, caplog):
    layer = random_layer("int4")
    assert layer.experts(device="cuda")._layer.is_pipelined
    put_in(*EARLY_READ)
    gpu._checked.clear()
    experts = layer.experts(device="cuda")
    assert not experts._layer.is_pipelined and "prompts will take the plain kernel" in caplog.text
    assert layer.error(experts, *layer.batch(40)) < TOLERANCE["fast"]
    monkeypatch.setenv("MOE_PLUGIN_PREFILL_KERNEL", "pipelined")
    with pytest.raises(PluginError, match="failed its start-up check"):
        layer.experts(device="cuda")


@pytest.mark.parametrize("slow", ["copy_delay_us", "kernel_delay_us"])
def test_streaming_without_its_events_is_noticed(slow, emulator):
    layer = random_layer("int4", 12)
    experts, batch = split(layer, [], 1), layer.batch(60)
    expected, emulator.ignores_events = experts(*batch), True
    setattr(emulator, slow, 200_000 if slow == "copy_delay_us" else 10_000)
    assert not same_bits(experts(*batch), expected)
