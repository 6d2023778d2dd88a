"""Which tier a CPU gets, and what each is made of."""

import platform
import re

import pytest

from moe_plugin.backends.native import libraries
from moe_plugin.host import tiers
from moe_plugin.jit import cache
from support.devices.emulation import emulated, require_simde
from support.oracle import random_layer, same_bits
from support.selection.marks import exhaustive_except
from support.selection.shares import codec_of
from support.tools import require, run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 only")

AVX512 = "avx2 fma f16c avx512f avx512bw avx512dq avx512vl"
ZEN_4 = f"{AVX512} avx512_vnni avx512vbmi avx512_bf16"
SAPPHIRE_RAPIDS = f"{ZEN_4} amx_tile amx_int8 amx_bf16"


@pytest.fixture
def cpu(monkeypatch):
    def pretend(flags, vendor="GenuineIntel", amx_is_permitted=True):
        monkeypatch.setattr(tiers, "cpu_info", lambda: {"flags": flags, "vendor_id": vendor})
        monkeypatch.setattr(tiers, "amx_is_permitted", lambda: amx_is_permitted)

    return pretend


@pytest.mark.parametrize(
    ("flags", "vendor", "best"),
    [
        ("avx2 fma f16c avx512f avx512cd", "GenuineIntel", "avx2"),  # Xeon Phi
        ("avx2 fma f16c avx_vnni", "GenuineIntel", "avx_vnni"),
        (AVX512, "GenuineIntel", "avx512"),
        (f"{AVX512} avx512_vnni avx512_bf16", "GenuineIntel", "avx512_vnni"),  # Cooper Lake
        (ZEN_4, "AuthenticAMD", "avx512_bf16"),
        (ZEN_4, "GenuineIntel", "avx512_vnni"),  # a hypervisor hides AMX
        (SAPPHIRE_RAPIDS, "GenuineIntel", "amx"),
    ],
)
def test_the_best_tier_follows_the_cpu(cpu, flags, vendor, best):
    cpu(flags, vendor)
    assert tiers.candidate_tiers()[0].name == best


@pytest.mark.parametrize(("features", "best"), [("fp asimd", "portable"), ("fp asimd asimddp", "neon_dot")])
def test_the_best_tier_on_arm(features, best, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(tiers, "cpu_info", lambda: {"Features": features})
    assert tiers.candidate_tiers()[0].name == best


def test_amx_needs_the_systems_permission(cpu):
    cpu(SAPPHIRE_RAPIDS, amx_is_permitted=False)
    assert tiers.candidate_tiers()[0].name == "avx512_vnni"
    assert tiers.candidate_tiers("avx512_bf16")[0].name == "avx512_bf16"
    with pytest.raises(ValueError, match=r"cannot run amx \(it lacks the system's permission to use AMX\); use"):
        tiers.candidate_tiers("amx")


def test_the_system_permits_no_amx_where_there_is_none():
    assert "amx_tile" in tiers.cpu_info()["flags"] or not tiers.amx_is_permitted()


def test_a_cpu_without_avx2_gets_the_portable_tier_whatever_the_cache_holds(cpu):
    cpu("sse2 avx f16c")
    assert random_layer("bf16").experts().kernel == "bf16/portable/fast"
    with pytest.raises(ValueError, match=r"this CPU cannot run avx2 \(it lacks avx2, fma\); use portable"):
        random_layer("bf16").experts(isa="avx2")


@pytest.mark.parametrize(
    ("tier", "case", "holds", "lacks"),
    [
        ("amx", "int4", "tdpbssd ldtilecfg vpdpbusd.*zmm", "vpmaddubsw"),
        ("amx", "fp8", "tdpbf16ps vcvtne2ps2bf16", "vdpbf16ps"),
        ("avx512_bf16", "bf16", "vdpbf16ps.*zmm", "tmm"),
        ("avx512_bf16", "iq2_xxs", "vperm[it]2b vpmultishiftqb", "gather|tmm"),
        ("avx512_vnni", "int4", "vpdpbusd.*zmm", "vpmaddubsw|bf16|vpermb|tmm"),
        ("avx512", "int4", "vpmaddubsw.*zmm", "vpdpbusd"),
        ("avx_vnni", "int4", "{vex}.vpdpbusd.*ymm", "zmm|vpmaddubsw"),
        ("avx2", "int4", "vpmaddubsw.*ymm", "zmm|vpdpbusd"),
        ("portable", "int4", "pmullw", "[yz]mm"),
    ],
)
def test_a_tier_holds_the_instructions_that_it_exists_for_and_no_later_ones(tier, case, holds, lacks):
    paths = cache.provide(libraries.needed_for(tiers.TIERS[tier], [codec_of(case)]))
    listing = run(require("objdump"), "-d", "--no-show-raw-insn", "--no-addresses", *paths).stdout
    instructions = "\n".join(re.findall(r"^\t[^<\n]*", listing, re.MULTILINE))
    assert all(re.search(pattern, instructions) for pattern in holds.split()) and not re.search(lacks, instructions)


@pytest.mark.parametrize("tier", ["neon_dot", "portable"])
def test_only_the_arm_tier_with_the_dot_product_holds_it(tier, tmp_path):
    library, built = libraries.codec_library(tiers.TIERS[tier], codec_of("iq4_nl")), tmp_path / "codec.o"
    compiler = require("aarch64-linux-gnu-g++")
    run(compiler, *library.flags, f"-I{cache.SOURCE_ROOT}", "-c", cache.SOURCE_ROOT / library.sources[0], "-o", built)
    assert ("\tsdot\t" in run("aarch64-linux-gnu-objdump", "-d", built).stdout) == (tier == "neon_dot")


@pytest.mark.parametrize("case", exhaustive_except(["fp8", "iq3_s"], "fp8"))
def test_emulation_gives_the_very_bits_of_this_cpus_best_tier(case, monkeypatch):
    require_simde()
    best, layer = tiers.candidate_tiers()[0], random_layer(case)
    real = layer.experts(isa=best.name)
    monkeypatch.setitem(tiers.TIERS, best.name, emulated(best))
    model = layer.experts(isa=best.name)
    for batch in (layer.batch(1), layer.batch(16, top_k=4)):
        assert same_bits(real(*batch), model(*batch))
