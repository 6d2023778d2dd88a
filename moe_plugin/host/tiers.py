"""The instruction set tiers, and which of them this CPU can run."""

import ctypes
import functools
import platform
from dataclasses import dataclass
from pathlib import Path

from moe_plugin.host import system_files
from moe_plugin.util.checks import check_choice, listed


@dataclass(frozen=True)
class Tier:
    """An instruction set that the CPU kernels are built for."""

    name: str  # also that of its header in csrc/cpu/isa
    machine: str | None = None  # as platform.machine() names it, or None for any
    features: tuple[str, ...] = ()  # as Linux names them
    flags: tuple[str, ...] = ()
    slow_on: str | None = None  # the vendor on whose CPUs it runs only if asked for

    @property
    def builds_here(self) -> bool:
        return self.machine in (None, platform.machine())


def _x86(name: str, *features: str, slow_on: str | None = None) -> Tier:
    """Return an x86-64 tier, with a compiler flag for each feature."""
    flags = tuple(f"-m{feature.replace('amx_', 'amx-').replace('_', '')}" for feature in features)
    return Tier(name, "x86_64", features, flags, slow_on)


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
_AVX512_BF16 = (*_AVX512, "avx512_vnni", "avx512vbmi", "avx512_bf16")

# Best first.
TIERS = {
    tier.name: tier
    for tier in (
        _x86("amx", *_AVX512_BF16, "amx_tile", "amx_int8", "amx_bf16"),
        _x86("avx512_bf16", *_AVX512_BF16, slow_on="GenuineIntel"),
        _x86("avx512_vnni", *_AVX512, "avx512_vnni"),
        _x86("avx512", *_AVX512),
        _x86("avx_vnni", *_AVX2, "avx_vnni"),
        _x86("avx2", *_AVX2),
        Tier("neon_dot", "aarch64", ("asimddp",), ("-march=armv8.2-a+dotprod",)),
        Tier("portable"),
    )
}


@functools.cache
def cpu_info() -> dict[str, str]:
    """Return the fields of the first CPU in /proc/cpuinfo."""
    first_cpu = system_files.read(Path("/proc/cpuinfo")).split("\n\n")[0]
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first_cpu.splitlines())}


def cpu_name() -> str:
    return cpu_info().get("model name", platform.machine())


@functools.cache
def amx_is_permitted() -> bool:
    """Ask Linux for AMX's registers, and return whether it agrees. If not, their use would kill the process."""
    arch_prctl = 158
    request_permission = 0x1023
    tile_data = 18
    return ctypes.CDLL(None).syscall(*map(ctypes.c_long, (arch_prctl, request_permission, tile_data))) == 0


def missing_features(tier: Tier) -> list[str]:
    """Return what this machine lacks for a tier. Linux lists a feature only if the kernel supports it too."""
    present = (cpu_info().get("flags") or cpu_info().get("Features", "")).split()
    missing = [feature for feature in tier.features if feature not in present]
    if not missing and "amx_tile" in tier.features and not amx_is_permitted():
        return ["the system's permission to use AMX"]
    return missing


def runnable_tiers() -> list[Tier]:
    return [tier for tier in TIERS.values() if tier.builds_here and not missing_features(tier)]


def candidate_tiers(isa: str | None = None) -> list[Tier]:
    """Return the tiers to try, best first: the one asked for, or all that suit this CPU."""
    usable = runnable_tiers()
    if isa is None:
        return [tier for tier in usable if tier.slow_on != cpu_info().get("vendor_id", "")]
    check_choice("isa", isa, TIERS)
    if TIERS[isa] not in usable:
        lacking = ", ".join(missing_features(TIERS[isa])) or TIERS[isa].machine
        raise ValueError(f"isa: this CPU cannot run {isa} (it lacks {lacking}); use {listed(t.name for t in usable)}")
    return [TIERS[isa]]
