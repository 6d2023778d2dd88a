"""Which of a checkpoint's tensors each dense tensor of a GGUF file was made from, by their names.

The names are those of llama.cpp's converter, for all its families at once, since its release on PyPI lacks the newest.
So a tensor may have several candidates, and their values decide.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Iterable

import gguf

from moe_plugin.checkpoint import names as tensor_names
from moe_plugin.checkpoint.gguf.file import BLOCK

_LISTS_OF_LAYERS = ("layers", "layer", "blocks", "h")
_WRAPPERS = re.compile(r"^((model|language_model|backbone|transformer|thinker|llm)\.)+")
_WEIGHT = re.compile(r"\.(weight|qweight|weight_packed)$")

# What the gguf package lacks, or the converter does by rules of its own. Names are within a layer, if it is in one.
_MORE_SOURCES = {
    "attn_qkv": ("self_attn.q_proj", "mixer.q_proj", "linear_attn.in_proj_qkvz"),  # it starts with the rows of q
    "attn_v_b": ("self_attn.kv_b_proj",),
    "attn_norm": ("attn_norm",),
    "attn_q_a": ("attn.wq_a",),
    "attn_q_b": ("attn.wq_b",),
    "attn_q_a_norm": ("attn.q_norm",),
    "attn_kv_a_norm": ("attn.kv_norm",),
    "exp_probs_b": ("ffn.gate",),
    "hc_attn_norm": ("attn_hyper_connection.hc_norm",),
    "hc_ffn_norm": ("mlp_hyper_connection.hc_norm",),
    "ffn_gate_inp": ("ffn.gate", "block_sparse_moe.router"),
    "ffn_routed_down": ("block_sparse_moe.routed_expert_down_proj",),
    "ffn_routed_norm": ("block_sparse_moe.routed_expert_norm",),
    "ffn_routed_up": ("block_sparse_moe.routed_expert_up_proj",),
    "ffn_gate_shexp": ("ffn.shared_experts.w1",),
    "ffn_up_shexp": ("ffn.shared_experts.w3",),
    "ffn_down_shexp": ("ffn.shared_experts.w2",),
    "ffn_up_exps": tuple(
        f"{block}.experts.0.{name}" for block in ("mlp", "block_sparse_moe", "mixer") for name in ("up_proj", "w3")
    ),
    "token_embd": ("embed",),
}
# The converter folds a factor into these, so they differ from the checkpoint's. They are by the file's architecture.
_FOLDED = {
    "bailingmoe": ("output",),
    "dots3note": ("attn_q_a_norm", "attn_kv_a_norm"),
    "muse-spark": ("ffn_gate_inp",),
}


def is_folded(architecture: str, kind: str) -> bool:
    """Return whether the converter multiplies tensors of this kind by a factor, so that they cannot be compared."""
    return kind in _FOLDED.get(architecture, ())


def split(name: str) -> tuple[int | None, str, str]:
    """Return the layer, the kind and the suffix of a file's tensor, such as 3, ffn_norm and weight."""
    block = BLOCK.fullmatch(name)
    layer = int(block[1]) if block else None
    name_in_layer = block[2] if block else name
    kind, _, suffix = name_in_layer.rpartition(".")
    return layer, kind, suffix


class Counterparts:
    """A checkpoint's tensors, to be looked up by the names of a GGUF file's."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[tuple[int | None, str], list[str]] = defaultdict(list)
        for name in names:
            if not (tensor_names.is_encoder(name) or tensor_names.is_unread(name) or re.search(r"\bmtp[._]", name)):
                self._names[_key(name)].append(name)

    def of(self, name: str) -> list[str]:
        """Return the names of the checkpoint's tensors that a file's tensor may have been made from."""
        layer, kind, suffix = split(name)
        found = []
        for source in _sources().get(kind, ()):
            found += self._names.get((layer, f"{source}.{suffix}"), [])
            if kind == "exp_probs_b":  # which is a parameter of the router's or the block's, with no suffix
                found += self._names.get((layer, source), []) + self._names.get((layer, f"{source}_bias"), [])
        return sorted(set(found))


def module_of(name: str) -> str:
    return _WEIGHT.sub("", name)


def _key(name: str) -> tuple[int | None, str]:
    """Return a tensor's layer and its name within that, or None and its name without wrappers."""
    layer, rest = tensor_names.split_at_layer(_WEIGHT.sub(".weight", name), _LISTS_OF_LAYERS)
    if layer is None:
        return None, _WRAPPERS.sub("", rest)
    return layer, rest


@functools.cache
def _sources() -> dict[str, set[str]]:
    """Return, for each kind of tensor in a file, what any family's checkpoint calls it."""
    sources = defaultdict(set, {kind: set(names) for kind, names in _MORE_SOURCES.items()})
    for tensor, names in gguf.TensorNameMap.mappings_cfg.items():
        sources[gguf.TENSOR_NAMES[tensor]].update(_WRAPPERS.sub("", name) for name in names)
    for tensor, names in gguf.TensorNameMap.block_mappings_cfg.items():
        kind = gguf.TENSOR_NAMES[tensor].removeprefix("blk.{bid}.")
        sources[kind].update(name.partition("{bid}.")[2] for name in names)
    return sources
