import json

import pytest
import torch
from typer.testing import CliRunner

from moe_plugin.backends.cuda.experts import CudaLayer
from moe_plugin.cli import app
from moe_plugin.tools import selftest
from moe_plugin.tools.bench import gpu as gpu_bench
from moe_plugin.tools.bench import workload


def invoke(command):
    return CliRunner().invoke(app, command.split())


@pytest.fixture
def small_selftest(monkeypatch):
    for name, value in {"_WIDTH": 64, "_INTERMEDIATE": 64, "_MANY": 40}.items():
        monkeypatch.setattr(selftest, name, value)


@pytest.mark.exhaustive
def test_selftest(gpu, small_selftest):
    result = invoke("selftest --device cuda --format int8 --json")
    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["ok"] and report["device"] == gpu.name
    checks = [outcome["check"] for outcome in report["outcomes"] if outcome["subject"] == "int8"]
    assert checks == ["decode", "prefill", "precise", "padding", "dtypes", "split", "graph", "streaming"]


@pytest.mark.exhaustive  # test_stepping_down.py has a kernel that selftest must notice
def test_selftest_notices_a_graph_that_does_not_replay_and_a_wrong_result(gpu, small_selftest, monkeypatch):
    capture, run = gpu.capture, CudaLayer.run_experts
    monkeypatch.setattr(gpu, "capture", lambda function: (capture(function)(), lambda: None)[1])
    monkeypatch.setattr(CudaLayer, "run_experts", lambda *a: run(*a).mul_(1.01) if len(a[1]) == 40 else run(*a))
    result = invoke("selftest --device cuda --format int8")
    assert (
        result.exit_code == 1 and "graph FAILED" in result.stdout and "int8, precise: an error of 0.01" in result.stdout
    )


def test_doctor_tries_the_gpu(gpu, monkeypatch):
    for name, value in {"is_available": True, "device_count": 1, "get_device_name": gpu.name}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    assert "hand-off to the CPU agree" in next(gpu.examine()).found
    gpu._checked.clear()
    monkeypatch.setattr(CudaLayer, "run_experts", lambda _, x, *others: torch.zeros_like(x))
    finding = next(gpu.examine())
    assert finding.status == "warning" and "failed its start-up check" in finding.remedy


def test_bench(gpu, monkeypatch):
    monkeypatch.setitem(workload.SHAPES, "granite-1b", workload.Shape(4, 2, 64, 64))
    for name, value in {"_SECONDS_PER_ROUND": 0, "_COPIED_BYTES": 4096, "_HAND_OFFS": 2}.items():
        monkeypatch.setattr(gpu_bench, name, value)
    command = "bench --device cuda --shape granite-1b --tokens 1 --tokens 20 --rounds 1"
    (result,) = json.loads(invoke(f"{command} --json").stdout)["results"]
    assert result["kernel"] == f"int4/sm_{gpu.compute_capability}/fast" and result["error"] < 2e-2
    assert set(result) == {"kernel", "bytes_held", "error", "copy_gb_per_s", "hand_off_us", "timings"}
    for timing in result["timings"]:
        assert set(timing) == {"tokens", "ms", "gb_per_s", "gop_per_s", "share_of_copy", "torch_ms", "speed_up"}
        assert timing["gop_per_s"] * timing["ms"] * 1e6 == pytest.approx(timing["tokens"] * 2 * 6 * 64 * 64)
        assert timing["share_of_copy"] == pytest.approx(timing["gb_per_s"] / result["copy_gb_per_s"])
    assert "torch bf16" in invoke(command).stdout
