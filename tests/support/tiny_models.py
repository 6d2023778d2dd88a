"""Tiny random checkpoints of real architectures, with the logprobs that transformers gives for them in fp32."""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import checkpoints
from support.gguf_files import write_gguf

PROMPT = np.random.default_rng(0).integers(3, 512, 96).tolist()

_COMMON = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.04,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GQA = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 64}
_YARN = {"original_max_position_embeddings": 256, "mscale": 1.0, "mscale_all_dim": 1.0}

ARCHITECTURES = {
    "qwen3": ("Qwen3MoeConfig", {**_GQA, "num_experts": 8, "moe_intermediate_size": 256, "norm_topk_prob": True}),
    "deepseek": (
        "DeepseekV3Config",
        {
            "num_hidden_layers": 3,
            "first_k_dense_replace": 1,
            "num_key_value_heads": 4,
            "n_routed_experts": 8,
            "moe_intermediate_size": 256,
            "moe_layer_freq": 1,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 2.5,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, **_YARN},
            "q_lora_rank": 64,  # the other sizes of its attention are the real ones, which the engines' kernels need
        },
    ),
    "gpt-oss": ("GptOssConfig", {**_GQA, "num_local_experts": 8, "max_position_embeddings": 131072}),
    "llama4": (
        "Llama4TextConfig",
        {**_GQA, "num_local_experts": 8, "num_experts_per_tok": 1, "intermediate_size_mlp": 256},
    ),
    "nemotron": (
        "NemotronHConfig",
        {
            "layers_block_type": ["attention", "moe", "mamba", "moe"],
            "num_key_value_heads": 2,
            "head_dim": 64,
            "n_routed_experts": 8,
            "moe_intermediate_size": 352,
            "moe_shared_expert_intermediate_size": 64,
            "mamba_num_heads": 8,
            "mamba_head_dim": 64,
            "n_groups": 1,
            "ssm_state_size": 64,
            "chunk_size": 32,
        },
    ),
    "glm": (
        "Glm4MoeConfig",
        {
            **_GQA,
            "num_hidden_layers": 3,
            "n_routed_experts": 8,
            "moe_intermediate_size": 256,
            "routed_scaling_factor": 2.5,
        },
    ),
    "mixtral": ("MixtralConfig", {**_GQA, "num_local_experts": 8, "num_experts_per_tok": 2}),
    "dense": ("Qwen3Config", _GQA),
}

_EXPERT = re.compile(r".*layers\.(?P<layer>\d+)\..*\.experts\.(?P<expert>\d+)\.(?P<projection>\w+)\.weight")
_STACKED = re.compile(r".*\.experts\.(gate_up|down)_proj")  # gpt-oss and Llama 4: [E, K, N]


@dataclass(frozen=True)
class TinyModel:
    folder: Path
    logprobs: np.ndarray  # of each token of PROMPT after the first
    block: tuple = ()  # the input and output of the last MoE block


