"""Plans of models whose layers do not all have the same experts."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from support.models import checkpoints
from support.models.gguf_files import write_gguf
from support.planning import invoke, plan

WIDTH = 1024
LAYERS = [(16, 512, 2), (64, 1024, 4), (32, 384, 8)]  # experts, their rows, and those of a token
KEYS = ("num_experts", "moe_intermediate_size", "num_experts_per_tok")
COMMON = {"hidden_size": WIDTH, "vocab_size": 64, "num_hidden_layers": 3, "num_attention_heads": 8}
ENTRIES = [dict(zip(KEYS, layer, strict=True)) for layer in LAYERS]
SPELLINGS = {
    "lists": dict(zip(KEYS, map(list, zip(*LAYERS, strict=True)), strict=True)),
    "blocks": {"block_configs": ENTRIES},
    "blocks, and the largest on top": ENTRIES[1] | {"block_configs": ENTRIES},
    "exceptions": ENTRIES[2] | {"per_layer_config": {"0": ENTRIES[0], "1": ENTRIES[1]}},
}
EXPERT_BYTES = [2 * 3 * rows * WIDTH for _, rows, _ in LAYERS]


def written(folder, values):
    (folder / "config.json").write_text(json.dumps(COMMON | values))
    return folder


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_layer_counts_with_its_own_experts(spelling, tmp_path):
    model = written(tmp_path, SPELLINGS[spelling])
    whole = sum(size * experts for size, (experts, _, _) in zip(EXPERT_BYTES, LAYERS, strict=True))
    report = plan(model, "--vram 24G")
    assert report["expert_bytes"] == report["vram"]["parts"]["experts"] == whole and report["gpu_experts"] == 16
    on_cpu = plan(model, "--vram 0")
    read = sum(size * top_k for size, (_, _, top_k) in zip(EXPERT_BYTES, LAYERS, strict=True))
    dense = on_cpu["ram"]["parts"]["dense weights"] - 2 * 64 * WIDTH
    assert on_cpu["decode_estimate"]["tokens_per_s"] == pytest.approx(100e9 / (read + dense))


def test_ranks_must_divide_the_experts_of_every_layer(tmp_path):
    model = written(tmp_path, SPELLINGS["lists"] | {"quantization_config": checkpoints.DIALECTS["gptq"][2]})
    assert "--tp 2 does not divide" in invoke(model, "--vram 24G --tp 2").stderr


def test_a_layer_with_one_expert_left_in_16_bits_counts_in_16_bits(tmp_path):
    sizes = {"num_hidden_layers": 2, "num_experts": 4, "moe_intermediate_size": 128, "num_experts_per_tok": 2}
    model = written(tmp_path, sizes | {"quantization_config": checkpoints.DIALECTS["gptq"][2]})
    tensors = {"model.embed_tokens.weight": torch.ones(64, WIDTH)}
    for layer, expert in torch.cartesian_prod(torch.arange(2), torch.arange(4)).tolist():
        write = checkpoints.plain if (layer, expert) == (1, 2) else checkpoints.gptq
        for name, shape in (("gate", (128, WIDTH)), ("up", (128, WIDTH)), ("down", (WIDTH, 128))):
            for suffix, tensor in write(torch.ones(shape))[0].items():
                tensors[f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.{suffix}"] = tensor.contiguous()
    save_file(tensors, model / "model.safetensors")
    report = plan(model, "--vram 0")
    weights = 4 * 3 * 128 * WIDTH
    assert report["ram"]["parts"]["experts"] == pytest.approx(weights * (2 + 33 / 64), rel=0.001)
    assert report["format"] == "int4+bf16" and "1 layers are not all stored alike" in report["notes"][0]
    assert plan(model, "--vram 0 --quantize int4")["ram"]["parts"]["experts"] < 1.1 * weights


def test_a_gguf_file_is_held_to_each_layers_own_sizes(tmp_path):
    tensors = {}
    for layer, (experts, rows, _) in enumerate(LAYERS):
        for name, shape in (("gate", (rows, WIDTH)), ("up", (rows, WIDTH)), ("down", (WIDTH, rows))):
            blocks = np.zeros((experts, shape[0], shape[1] // 32 * 18), np.uint8)
            tensors[f"blk.{layer}.ffn_{name}_exps.weight"] = blocks, "Q4_0"
    path = write_gguf(tmp_path / "experts.gguf", tensors, layers=len(LAYERS))
    report = plan(written(tmp_path, SPELLINGS["blocks"]), f"--vram 0 --gguf {path}")
    assert report["expert_bytes"] == sum(blocks.nbytes for blocks, _ in tensors.values())
