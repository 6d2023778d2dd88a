"""A model whose experts, or all of whose weights, come from a GGUF file."""

import contextlib
import dataclasses
import math
import re
from typing import Any

from moe_plugin.checkpoint import names as tensor_names
from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix
from moe_plugin.checkpoint.gguf.file import BLOCK, GgufError, GgufIndex, GgufTensor
from moe_plugin.checkpoint.gguf.layer import ExpectedExperts, GgufLayer, runs_of
from moe_plugin.checkpoint.gguf.source import portable, read_index
from moe_plugin.checkpoint.gguf.whole.weights import DenseWeights, is_whole
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.gguf_original import NotWholeError, dense_weights_beside, origins
from moe_plugin.model.gguf_pairing import check_for_plan
from moe_plugin.model.model import Model, read_model
from moe_plugin.model.sizes import ExpertBytes, WeightSizes

PLACEHOLDER = "HF_MODEL"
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

Blocks = dict[int, dict[str, GgufTensor]]  # by layer, and by name within it


def with_gguf(model: Model, text: str, keeps_own_dense: bool = False) -> Model:
    """Return the model with the weights that a server takes from the GGUF file that `text` names.

    `keeps_own_dense` is for an engine that is to quantize the model's own dense weights.
    """
    return _with_file(model, read_index(portable(text)), keeps_own_dense)


def _with_file(model: Model, file: GgufIndex, keeps_own_dense: bool) -> Model:
    """Return the model with the sizes of the weights that it will take from the file."""
    blocks = _blocks(file)
    architecture = model.architecture
    layers = architecture.moe_layers
    for index in layers:
        experts = architecture.experts_of(index)
        needs = ExpectedExperts(
            experts.count, experts.matrices, architecture.experts_have_biases, len(architecture.layers)
        )
        GgufLayer(file, index, needs)  # which raises unless the layer fits the model
    routed = [_expert_bytes(blocks[index]) for index in layers]
    weights = dataclasses.replace(model.weights, routed=routed, moe_layers=tuple(layers))
    notes = list(model.notes)
    try:
        dense = None if keeps_own_dense else dense_weights_beside(file, model.name)
    except NotWholeError as reason:
        dense = None
        notes.append(f"The dense weights come from {model.name}, since {reason}")
    if dense:
        weights = _with_draft(_with_dense(weights, dense), file, dense)
    else:
        notes += filter(None, [check_for_plan(file, model)])
    basis = f"{model.basis} and GGUF headers"
    return dataclasses.replace(model, weights=weights, basis=basis, gguf=file.name, notes=tuple(notes))


def sizes_in_file(architecture: Architecture, file: GgufIndex) -> WeightSizes:
    """Return the sizes of a model that is served from this file, without asking the hub or comparing any weight."""
    sizes = WeightSizes.calculate(architecture)
    blocks = _blocks(file)
    if all("ffn_down_exps.weight" in blocks.get(index, ()) for index in architecture.moe_layers):
        sizes = dataclasses.replace(sizes, routed=[_expert_bytes(blocks[index]) for index in architecture.moe_layers])
    if is_whole(file, architecture.values):
        with contextlib.suppress(GgufError):  # the original's dense weights are then served
            dense = DenseWeights(file, architecture.values)
            return _with_draft(_with_dense(sizes, dense), file, dense)
    return sizes


def _with_draft(sizes: WeightSizes, file: GgufIndex, weights: DenseWeights) -> WeightSizes:
    """Return the sizes with the experts of the file's MTP layers, if a draft would take those."""
    if weights.why_no_draft():
        return sizes
    blocks = _blocks(file)
    with_experts = [blocks[index] for index in file.mtp_blocks if "ffn_down_exps.weight" in blocks[index]]
    return dataclasses.replace(sizes, draft=tuple(map(_expert_bytes, with_experts)))


def _with_dense(sizes: WeightSizes, weights: DenseWeights) -> WeightSizes:
    """Return the sizes with a file's dense weights. Those that an engine reads itself are held in 16 bits."""
    dense = {}
    packed = set()
    for name, tensor in weights.outline().items():
        if tensor_names.is_ngram_table(name) or (weights.is_tied and tensor_names.is_head(name)):
            continue
        is_vocabulary = tensor_names.is_head(name) or tensor_names.is_embedding(name)
        is_projection = tensor_names.may_be_quantized(name) and not tensor_names.is_read_by_attention(name)
        dense[name] = 2 * tensor.numel()
        if isinstance(tensor, FileMatrix) and (is_vocabulary or is_projection):
            dense[name] = tensor.source_bytes
            packed.add(name)
    if weights.is_tied and any(map(tensor_names.is_embedding, packed)):
        packed.add("lm_head.weight")
    formats = frozenset(["GGUF's types"] if packed else [])
    return dataclasses.replace(
        sizes, dense=dense, dense_formats=formats, quantized=frozenset(packed), has_packed_dense=True, guessed=()
    )


