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

from support.models import checkpoints
from support.models.architectures import ARCHITECTURES, AS_PUBLISHED, COMMON
from support.models.gguf_files import write_gguf

PROMPT = np.random.default_rng(0).integers(3, 512, 96).tolist()

_EXPERT = re.compile(r".*layers\.(?P<layer>\d+)\..*\.experts\.(?P<expert>\d+)\.(?P<projection>\w+)\.weight")
_STACKED = re.compile(r".*\.experts\.(gate_up|down)_proj")  # gpt-oss and Llama 4: [E, K, N]
_IN_GGUF = {"mlp.gate": "ffn_gate_inp", "post_attention_layernorm": "ffn_norm", "self_attn.o_proj": "attn_output"}


@dataclass(frozen=True)
class TinyModel:
    folder: Path
    logprobs: np.ndarray  # of each token of PROMPT after the first
    block: tuple = ()  # the input and output of the last MoE block


def evaluate(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    block = []
    for module in [module for module in model.modules() if hasattr(module, "experts")][-1:]:
        is_layer = hasattr(module, "self_attn")  # Gemma-4 has no block: its router and experts stand in the layer
        (module.router if is_layer else module).register_forward_pre_hook(lambda _, x: block.append(x[0]))
        (module.experts if is_layer else module).register_forward_hook(
            lambda _, x, y: block.append(y[0] if isinstance(y, tuple) else y)
        )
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
    _configure(folder, **changes)
    return folder


def _configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def zero_experts(tensors):
    """Whichever of a down projection's weights, scales and biases are floats become zeros."""
    is_down = re.compile(r"\.experts\.(\d+\.)?(down_proj|w2)|output_linear").search
    return {name: torch.zeros_like(t) if is_down(name) and t.is_floating_point() else t for name, t in tensors.items()}


def _random_tensors(folder, architecture, changes):
    class_name, settings = ARCHITECTURES[architecture]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, class_name)(**COMMON | settings | changes)
    )
    model.bfloat16().save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name, tensor in tensors.items():
        if ".experts." in name and name.endswith("bias"):
            tensor.normal_(std=0.5)
        elif name.endswith("per_expert_scale"):
            tensor.uniform_(0.5, 2)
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
    # Kimi-K2's config names these too. SGLang 0.5.23 does not find DeepSeek's by their parts.
    fused = [name.replace(".gate_proj", ".gate_up_proj") for name in others if name.endswith(".gate_proj")]
    return {
        **config,
        **{
            "compressed-tensors": {"ignore": [*others, *fused]},
            "modelopt": {"ignore": others, "producer": {"name": "modelopt"}},
            "mxfp8": {"ignored_layers": others},
            "quark": {"exclude": others},
            "auto-round": {"extra_config": {name: {"bits": 16, "data_type": "fp"} for name in others}},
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
    _configure(folder, **AS_PUBLISHED.get(architecture, {}))
    if config:
        _configure(folder, quantization_config=_quantization_config(config, tensors))
    return model


def build_mixed(folder, architecture, dialects, quantization, **changes):
    """A matrix is in the dialect of the first expression in `dialects` that its name holds, or else in bf16."""
    tensors, stored = _random_tensors(folder, architecture, changes), {}
    for name, tensor in tensors.items():
        if dialect := next((each for pattern, each in dialects.items() if re.search(pattern, name)), None):
            parts, tensors[name] = checkpoints.DIALECTS[dialect][1](tensor.float())
            stored |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        else:
            stored[name] = tensor
    save(folder, tensors)
    model = evaluate(folder, PROMPT)
    save(folder, stored)
    _configure(folder, **AS_PUBLISHED.get(architecture, {}), quantization_config=quantization)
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
        if (dense := re.fullmatch(r".*layers\.(\d+)\.(.+)\.weight", name)) and dense[2] in _IN_GGUF:
            stored[f"blk.{dense[1]}.{_IN_GGUF[dense[2]]}.weight"] = tensor.float().numpy()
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
