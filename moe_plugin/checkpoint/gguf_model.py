"""A model whose experts come from a GGUF file."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

from moe_plugin.checkpoint.architecture import Architecture
from moe_plugin.checkpoint.gguf_file import GgufFile, GgufTensor
from moe_plugin.checkpoint.model import Model
from moe_plugin.checkpoint.sizes import ExpertBytes, WeightSizes

PLACEHOLDER = "HF_MODEL"
_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
_KEYS = {
    "max_position_embeddings": "context_length",
    "num_experts_per_tok": "expert_used_count",
    "hidden_size": "embedding_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
    "qk_rope_head_dim": "rope.dimension_count",
    "qk_nope_head_dim": "attention.value_length_mla",
    "v_head_dim": "attention.value_length_mla",
    "intermediate_size": "feed_forward_length",
    "mamba_head_dim": "ssm.inner_size",
    "ssm_state_size": "ssm.state_size",
    "n_groups": "ssm.group_count",
}

Blocks = dict[int, dict[str, GgufTensor]]


def names_gguf(text: str) -> bool:
    """Whether it is the path of a GGUF file, or a repository and a quantization as in owner/name:Q4_K_M."""
    return text.lower().endswith(".gguf") or bool(re.fullmatch(r"[\w.-]+/[\w.-]+:[\w.-]+", text))


def with_gguf_experts(model: Model, text: str | Path) -> Model:
    path: Any = str(Path(text).expanduser().absolute())
    file = GgufFile(Path(path))
    blocks, architecture = _blocks(file), model.architecture
    shape = (architecture.config.experts, *architecture.expert_matrices["down_proj"])
    for index in architecture.moe_layers:
        if (down := blocks.get(index, {}).get("ffn_down_exps.weight")) is None or down.shape != shape:
            raise ValueError(
                f"{path} holds {file.description}, whose layer {index} lacks experts of the shape that {model.name} "
                f"has, {list(shape)}. Use a file made from that model."
            )
    routed = [_expert_bytes(blocks[index]) for index in architecture.moe_layers]
    weights = dataclasses.replace(model.weights, routed=routed)
    return dataclasses.replace(model, weights=weights, basis=f"{model.basis} and GGUF headers", gguf=path)


def read_gguf_model(text: str | Path) -> Model:
    """The engine reads the dense weights from another checkpoint, which is taken to be in 16 bits."""
    path: Any = str(Path(text).expanduser().absolute())
    file = GgufFile(Path(path))
    blocks = _blocks(file)
    routed = [block for block in blocks.values() if "ffn_down_exps.weight" in block]
    try:
        if not routed or len(routed[0]["ffn_down_exps.weight"].shape) != 3:
            raise ValueError("it has no down projections of experts")
        architecture = Architecture.parse(_config(file, blocks, routed[0]["ffn_down_exps.weight"]))
    except ValueError as error:
        raise ValueError(
            f"cannot plan from {path} alone: {error}. Give the model that it was made from, and the file with --gguf."
        ) from None
    tensors = {name: tensor for name, tensor in file.tensors.items() if not _BLOCK.fullmatch(name)}
    tensors |= {f"{index}.{name}": tensor for index, block in blocks.items() for name, tensor in block.items()}
    dense = {name: 2 * math.prod(tensor.shape) for name, tensor in tensors.items() if "_exps." not in name}
    note = (
        f"The engine takes all but the experts from the model that {file.description} was made from, here counted in "
        f"16 bits. Put its name in place of {PLACEHOLDER}, or run: moe-plugin plan {PLACEHOLDER} --gguf FILE"
    )
    return Model(
        PLACEHOLDER, architecture, WeightSizes(list(map(_expert_bytes, routed)), dense), "GGUF headers", path, (note,)
    )


def _blocks(file: GgufFile) -> Blocks:
    """Groups the tensors by layer, leaving out the layers that predict further tokens."""
    blocks: Blocks = {}
    for name, tensor in file.tensors.items():
        if (match := _BLOCK.fullmatch(name)) and int(match[1]) < min(file.layer_counts, default=math.inf):
            blocks.setdefault(int(match[1]), {})[match[2]] = tensor
    return dict(sorted(blocks.items()))


def _expert_bytes(block: dict[str, GgufTensor]) -> ExpertBytes:
    tensors = {name: tensor for name, tensor in block.items() if "_exps." in name and "input_scale" not in name}
    # Of the gate or up projection where there is one: those are two thirds of the weights.
    format = tensors.get("ffn_up_exps.weight", tensors["ffn_down_exps.weight"]).format
    assert format
    size = sum(tensor.data.nbytes for tensor in tensors.values())
    return ExpertBytes(format.name, size, size)


def _config(file: GgufFile, blocks: Blocks, down: GgufTensor) -> dict[str, Any]:
    """A file does not say which layers have a window, so every attention layer counts in full."""
    family, (experts, width, intermediate) = file.field("general.architecture"), down.shape
    values = {key: file.field(f"{family}.{name}") for key, name in _KEYS.items()}
    values = {key: max(value) if isinstance(value, list) else value for key, value in values.items() if value}
    kinds = [_kind(blocks.get(index, {})) for index in range(max(blocks) + 1)]
    embedding = file.tensors.get("token_embd.weight")
    return {
        "hidden_size": width,
        "num_attention_heads": None if "attention" in kinds else 1,
        **values,
        "vocab_size": embedding.shape[0] if embedding else 1,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "num_experts": experts,
        "moe_intermediate_size": intermediate,
        "moe_latent_size": width * (width != values.get("hidden_size", width)),
        "mamba_num_heads": 1,
        "layer_types": kinds,
    }


def _kind(block: dict[str, GgufTensor]) -> str:
    if any(name.startswith("ssm_") for name in block):
        return "mamba"
    return "attention" if "attn_output.weight" in block else "moe"
