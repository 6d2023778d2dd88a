"""Tiers built on SIMDe and on the models in tests/native/emulation, so that they run on a CPU that lacks them."""

import dataclasses

from moe_plugin.host import tiers
from support.tools import ROOT, lacking, run

_AVX2 = tiers.TIERS["avx2"]
# Without unrolling, they compile several times as fast.
_FLAGS = (
    *(_AVX2.flags if _AVX2 in tiers.runnable_tiers() else ()),
    *("-O1", "-DMOE_UNROLL=", "-DMOE_ROLLED=", "-w", f"-I{ROOT / 'tests/native/emulation'}"),
)


def emulated(tier):
    """It runs only if asked for by name."""
    vendor = tiers.cpu_info().get("vendor_id", "")
    return dataclasses.replace(tier, machine=None, features=(), flags=_FLAGS, slow_on=vendor)


def require_simde():
    if run("g++", "-E", "-include", "simde/hedley.h", "-xc++", "/dev/null", check=False).returncode:
        lacking("SIMDe (libsimde-dev)")
