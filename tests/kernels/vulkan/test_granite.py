"""Granite's real experts, quantized by llama.cpp's own code. scripts/test-vulkan compiles that."""

import ctypes
import os

import gguf
import numpy as np
import pytest
import torch

from local_server import GRANITE
from support import formats
from support.devices.vulkan import with_fault
from support.oracle import TOLERANCE, Layer, relative_error
from support.tools import lacking


@pytest.fixture(scope="module")
def originals():
    """Four experts of a middle layer."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download(GRANITE, "model.safetensors"), "pt") as file:
        fused, down = (
            file.get_slice(f"model.layers.12.block_sparse_moe.{name}_linear.weight")[:4].float()
            for name in ("input", "output")
        )
    return dict(zip(("gate", "up", "down"), (*fused.chunk(2, dim=1), down), strict=True))


def quantized(format, weights):
    """By the functions that llama-quantize reaches when it has no importance matrix."""
    if not (path := os.environ.get("GGML_QUANTS_LIBRARY")):
        lacking("llama.cpp's quantizer")
    ggml, kind, weights = ctypes.CDLL(path), gguf.GGMLQuantizationType[format.upper()], weights.contiguous()
    data = torch.zeros(gguf.quant_shape_to_byte_shape(weights.shape, kind), dtype=torch.uint8)
    places = (ctypes.c_void_p(tensor.data_ptr()) for tensor in (weights, data))
    if format == "q5_0":
        ggml.quantize_row_q5_0_ref(*places, ctypes.c_int64(weights.numel()))
    else:
        ggml.quantize_iq4_nl(*places, *map(ctypes.c_int64, weights.flatten(0, 1).shape), None)
    return formats.Sample(format, {"data": data}, gguf.quants.dequantize(data.numpy(), kind).astype(np.float64))


@pytest.mark.parametrize(("format", "fault"), [("q5_0", "wrong high-bit index"), ("iq4_nl", "swapped nibble planes")])
def test_real_bytes_agree_with_float64_unless_the_shader_is_wrong(
    format, fault, originals, request, monkeypatch, tmp_path
):
    layer = Layer({name: quantized(format, weights) for name, weights in originals.items()})
    assert all(relative_error(originals[name], sample.values) < 0.1 for name, sample in layer.samples.items())
    experts = layer.experts(device="vulkan")
    assert experts.nbytes <= 1.05 * sum(sample.source_bytes for sample in layer.samples.values())
    for tokens in (1, 16):
        assert layer.error(experts, *layer.batch(tokens)) <= TOLERANCE["precise"]

    request.getfixturevalue("unchecked")
    with_fault(fault, monkeypatch, tmp_path)
    assert layer.error(layer.experts(device="vulkan"), *layer.batch(1)) > 5 * TOLERANCE["fast"]
