"""The instruction set tiers, and which of them this CPU can run."""

import functools
import platform
from dataclasses import dataclass
from pathlib import Path

from moe_plugin.checks import check_choice, listed
from moe_plugin.machine import cgroups


@dataclass(frozen=True)
class Tier:
    name: str  # also that of its header in csrc/cpu/isa
    architecture: str | None = None
    features: tuple[str, ...] = ()  # as Linux names them
    flags: tuple[str, ...] = ()

    @property
    def builds_here(self) -> bool:
        return self.architecture in (None, platform.machine())


def _x86(name: str, *features: str) -> Tier:
    return Tier(name, "x86_64", features, tuple(f"-m{feature.replace('_', '')}" for feature in features))


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Best first.
TIERS = {
    tier.name: tier
    for tier in (
        _x86("avx512_vnni", *_AVX512, "avx512_vnni"),
        _x86("avx512", *_AVX512),
        _x86("avx_vnni", *_AVX2, "avx_vnni"),
        _x86("avx2", *_AVX2),
        Tier("portable"),
    )
}


@functools.cache
def cpu_info() -> dict[str, str]:
    first_cpu = cgroups.read(Path("/proc/cpuinfo")).split("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_cpu.splitlines())}


def cpu_name() -> str:
    return cpu_info().get("model name", platform.machine())


def missing_features(tier: Tier) -> list[str]:
    """Linux lists only the features that both the CPU and the kernel support."""
    present = (cpu_info().get("flags") or cpu_info().get("Features", "")).split()
    return [feature for feature in tier.features if feature not in present]


def candidate_tiers(isa: str | None = None) -> list[Tier]:
    """The tiers to try, best first: the one asked for, or all that this CPU runs."""
    usable = [tier for tier in TIERS.values() if tier.builds_here and not missing_features(tier)]
    if isa is None:
        return usable
    check_choice("isa", isa, TIERS)
    if TIERS[isa] not in usable:
        lacking = ", ".join(missing_features(TIERS[isa])) or TIERS[isa].architecture
        raise ValueError(f"isa: this CPU cannot run {isa} (it lacks {lacking}); use {listed(t.name for t in usable)}")
    return [TIERS[isa]]
