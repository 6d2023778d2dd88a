"""The plugin's reading of compressed-tensors checkpoints, against that library, which both engines install."""

import json
import random

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams

from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.serving.dense.hidden_quantization import expanded

MATRICES = [
    f"model.layers.{layer}.mlp.experts.{expert}.{name}"
    for layer in (0, 1, 11)
    for expert in (0, 1)
    for name in ("up_proj", "down_proj")
]
TARGETS = ["Linear", "up_proj", "model.layers.1", "model.layers.1.mlp", *MATRICES[3:6], "re:.*", "re:.*down_proj$"]
TARGETS += [r"re:.*mlp\.experts\..*", r"re:.*layers\.1\..*", r"re:model\.layers\.1", "re:model.*up_proj", "re:up_proj"]
TARGETS += [r"re:model\.layers\.0\..*|model\.layers\.11\..*", r"re:.*experts\.1\.", r"re:^(model\.layers\.[01]\.).*"]


def model_of(names, rows=32, columns=256):
    root = torch.nn.Module()
    for name in names:
        *parents, last = name.split(".")
        holder = root
        for parent in parents:
            if not hasattr(holder, parent):
                holder.add_module(parent, torch.nn.Module())
            holder = getattr(holder, parent)
        holder.add_module(last, torch.nn.Linear(columns, rows, bias=False))
    return root


def test_each_matrix_gets_the_group_that_the_library_gives_it():
    rng = random.Random(0)
    for _ in range(100):
        groups = {
            f"group_{size}": {"targets": rng.sample(TARGETS, 2), "weights": {"num_bits": 4, "group_size": size}}
            for size in rng.sample([16, 32, 64, 128], 3)
        }
        config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}
        config["ignore"] = rng.sample(TARGETS[1:], rng.randint(0, 1))
        model = model_of(MATRICES)
        apply_quantization_config(model, QuantizationConfig.model_validate(config))
        quantization = Quantization(config, torch.bfloat16)
        for name in MATRICES:
            scheme = getattr(model.get_submodule(name), "quantization_scheme", None)
            assert getattr(quantization.of(name), "group", None) == (scheme and scheme.weights.group_size), (
                name,
                config,
            )


def calibrate(linear):
    """Gives a layer the scales that cover its weights, and returns the values that it then stands for."""
    args = linear.quantization_scheme.weights
    down, across = linear.weight_scale.shape if linear.weight_scale.dim() == 2 else (1, 1)
    blocks = linear.weight.data.unflatten(1, (across, -1)).unflatten(0, (down, -1))
    whole = getattr(linear, "weight_global_scale", None)
    if whole is not None:
        whole.data.fill_(1000)
    scale, zero_point = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, whole)
    linear.weight_scale.data.copy_(scale.reshape(linear.weight_scale.shape))
    linear.weight_zero_point.data.copy_(zero_point.reshape(linear.weight_scale.shape))
    return fake_quantize(linear.weight.data, linear.weight_scale, linear.weight_zero_point, args, global_scale=whole)


@pytest.mark.parametrize(
    "preset",
    ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4A16", "MXFP4A16", "MXFP8A16"],
)
def test_what_the_library_writes_is_read_as_the_values_that_it_stands_for(preset, tmp_path):
    torch.manual_seed(0)
    name = "model.layers.0.self_attn.o_proj"
    model = model_of([name], rows=256)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}))
    values = calibrate(model.get_submodule(name))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    (tmp_path / "config.json").write_text("{}")
    compressor.update_config(str(tmp_path))
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    read = dict(expanded(model.state_dict().items(), Quantization(config, torch.bfloat16), torch.float32))
    torch.testing.assert_close(read[f"{name}.weight"], values, rtol=1e-6, atol=0)
