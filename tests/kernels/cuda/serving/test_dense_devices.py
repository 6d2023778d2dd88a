"""How a server builds its dense layers for an engine on CUDA."""

from unittest import mock

import torch

from moe_plugin.backends.base import Options
from moe_plugin.serving.dense.devices import DenseDevice, open_device
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.util.errors import BuildError
from support.oracle import TOLERANCE, random_dense, relative_error


def opened(**engine):
    return open_device(torch.device("cuda"), torch.bfloat16, EngineDevice(**engine), Options())


def test_quantized_weights_stay_packed_and_an_embedding_stays_in_ram(gpu):
    device = opened(is_cuda=True)
    for case, kernel in {"q4_k": f"q4_k/{gpu.label}/fast", "bf16": "bfloat16/torch"}.items():
        dense = random_dense([case], [20], 256)
        dense.samples[0].extras.clear()
        x = dense.inputs(2).bfloat16()
        linear = device.build(dense.weights(), is_multiplied=True)
        assert linear.kernel == kernel
        assert relative_error(linear(x.to(gpu.device)).cpu(), dense.expected(x)) <= TOLERANCE["fast"]
        embedding = device.build(dense.weights(), is_multiplied=False)
        assert [name for name, _ in embedding.named_buffers()] == ["handle"]
        rows = embedding.rows(torch.arange(20, device=gpu.device), torch.float32)
        assert relative_error(rows.cpu(), dense.matrix) <= 1e-6
    assert device.held_bytes(2 << 30, 1 << 30, is_multiplied=True) == 1 << 30
    assert device.held_bytes(2 << 30, 1 << 30, is_multiplied=False) == 3 << 20  # of page tables


def test_with_no_compiler_or_on_rocm_the_budget_counts_expanded_weights(gpu, monkeypatch, log):
    monkeypatch.setattr(gpu, "libraries", mock.Mock(side_effect=BuildError("there is no nvcc")))
    assert type(opened(is_rocm=True)) is DenseDevice and not log.text
    assert type(opened(is_cuda=True, is_batch_invariant=True)) is DenseDevice and "nvcc" not in log.text
    device = opened(is_cuda=True)
    assert device.held_bytes(100, 50, is_multiplied=True) == device.held_bytes(100, 50, is_multiplied=False) == 200
    assert "dense layers are expanded, which takes more VRAM, since there is no nvcc" in log.text


def test_a_format_that_steps_down_is_budgeted_in_16_bits(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "keeps_packed", lambda weights, options, in_ram: in_ram)
    device = opened(is_cuda=True)
    for is_multiplied in (True, False):
        device.prepare(random_dense(["q4_k"], [20], 256).weights(), is_multiplied)
    assert device.held_bytes(100, 50, is_multiplied=True) == 200 and device.pinned_bytes(50) == 50
