"""Looks at everything that the plugin depends on, and says what to do about whatever is wrong."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

import torch

from moe_plugin.checks import listed
from moe_plugin.cpu.selection import first_sound_tier
from moe_plugin.cuda import gpu, toolkit
from moe_plugin.device.interface import Device, Split, Target
from moe_plugin.engines import ENGINES
from moe_plugin.errors import PluginError
from moe_plugin.formats import FORMATS
from moe_plugin.log import format_bytes
from moe_plugin.machine import cgroups, cores, memory, tiers
from moe_plugin.native import cache, toolchain
from moe_plugin.samples import usual_encoding
from moe_plugin.settings import Settings
from moe_plugin.trial import Recipe, Trial
from moe_plugin.vulkan import adapters
from moe_plugin.vulkan import gpu as vulkan

_RECIPE = Recipe((usual_encoding(FORMATS["int4"]),) * 3, "silu", "fast")


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    status: Literal["ok", "warning", "error"] = "ok"
    remedy: str | None = None


def examine() -> Iterator[Finding]:
    yield Finding("moe-plugin", f"{_version('moe-plugin')}, torch {torch.__version__}")
    if sys.platform != "linux":
        yield Finding("system", sys.platform, "error", "Use Linux. On Windows, WSL provides it.")
        return
    yield Finding("cpu", f"{tiers.cpu_name()}, which runs {', '.join(tier.name for tier in tiers.runnable_tiers())}")
    for check in (_threads, _memory, _compiler, _cache, _tier, _settings):
        yield check()
    yield from _engines()
    yield _gpu()
    yield _nvcc()
    yield _vulkan()


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _threads() -> Finding:
    found = cores.process_cores()
    text = f"{found.threads}, on {len(found.cores)} physical cores"
    if len(nodes := set(found.nodes)) > 1:
        text += f" in {len(nodes)} NUMA nodes, each of which gets a slice of every expert"
    if found.threads < len(found.cores):
        return Finding("threads", f"{text}; the cgroup allows {found.quota:g} CPUs", "warning", "Raise the CPU limit.")
    return Finding("threads", text)


def _memory() -> Finding:
    text = f"{format_bytes(memory.available_bytes())} available"
    switch = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if "[never]" in cgroups.read(switch):
        return Finding("memory", f"{text}; no huge pages, so loading is slower", "warning", f"echo madvise > {switch}")
    return Finding("memory", text)


def _compiler() -> Finding:
    if version := toolchain.compiler_version():
        return Finding("compiler", version)
    found = f"`{toolchain.compiler_command()}` does not run, so only cached kernels can be used"
    return Finding("compiler", found, "warning", toolchain.COMPILER_REMEDY)


def _cache() -> Finding:
    root = cache.cache_root()
    existing = next(folder for folder in (root, *root.parents) if os.access(folder, os.F_OK))
    if existing.is_dir() and os.access(existing, os.W_OK):
        return Finding("cache", str(root))
    return Finding("cache", f"{root} cannot be written", "warning", f"Set {cache.CACHE_VARIABLE} to a writable folder.")


def _tier() -> Finding:
    candidates = tuple(tiers.candidate_tiers())
    try:
        tier = first_sound_tier(_RECIPE, candidates)
    except PluginError as error:
        return Finding("tier", "no kernel is usable", "error", str(error))
    text = f"{tier.name}; its int4 kernel agrees with the reference"
    if tier != candidates[0]:
        return Finding("tier", f"{text}, but {candidates[0].name} is not usable", "warning", toolchain.COMPILER_REMEDY)
    return Finding("tier", text)


def _settings() -> Finding:
    prefix = Settings.model_config["env_prefix"]
    known = [*map(Settings.variable, Settings.model_fields), cache.CACHE_VARIABLE]
    present = sorted(name for name in os.environ if name.startswith(prefix))
    try:
        Settings.parse({})
    except ValueError as error:
        return Finding("environment", "a variable has a bad value", "error", str(error))
    if unknown := [name for name in present if name not in known]:
        return Finding("environment", f"ignored: {', '.join(unknown)}", "warning", f"Did you mean {listed(known)}?")
    return Finding("environment", " ".join(f"{name}={os.environ[name]}" for name in present) or f"no {prefix}* is set")


def _engines() -> Iterator[Finding]:
    if not (installed := {engine: version for engine in ENGINES if (version := _version(engine.distribution))}):
        remedy = f"Install {listed(engine.requirement for engine in ENGINES)}."
        yield Finding("engine", "none is installed, so there is nothing to serve with", "warning", remedy)
    for engine, version in installed.items():
        name, variable = engine.distribution, engine.plugin_filter
        if "moe_plugin" not in map(str.strip, os.environ.get(variable, "moe_plugin").split(",")):
            yield Finding(
                name, f"{version}, but {variable} hides the plugin", "error", f"Add moe_plugin to {variable}."
            )
        elif not re.match(rf"{re.escape(engine.tested_version)}\b", version):
            remedy = f"pip install {engine.requirement}"
            yield Finding(name, f"{version}, which the plugin was not tested with", "warning", remedy)
        else:
            yield Finding(name, version)


def _gpu() -> Finding:
    if torch.cuda.is_available():
        return _cuda_kernels()
    if Path("/proc/driver/nvidia/version").exists():
        remedy = "Install a CUDA build of torch that suits the driver, and check CUDA_VISIBLE_DEVICES."
        return Finding("gpu", "there is an NVIDIA driver, but torch sees no GPU", "warning", remedy)
    return Finding("gpu", "none; the engine must be able to run on a CPU")


def _cuda_kernels() -> Finding:
    names = ", ".join(torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count()))
    try:
        verdict = _try_kernels(gpu.open_gpu())
    except PluginError as error:
        return Finding(
            "gpu", f"{names}; only --moe-placement cpu will work, without CUDA graphs", "warning", str(error)
        )
    return Finding("gpu", f"{names}; {verdict}")


def _try_kernels(device: Device) -> str:
    tier = first_sound_tier(_RECIPE, tuple(tiers.candidate_tiers()))
    device.prepare(Trial(_RECIPE).definition, Target(device, tier, _RECIPE.precision, threads=2), Split.FIXED)
    return "its int4 kernel and the hand-off to the CPU agree with the reference"


def _nvcc() -> Finding:
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_initialized() else (0, 0)
    architecture, driver = 10 * major + minor or None, toolkit.driver_release()
    if found := toolkit.find_toolkit(architecture):
        remedy = f"Install a CUDA release that suits, and point {toolkit.NVCC_VARIABLE} at its nvcc."
        if architecture and architecture not in found.architectures:
            return Finding("nvcc", f"{found}, which cannot compile for sm_{architecture}", "warning", remedy)
        if driver and found.version[0] > driver[0]:
            return Finding("nvcc", f"{found}, but the driver runs only CUDA {driver[0]}", "warning", remedy)
        return Finding("nvcc", f"{found}, at {found.nvcc}")
    if torch.cuda.is_available():
        return Finding("nvcc", "none, so only cached CUDA kernels can be used", "warning", toolkit.REMEDY)
    return Finding("nvcc", "none, and only a GPU would need it")


def _vulkan() -> Finding:
    """Its absence is no fault, since nothing else needs it."""
    try:
        found = adapters.find()
        device = vulkan.open_gpu()
    except PluginError as error:
        return Finding("vulkan", "not usable, and only --moe-device vulkan would need it", remedy=str(error))
    names = ", ".join(f"{each}{f', which lacks {each.lacks}' if each.lacks else ''}" for each in found)
    try:
        return Finding("vulkan", f"{names}; {device.argument} is the default, and {_try_kernels(device)}")
    except PluginError as error:
        return Finding("vulkan", f"{names}; {device.argument} is not usable", "warning", str(error))