def evaluate(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    block = []
    for module in [module for module in model.modules() if hasattr(module, "experts")][-1:]:
        module.register_forward_hook(lambda _, x, y: block.extend([x[0], y[0] if isinstance(y, tuple) else y]))
    with torch.no_grad():
        logits = model(torch.tensor([tokens]), use_cache=False).logits[0, :-1]
    logprobs = logits.log_softmax(-1)[range(len(logits)), tokens[1:]].numpy()
    return TinyModel(folder, logprobs, tuple(tensor.reshape(len(tokens), -1) for tensor in block))


def save(folder, tensors):
    (folder / "model.safetensors").unlink(missing_ok=True)  # it may be mapped
    save_file(
        {name: tensor.contiguous().clone() for name, tensor in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def rewritten(source, folder, change):
    """A copy of a checkpoint whose tensors `change` has edited."""
    folder.mkdir()
    for path in Path(source).iterdir():
        if path.name != "model.safetensors":
            (folder / path.name).symlink_to(path)
    save(folder, change(load_file(Path(source) / "model.safetensors")))
    return folder


def reconfigured(source, folder, **changes):
    """A copy of a checkpoint with other values in its config."""
    shutil.copytree(source, folder)
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    return folder


def zero_experts(tensors):
    """Whichever of a down projection's weights, scales and biases are floats become zeros."""
    is_down = re.compile(r"\.experts\.(\d+\.)?(down_proj|w2)|output_linear").search
    return {name: torch.zeros_like(t) if is_down(name) and t.is_floating_point() else t for name, t in tensors.items()}


def _random_tensors(folder, architecture, changes):
    class_name, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, class_name)(**_COMMON | settings | changes)
    )
    model.bfloat16().save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if ".experts." in name and name.endswith("bias"):
            tensor.normal_(std=0.5)
        elif _EXPERT.fullmatch(name) or _STACKED.fullmatch(name):
            tensor *= 6 if architecture == "gpt-oss" else 2  # so that experts matter, and reach gpt-oss's clamp
    return tensors


def _unquantized_modules(tensors):
    modules = {
        name.rpartition(".")[0] for name, tensor in tensors.items() if ".experts." not in name and tensor.dim() == 2
    }
    return sorted(modules)


def _quantization_config(config, tensors):
    """Only the routed experts are quantized, which each dialect has its own way of saying."""
    others = _unquantized_modules(tensors)
    return {
        **config,
        **{
            "compressed-tensors": {"ignore": others},
            "modelopt": {"ignore": others, "producer": {"name": "modelopt"}},
            "gptq": {"dynamic": {"-:.*(self_attn|lm_head|mlp.gate$)": {}}},
        }.get(config["quant_method"], {"modules_to_not_convert": others}),
    }


def build(folder, architecture, dialect="bf16", **changes):
    _, write, config = checkpoints.DIALECTS[dialect]
    tensors, stored = _random_tensors(folder, architecture, changes), {}
    for name, tensor in tensors.items():
        if _EXPERT.fullmatch(name):
            parts, tensors[name] = write(tensor.float())
            stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        elif _STACKED.fullmatch(name) and config:
            parts, values = write(tensor.mT.flatten(0, 1).float())
            tensors[name] = values.unflatten(0, (len(tensor), -1)).mT
            stored[f"{name}_blocks"] = parts["weight"].view(len(tensor), tensor.shape[2], -1, 16)
            stored[f"{name}_scales"] = parts["weight_scale"].unflatten(0, (len(tensor), -1))
        else:
            stored[name] = tensor
    save(folder, tensors)
    model = evaluate(folder, PROMPT)
    save(folder, stored)
    if config:
        settings = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(
            json.dumps(settings | {"quantization_config": _quantization_config(config, tensors)})
        )
    return model


def build_with_gguf(folder, architecture, types):
    """The experts go to experts.gguf, quantized by the gguf package. The checkpoint keeps zeros in their place."""
    tensors, banks = _random_tensors(folder, architecture, {}), {}
    for match in sorted(filter(None, map(_EXPERT.fullmatch, tensors)), key=lambda match: int(match["expert"])):
        projection = match["projection"].removesuffix("_proj")
        kind = gguf.GGMLQuantizationType[types[projection]]
        data = gguf.quants.quantize(tensors[match[0]].float().numpy(), kind)
        tensors[match[0]] = torch.from_numpy(gguf.quants.dequantize(data, kind))
        banks.setdefault((f"blk.{match['layer']}.ffn_{projection}_exps.weight", kind.name), []).append(data)
    stored = {name: (np.stack(experts), kind) for (name, kind), experts in banks.items()}
    for name, tensor in tensors.items():
        if router := re.fullmatch(r".*layers\.(\d+)\.mlp\.gate\.weight", name):
            stored[f"blk.{router[1]}.ffn_gate_inp.weight"] = tensor.float().numpy()
    write_gguf(folder / "experts.gguf", stored, layers=ARCHITECTURES[architecture][1]["num_hidden_layers"])
    save(folder, tensors)
    model = evaluate(folder, PROMPT)
    save(folder, zero_experts(tensors))
    return model


def disagreement(actual, expected):
    """The median, because an engine's bf16 sends the odd token to another expert than fp32 does."""
    return float(np.median(abs(np.array(actual) - expected)))


# Rounding to bf16 alone moves logprobs by up to half of this.
AGREEMENT = 0.03
