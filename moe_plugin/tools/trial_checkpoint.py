"""A tiny Qwen3-MoE with random weights, whose first layer has 16-bit experts and whose second has int4 ones."""

import re
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

_GROUP = 32
_EXPERT = re.compile(r"model\.layers\.(?P<layer>\d+)\.mlp\.experts\.\d+\.\w+\.weight")
_QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "ignore": ["lm_head", r"re:.*self_attn.*", r"re:.*mlp\.gate$", r"re:.*layers\.0\..*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": _GROUP},
        }
    },
}


def write(folder: Path) -> tuple[list[int], list[float]]:
    """Write the checkpoint. Return a prompt, and the logprob that transformers gives each token after its first."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig(
        vocab_size=512,
        hidden_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        num_experts=8,
        num_experts_per_tok=4,
        moe_intermediate_size=256,
        norm_topk_prob=True,
        initializer_range=0.04,
        max_position_embeddings=1024,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).bfloat16()
    model.save_pretrained(folder)
    plain = {}
    stored = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        expert = _EXPERT.fullmatch(name)
        plain[name] = tensor * 2 if expert else tensor.clone()  # so that the experts matter most
        if expert and expert["layer"] == "1":
            plain[name], stored[f"{name}_packed"], stored[f"{name}_scale"] = _in_int4(plain[name])
        else:
            stored[name] = plain[name]

    prompt = torch.randint(3, config.vocab_size, (96,)).tolist()
    _save(folder, plain)
    logprobs = _logprobs(folder, prompt)
    _save(folder, stored)
    model.config.quantization_config = _QUANTIZATION
    model.config.save_pretrained(folder)
    return prompt, logprobs


def _in_int4(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the matrix as it is after rounding, its codes in words of eight, and the scale of each group."""
    groups = matrix.float().unflatten(1, (-1, _GROUP))
    scales = (groups.abs().amax(2, keepdim=True) / 7).bfloat16()
    codes = (groups / scales).round()
    nibbles = (codes + 8).to(torch.uint8).flatten(1)
    words = (nibbles[:, 0::2] | nibbles[:, 1::2] << 4).contiguous().view(torch.int32)
    return (codes * scales).flatten(1), words, scales.squeeze(2)


def _save(folder: Path, tensors: dict[str, torch.Tensor]) -> None:
    path = folder / "model.safetensors"
    path.unlink()  # since it may be mapped
    save_file(tensors, path, {"format": "pt"})


def _logprobs(folder: Path, prompt: list[int]) -> list[float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([prompt])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(logits)), prompt[1:]].tolist()
