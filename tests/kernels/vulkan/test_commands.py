import json

import pytest
from typer.testing import CliRunner

from moe_plugin.backends.vulkan import devices as adapters
from moe_plugin.backends.vulkan.backend import VulkanBackend
from moe_plugin.backends.vulkan.experts import VulkanLayer
from moe_plugin.cli import app
from moe_plugin.tools import selftest
from moe_plugin.tools.bench import gpu as gpu_bench
from moe_plugin.tools.bench import workload


def invoke(command):
    return CliRunner().invoke(app, command.split())


def test_selftest(monkeypatch):
    for name, value in {"_WIDTH": 64, "_INTERMEDIATE": 64, "_MANY": 40}.items():
        monkeypatch.setattr(selftest, name, value)
    result = invoke("selftest --device vulkan --format int4 --json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["ok"] and report["device"] == VulkanBackend.open().name
    assert {"decode", "prefill", "precise", "padding", "split"} <= {each["check"] for each in report["outcomes"]}
    assert "iq1_s has no Vulkan shader" in invoke("selftest --device vulkan --format iq1_s").stderr


def test_doctor_tries_the_device(monkeypatch):
    finding = next(VulkanBackend.examine())
    assert VulkanBackend.open().name in finding.found and "agree with the reference" in finding.found
    monkeypatch.setattr(VulkanBackend.open(), "_checked", set())
    monkeypatch.setattr(VulkanLayer, "run_experts", lambda _, x, *others: 0 * x)
    finding = next(VulkanBackend.examine())
    assert finding.status == "warning" and "failed its start-up check" in finding.remedy


def test_doctor_does_not_require_vulkan(afresh, monkeypatch):
    monkeypatch.setattr(adapters, "LOADER", "libvulkan.so.absent")
    finding = next(VulkanBackend.examine())
    assert finding.status == "ok" and "libvulkan1" in finding.remedy


def test_build_needs_no_device(afresh, monkeypatch):
    monkeypatch.setattr(adapters, "LOADER", "libvulkan.so.absent")
    paths = json.loads(invoke("build --device vulkan --json").stdout)["libraries"]
    assert paths[0].endswith(".so") and sum("/vulkan_Q5_0-" in path and path.endswith(".spv") for path in paths) == 1


def test_bench(monkeypatch):
    monkeypatch.setitem(workload.SHAPES, "granite-1b", workload.Shape(4, 2, 64, 64))
    for name, value in {"_SECONDS_PER_ROUND": 0, "_COPIED_BYTES": 4096}.items():
        monkeypatch.setattr(gpu_bench, name, value)
    command = "bench --device vulkan --shape granite-1b --tokens 1 --tokens 20 --rounds 1"
    (result,) = json.loads(invoke(f"{command} --json").stdout)["results"]
    assert result["kernel"] == "int4/vulkan/fast" and result["error"] < 5e-3
    for timing in result["timings"]:
        assert timing["gop_per_s"] * timing["ms"] * 1e6 == pytest.approx(timing["tokens"] * 2 * 6 * 64 * 64)
        assert timing["share_of_copy"] == pytest.approx(timing["gb_per_s"] / result["copy_gb_per_s"])
    assert "limit: copy" in (text := invoke(command).stdout) and "torch" not in text
