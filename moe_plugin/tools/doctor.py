"""Looks at everything that the plugin depends on, and says what to do about whatever is wrong."""

import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import torch

from moe_plugin.backends import registry
from moe_plugin.backends.base import Backend
from moe_plugin.backends.checks.experts import usual_choice
from moe_plugin.backends.cpu.selection import first_sound_tier
from moe_plugin.backends.gpu.check import try_usual_kernels
from moe_plugin.engines import ENGINES, releases
from moe_plugin.engines.base import Engine
from moe_plugin.host import cores, memory, system_files, tiers
from moe_plugin.jit import cache, toolchain
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.tools import engine_probe, engine_trial
from moe_plugin.util.checks import listed
from moe_plugin.util.errors import PluginError
from moe_plugin.util.findings import Finding
from moe_plugin.util.log import format_bytes


@dataclass(frozen=True)
class Placement:
    """A placement whose kernels have passed their check, on an engine that takes the plugin."""

    engine: str
    flags: str
    runs_on: str


@dataclass(frozen=True)
class Report:
    """All that `moe-plugin doctor` has found, and the placements that will work."""

    findings: list[Finding]
    placements: list[Placement]

    @property
    def is_healthy(self) -> bool:
        return all(finding.status != "error" for finding in self.findings)


def examine() -> Report:
    """Run every check, and return the findings and the placements that will work."""
    findings = [Finding("moe-plugin", f"{_version('moe-plugin')}, torch {torch.__version__}")]
    if sys.platform != "linux":
        return Report(
            [*findings, Finding("system", sys.platform, "error", "Use Linux. On Windows, WSL provides it.")], []
        )
    findings += [check() for check in (_cpu, _threads, _memory, _compiler, _cache, _tier, _settings)]
    can_serve = Report(findings, []).is_healthy
    engines = list(_engines())
    findings += [finding for finding, _ in engines]
    gpus = {}
    for name in registry.GPUS:
        gpu_findings = list(registry.backend_class(name).examine())
        gpu = _sound_gpu(name)
        if gpu:
            gpus[name] = gpu
        for finding in gpu_findings:
            is_unused = not gpu and finding.status == "ok"
            findings.append(replace(finding, checked=False) if is_unused else finding)
    placements: list[Placement] = []
    for finding, device in engines:
        if device and can_serve:
            placements += _placements(finding.subject, device, gpus)
    return Report(findings, placements)


def _sound_gpu(name: str) -> Backend | None:
    """Return the GPU of that back end if its usual kernels pass their check.

    A back end remembers the checks that have passed, and its own findings say why one has not.
    """
    try:
        gpu = registry.backend_class(name).open()
        try_usual_kernels(gpu)
    except PluginError:
        return None
    return gpu


def _placements(engine: str, device: str, gpus: Mapping[str, Backend]) -> Iterator[Placement]:
    yield Placement(engine, "--moe-placement cpu", "the CPU")
    for name, gpu in gpus.items():
        if name == registry.ENGINES_GPU and device != name:
            continue
        flag = "" if name == registry.ENGINES_GPU else f" --moe-device {gpu.argument}"
        yield Placement(engine, f"--moe-placement hybrid{flag}", f"the CPU and {gpu.name}")
        yield Placement(engine, f"--moe-placement gpu{flag}", gpu.name)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _cpu() -> Finding:
    return Finding("cpu", f"{tiers.cpu_name()}, which runs {', '.join(tier.name for tier in tiers.runnable_tiers())}")


def _threads() -> Finding:
    found = cores.process_cores()
    text = f"{found.threads}, on {len(found.cores)} physical cores"
    nodes = set(found.nodes)
    if len(nodes) > 1:
        text += f" in {len(nodes)} NUMA nodes, each of which gets a slice of every expert"
    if found.threads < len(found.cores):
        return Finding("threads", f"{text}; the cgroup allows {found.quota:g} CPUs", "warning", "Raise the CPU limit.")
    return Finding("threads", text)