def read_gguf_model(text: str, keeps_own_dense: bool = False) -> Model:
    """Return the model that a GGUF file names as its base, with the file's weights, or else one from the file alone."""
    file = read_index(portable(text))
    problem = ""
    for name, note in origins(file).items():
        try:
            model = _with_file(read_model(name), file, keeps_own_dense)
        except (ValueError, GgufError) as error:
            cause = str(error).removeprefix(GgufError.PREFIX)
            problem = f"The file names {name} as its base model, which cannot be planned with: {cause}"
        else:
            is_whole = model.weights.has_packed_dense
            return dataclasses.replace(model, notes=(note, *model.notes), is_named_by_file=is_whole)
    try:
        model = _from_headers(file)
    except ValueError as error:
        raise ValueError(f"{error} {problem}".rstrip()) from None
    return dataclasses.replace(model, notes=(*model.notes, problem)) if problem else model


def _from_headers(file: GgufIndex) -> Model:
    """Return a model from the file's headers alone.

    Its family is not known without a config, so the dense weights are taken to be the original's, in 16 bits.
    """
    blocks = _blocks(file, min(file.layer_counts, default=math.inf))  # less the MTP layers
    moe_layers = tuple(index for index, block in blocks.items() if "ffn_down_exps.weight" in block)
    routed = [blocks[index] for index in moe_layers]
    try:
        if not routed:
            raise ValueError("it has no down projections of experts")
        architecture = Architecture.parse(_config(file, blocks, routed[0]["ffn_down_exps.weight"]))
    except ValueError as error:
        raise ValueError(
            f"cannot plan from {file.name} alone: {error}. "
            "Give the model that it was made from, and the file with --gguf."
        ) from None
    tensors = {name: tensor for name, tensor in file.tensors.items() if not BLOCK.fullmatch(name)}
    tensors |= {f"layers.{index}.{name}": tensor for index, block in blocks.items() for name, tensor in block.items()}
    dense = {name: 2 * math.prod(tensor.shape) for name, tensor in tensors.items() if not _is_stacked_experts(name)}
    note = (
        f"The engine needs the model that {file.description} was made from, whose dense weights are here counted in "
        f"16 bits. Put its name in place of {PLACEHOLDER}, or run: moe-plugin plan {PLACEHOLDER} --gguf FILE"
    )
    return Model(
        PLACEHOLDER,
        architecture,
        WeightSizes(list(map(_expert_bytes, routed)), dense, moe_layers=moe_layers),
        "GGUF headers",
        file.name,
        (note,),
    )


def _is_stacked_experts(name: str) -> bool:
    return bool(re.search(r"ffn_(gate|up|down|gate_up)_exps\.", name))


def _blocks(file: GgufIndex, count: float = math.inf) -> Blocks:
    """Return the tensors of the first `count` layers, by layer."""
    blocks: Blocks = {}
    for name, tensor in file.tensors.items():
        match = BLOCK.fullmatch(name)
        if match and int(match[1]) < count:
            blocks.setdefault(int(match[1]), {})[match[2]] = tensor
    return dict(sorted(blocks.items()))


def _expert_bytes(block: dict[str, GgufTensor]) -> ExpertBytes:
    tensors = {
        name: tensor for name, tensor in block.items() if _is_stacked_experts(name) and "input_scale" not in name
    }
    # Of the gate or up projection where there is one: those are two thirds of the weights.
    weights = (tensors.get(f"ffn_{projection}_exps.weight") for projection in ("up", "gate_up", "down"))
    format = next(filter(None, weights)).format
    most_ranks = runs_of(tensors["ffn_down_exps.weight"])
    assert format
    size = sum(tensor.nbytes for tensor in tensors.values())
    recoding = sum(map(_bytes_added_by_recoding, tensors.values()))
    return ExpertBytes(format.name, size, size, recoding=recoding, most_ranks=most_ranks)


def _bytes_added_by_recoding(tensor: GgufTensor) -> int:
    format = tensor.format
    if not (format and format.recoded_codec):
        return 0
    return tensor.nbytes // format.unit_bytes * format.recoded_unit_bytes - tensor.nbytes


def _config(file: GgufIndex, blocks: Blocks, down: GgufTensor) -> dict[str, Any]:
    """Return the keys of a config.json, as far as the file's headers give them.

    A file does not say which layers have a window, so every attention layer counts in full.
    """
    experts, width, intermediate = down.shape
    values = {key: file.field(f"{file.architecture}.{name}") for key, name in _KEYS.items()}
    values = {key: max(value) if isinstance(value, list) else value for key, value in values.items() if value}
    kinds = [_kind(blocks.get(index, {})) for index in range(max(blocks) + 1)]
    embedding = file.tensors.get("token_embd.weight")
    return {
        "hidden_size": width,
        "num_attention_heads": None if "attention" in kinds else 1,
        **values,
        "vocab_size": embedding.shape[0] if embedding and embedding.shape else 1,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "num_experts": experts,
        "moe_intermediate_size": intermediate,
        "moe_latent_size": 0 if width == values.get("hidden_size", width) else width,
        "mamba_num_heads": 1,
        "layer_types": kinds,
    }


def _kind(block: dict[str, GgufTensor]) -> str:
    """Return a layer's entry of `layer_types`, from the names of its tensors."""
    if any(name.startswith("ssm_") for name in block):
        return "mamba"
    return "attention" if "attn_output.weight" in block else "moe"
