"""Compiles kernels with a fault put in, to show that the parity tests and the start-up check both notice it."""

import dataclasses
import re

import pytest

from moe_plugin.backends.cpu import selection
from moe_plugin.backends.native import libraries
from moe_plugin.host import tiers
from moe_plugin.jit import cache, loading
from moe_plugin.util.errors import PluginError
from support.devices.emulation import emulated, require_simde
from support.oracle import TOLERANCE, random_dense, random_layer
from support.selection.marks import exhaustive_except, exhaustive_row

BEST, *SLOWER = tiers.candidate_tiers()

# The format, a header, and what to replace in it.
FAULTS = {
    "swapped nibble planes": ("int4", "formats/codec.h", "word >> 4 * half", "word >> 4 * (1 - half)"),
    "swapped GGUF nibble planes": ("iq4_nl", "formats/gguf/gguf_block.h", "quad / 4)", "1 - quad / 4)"),
    "wrong high-bit index": ("q5_0", "formats/gguf/gguf_legacy.h", ">> (quad - 4)", ">> (7 - quad)"),
    "no eighth sign": ("iq2_xxs", "formats/gguf/gguf_grids.h", "seven | (parity & 0xf0000000)", "seven"),
    "output left unwritten": (
        "int8",
        "cpu/kernels/matmul.h",
        "s < kStreams; ++s) write",
        "s < kStreams - 1; ++s) write",
    ),
    "prefill skips a step": ("fp16", "cpu/kernels/matmul.h", "if (step < 0) continue", "if (step < 1) continue"),
    "no row scale": ("iq2_kl", "formats/codec.h", "kRowPrefix<Codec> == 0) return", "kRowPrefix<Codec> != 4) return"),
}
FAULT_NAMES = exhaustive_except(FAULTS, "swapped nibble planes", "output left unwritten")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


def forget_checks():
    selection.first_sound_tier.cache_clear()
    selection.first_sound_tier_for_matrices.cache_clear()


@pytest.fixture
def break_best_tier(monkeypatch, scratch):
    def apply(case, header, old, new, broken=BEST):
        layer = random_layer(case)
        layer.experts()  # loads all that is not to be broken
        source = (cache.SOURCE_ROOT / header).read_text()
        assert source.count(old) == 1
        folder = scratch / cache._digest((header, new))
        (folder / header).parent.mkdir(parents=True, exist_ok=True)
        (folder / header).write_text(source.replace(old, new))

        def faulty(tier, codec, sound=libraries.codec_library):
            library = sound(tier, codec)
            return (
                dataclasses.replace(library, flags=(f"-iquote{folder}", *library.flags)) if tier == broken else library
            )

        monkeypatch.setattr(libraries, "codec_library", faulty)
        with monkeypatch.context() as patch:  # keeps faulty libraries out of the real cache
            patch.setenv(cache.CACHE_VARIABLE, str(scratch))
            loading.load([faulty(broken, layer.samples["up"].weight()._encoding.codec)])
        forget_checks()
        return layer

    yield apply
    forget_checks()


@pytest.mark.parametrize("fault", FAULT_NAMES)
def test_the_parity_check_goes_red(fault, break_best_tier, monkeypatch):
    layer = break_best_tier(*FAULTS[fault])
    with monkeypatch.context() as patch:
        patch.setattr(selection, "first_sound_tier", lambda *_: BEST)
        experts = layer.experts()
    assert max(layer.error(experts, *layer.batch(tokens)) for tokens in (1, 40)) > 5 * TOLERANCE["fast"]


@pytest.mark.parametrize("fault", FAULT_NAMES)
def test_a_linear_layer_goes_red_too_and_steps_down(fault, break_best_tier, monkeypatch):
    break_best_tier(*FAULTS[fault])
    dense = random_dense([FAULTS[fault][0]], [128], 256)
    with monkeypatch.context() as patch:
        patch.setattr(selection, "first_sound_tier_for_matrices", lambda *_: BEST)
        unchecked = dense.linear()
    assert max(dense.error(unchecked, dense.inputs(tokens)) for tokens in (1, 40)) > 5 * TOLERANCE["fast"]
    with pytest.raises(PluginError, match=f"/{BEST.name}/fast failed its start-up check"):
        dense.linear(isa=BEST.name)
    if SLOWER:
        assert dense.error(dense.linear(), dense.inputs(9)) <= TOLERANCE["fast"]


@pytest.mark.parametrize("fault", FAULT_NAMES)
def test_a_kernel_that_fails_its_check_is_not_used(fault, break_best_tier, log):
    layer = break_best_tier(*FAULTS[fault])
    with pytest.raises(PluginError, match=f"/{BEST.name}/fast failed its start-up check"):
        layer.experts(isa=BEST.name)
    if SLOWER:
        experts = layer.experts()
        assert experts.kernel.split("/")[1] == SLOWER[0].name
        assert layer.error(experts, *layer.batch(9)) <= TOLERANCE["fast"]
        assert re.search(
            f"moe-plugin: warning: using the slower {SLOWER[0].name} .* failed its start-up check", log.text
        )


@pytest.mark.parametrize(
    ("tier", "fault"),
    [
        ("amx", ("int4", "cpu/kernels/amx_matmul.h", "kUseLag = 4", "kUseLag = 0")),
        exhaustive_row(
            "amx", ("bf16", "cpu/kernels/amx_matmul.h", "&inputs->high, &inputs->low", "&inputs->low, &inputs->low")
        ),
        exhaustive_row(
            "avx512_bf16", ("iq2_xxs", "formats/gguf/grid_points.h", "127 ? upper : lower", "127 ? lower : upper")
        ),
        exhaustive_row("avx512_bf16", ("fp8", "formats/fp8.h", " | (word & 0x80808080)", "")),
    ],
)
def test_the_check_reaches_the_code_that_only_these_tiers_have(tier, fault, break_best_tier, monkeypatch):
    require_simde()
    monkeypatch.setitem(tiers.TIERS, tier, emulated(tiers.TIERS[tier]))
    layer = break_best_tier(*fault, broken=tiers.TIERS[tier])
    with pytest.raises(PluginError, match=f"/{tier}/fast failed its start-up check"):
        layer.experts(isa=tier)