def _memory() -> Finding:
    text = f"{format_bytes(memory.available_bytes())} available"
    switch = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if "[never]" in system_files.read(switch):
        return Finding("memory", f"{text}; no huge pages, so loading is slower", "warning", f"echo madvise > {switch}")
    return Finding("memory", text)


def _compiler() -> Finding:
    version = toolchain.compiler_version()
    if version:
        return Finding("compiler", version)
    found = f"`{toolchain.compiler_command()}` does not run, so only cached kernels can be used"
    return Finding("compiler", found, "warning", toolchain.COMPILER_REMEDY)


def _cache() -> Finding:
    try:
        root = cache.cache_root()
        cache.require_execution()
    except PluginError as error:
        return Finding("cache", "no kernel can be loaded from it", "error", str(error))
    if cache.is_writable():
        return Finding("cache", str(root))
    return Finding("cache", f"{root} cannot be written", "warning", f"Set {cache.CACHE_VARIABLE} to a writable folder.")


def _tier() -> Finding:
    candidates = tuple(tiers.candidate_tiers())
    try:
        tier = first_sound_tier(usual_choice(), candidates, cores.process_cores())
    except PluginError as error:
        return Finding("tier", "no kernel is usable", "error", str(error))
    text = f"{tier.name}; its int4 kernel agrees with the reference"
    if tier != candidates[0]:
        return Finding("tier", f"{text}, but {candidates[0].name} is not usable", "warning", toolchain.COMPILER_REMEDY)
    return Finding("tier", text)


def _settings() -> Finding:
    prefix = Settings.model_config["env_prefix"]
    known = [*map(Settings.variable, Settings.model_fields), cache.CACHE_VARIABLE, memory.EXTRA_VARIABLE]
    present = sorted(name for name in os.environ if name.startswith(prefix))
    try:
        Settings.parse({})
    except ValueError as error:
        return Finding("environment", "a variable has a bad value", "error", str(error))
    unknown = [name for name in present if name not in known]
    if unknown:
        return Finding("environment", f"ignored: {', '.join(unknown)}", "warning", f"Did you mean {listed(known)}?")
    return Finding("environment", " ".join(f"{name}={os.environ[name]}" for name in present) or f"no {prefix}* is set")


def _engines() -> Iterator[tuple[Finding, str | None]]:
    """Yield a finding for each installed engine, with the kind of device that it runs on if it takes the plugin."""
    versions = {engine: _version(engine.distribution) for engine in ENGINES.values()}
    installed = {engine: version for engine, version in versions.items() if version}
    if not installed:
        remedy = f"Install {listed(engine.requirement for engine in ENGINES.values())}."
        yield Finding("engine", "none is installed, so there is nothing to serve with", "error", remedy), None
    yield from itertools.starmap(_engine, installed.items())


def _engine(engine: Engine, version: str) -> tuple[Finding, str | None]:
    """Return the finding on an installed engine, and its kind of device if it can serve with the plugin."""
    name = engine.distribution
    variable = engine.plugin_filter
    if "moe_plugin" not in map(str.strip, os.environ.get(variable, "moe_plugin").split(",")):
        hidden = f"{version}, but {variable} hides the plugin"
        return Finding(name, hidden, "error", f"Add moe_plugin to {variable}."), None
    try:
        device = engine_probe.device_of(name)
    except PluginError as error:
        return Finding(name, f"{version}, which cannot serve with the plugin", "error", str(error)), None
    if releases.is_tested(engine, version):
        return Finding(name, f"{version} on {device}; it has every name that the plugin uses"), device
    untested = f"{version} on {device}, a release that the plugin was not tested with"
    remedy = f"pip install {engine.requirement}"
    try:
        engine_trial.run(name)
    except PluginError as error:
        return Finding(name, f"{untested}, and which failed a trial", "error", f"{error} Run: {remedy}"), None
    return Finding(name, f"{untested}; in a trial, it served a tiny model correctly", "warning", remedy), device
