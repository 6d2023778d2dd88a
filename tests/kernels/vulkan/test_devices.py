"""Choosing a device, and every way of having none."""

import pytest

from moe_plugin.backends.registry import open_backend
from moe_plugin.backends.vulkan import devices as adapters
from moe_plugin.backends.vulkan import libraries
from moe_plugin.core.formats import FORMATS
from moe_plugin.jit import cache, toolchain
from moe_plugin.util.errors import BuildError, PluginError
from support.devices.vulkan import DISCRETE, INTEGRATED, SOFTWARE, WITHOUT_SHADER, Card
from support.oracle import random_layer
from support.tools import python


def opened(name):
    return open_backend("device", name)


def test_the_best_usable_gpu_is_the_default_and_any_may_be_named(loader, log):
    loader.show(Card(SOFTWARE), Card(INTEGRATED), Card(DISCRETE, has_addresses=False), Card(DISCRETE), Card(DISCRETE))
    assert opened("vulkan").name == "vulkan:3 (card 3, discrete)" and opened("vulkan") is opened("vulkan:3")
    assert opened("vulkan:1").name == "vulkan:1 (card 1, integrated)"
    assert "warning" not in log.text


def test_a_software_device_is_used_only_when_it_is_alone_and_with_a_warning(loader, log):
    loader.show(Card(SOFTWARE))
    assert opened("vulkan").argument == "vulkan:0"
    assert "moe-plugin: warning: vulkan:0 (card 0, software) is the only Vulkan device" in log.text


@pytest.mark.parametrize(
    ("cards", "name", "message"),
    [
        ([], "vulkan", "no Vulkan device. Install"),
        ([Card(DISCRETE)], "vulkan:1", r"no Vulkan device vulkan:1. Choose from vulkan:0 \(card 0, discrete\)"),
        ([Card(SOFTWARE), Card(INTEGRATED)], "vulkan:0", "runs on the CPU.* Choose from vulkan:1"),
        ([Card(SOFTWARE), Card(DISCRETE, has_addresses=False)], "vulkan", "lacks the feature bufferDeviceAddress"),
        ([Card(DISCRETE, minor_version=1)], "vulkan", "lacks Vulkan 1.2. Update its driver"),
    ],
)
def test_an_unsuitable_device_is_refused(cards, name, message, loader):
    loader.show(*cards)
    with pytest.raises(PluginError, match=message):
        opened(name)


def test_no_driver(afresh, monkeypatch):
    for variable in ("VK_ICD_FILENAMES", "VK_DRIVER_FILES"):
        monkeypatch.setenv(variable, "/no/such/driver.json")
    with pytest.raises(PluginError, match=r"no Vulkan device. Install the GPU's Vulkan driver"):
        opened("vulkan")


def test_no_loader(afresh, monkeypatch):
    monkeypatch.setattr(adapters, "LOADER", "libvulkan.so.absent")
    with pytest.raises(PluginError, match=r"no Vulkan loader .*apt-get install libvulkan1"):
        opened("vulkan")


def test_without_glslc_only_cached_shaders_serve(monkeypatch, tmp_path):
    built = cache.provide(list(libraries.STAGES.values()))
    monkeypatch.setattr(libraries, "_glslc", lambda: None)
    assert [path.parent for path in cache.provide(list(libraries.STAGES.values()))] == [path.parent for path in built]
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))
    with pytest.raises(BuildError, match=r"there is no glslc.* Install it"):
        cache.provide(list(libraries.STAGES.values()))


def test_no_headers(monkeypatch, tmp_path):
    compiler = tmp_path / "c++"
    compiler.write_text(f'#!/bin/sh\nexec {toolchain.compiler_command()} -nostdinc "$@"\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))
    with pytest.raises(BuildError, match=r"Vulkan's headers are missing.*libvulkan-dev"):
        cache.provide([libraries.RUNTIME])


def test_a_format_with_no_shader_is_refused_by_name():
    assert {name for name, format in FORMATS.items() if not libraries.has_shader(format)} == set(WITHOUT_SHADER)
    with pytest.raises(ValueError, match=r"format iq2_xxs has no Vulkan shader. Keep these experts on the CPU"):
        random_layer(("q4_k", "iq2_xxs", "q5_0")).experts(device="vulkan")


def test_nothing_else_touches_vulkan():
    code = (
        "import torch, moe_plugin.cli, moe_plugin.serving.frontend.arguments, moe_plugin.serving.worker\n"
        "weight = moe_plugin.Weight('bf16', torch.ones(1, 32, 32).bfloat16())\n"
        "moe_plugin.Experts(gate=weight, up=weight, down=weight)\n"
        "print(open('/proc/self/maps').read())"
    )
    mapped = python("-c", code).stdout
    assert "/runtime-" in mapped and "libvulkan" not in mapped and "/vulkan-" not in mapped
