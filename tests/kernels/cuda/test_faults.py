"""Negative controls: with a fault put in, the parity tests and the start-up check both go red."""

import dataclasses

import pytest

from moe_plugin.jit import cache
from moe_plugin.util.errors import PluginError
from support.oracle import TOLERANCE, random_layer, same_bits
from support.pairwise import every_second
from support.splits import split

# The format, a header, and what to replace in it.
FAULTS = {
    "swapped nibble planes": ("int4", "formats/codec.h", "word >> 4 * half", "word >> 4 * (1 - half)"),
    "wrong high-bit index": ("q5_0", "formats/gguf_legacy.h", ">> (quad - 4)", ">> (7 - quad)"),
    "swapped fragments": ("bf16", "cuda/kernels/float_steps.h", "even[0], even[1], odd[0]", "even[0], odd[0], even[1]"),
    "a missing barrier": ("int4", "cuda/kernels/few_tokens.h", "  __syncthreads();\n", ""),
    "an unwritten route": ("int4", "cuda/kernels/many_tokens.h", "items = group.count * strips", "items = strips"),
}


@pytest.mark.parametrize("fault", every_second(FAULTS))
def test_a_faulty_kernel_is_noticed(fault, gpu, emulator, monkeypatch, tmp_path):
    case, header, old, new = FAULTS[fault]
    layer, source, sound = random_layer(case), (cache.SOURCE_ROOT / header).read_text(), gpu.libraries
    layer.experts(device="cuda")  # loads all that is not to be broken
    assert source.count(old) == 1
    (tmp_path / header).parent.mkdir(parents=True)
    (tmp_path / header).write_text(source.replace(old, new))

    def faulty(codecs):
        runtime, *others = sound(codecs)
        return [runtime, *(dataclasses.replace(each, flags=(f"-iquote{tmp_path}", *each.flags)) for each in others)]

    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(gpu, "libraries", faulty)
    experts = layer.experts(device="cuda")  # on the strength of the sound kernel's check
    assert max(layer.error(experts, *layer.batch(tokens)) for tokens in (1, 40)) > 5 * TOLERANCE["fast"]
    gpu._checked.clear()
    with pytest.raises(PluginError, match=f"{case}/sm_80/fast failed its start-up check"):
        layer.experts(device="cuda")


@pytest.mark.parametrize("slow", ["copy_delay_us", "kernel_delay_us"])
def test_streaming_without_its_events_is_noticed(slow, emulator):
    layer = random_layer("int4", 12)
    experts, batch = split(layer, [], 1), layer.batch(60)
    expected, emulator.ignores_events = experts(*batch), True
    setattr(emulator, slow, 200_000 if slow == "copy_delay_us" else 10_000)
    assert not same_bits(experts(*batch), expected)
