"""What a checkpoint's tensor is, by its name."""

import re
from collections.abc import Iterable

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
# Granite and Step stack a layer's experts under names of their own.
_ROUTED = re.compile(r"\.experts\.|(?<=\.block_sparse_moe)\.(input|output)_linear\.|(?<=\.moe)\.(gate|up|down)_proj\b")
_ONE_EXPERTS_MATRIX = re.compile(r".*\.experts\.[0-9]+\.\w+")
_PLAIN_MATRIX = re.compile(r"(_proj|_linear|\.w[123])(\.weight)?$")
_TOWER = re.compile(r"vision|visual|audio|projector|patch_merge|aligner|^(model\.)?(vit_|mlp1\.)")
_TABLE = re.compile(r"\.engram\.embed|\.ngram_embedding\.|ngram_embeddings\.embedders")
_PREDICTING = re.compile(r"(^|\.)mtp[._]")
_UNREAD = re.compile(r"^(talker|code2wav)\.|\.(weight_shape|(weight_)?g_idx|input(_global)?_scale)$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|(word_|tok_)?embeddings|embed|wte|token_embd)\b")
_HEAD = re.compile(r"(^|\.)lm_head\b|^(head|output)\b")
_ROUTER = r"gate|router|shared_expert_gate|ffn_gate_inp\w*"
_NEVER_QUANTIZED = re.compile(rf"\.({_ROUTER}|compressor|weights_proj|routed_expert_\w+)\b|norm|conv|hyper_connection")
_ON_EVERY_RANK = re.compile(
    rf"\.({_ROUTER}|\w+_a_proj\w*|w(q|kv)_a\w*|wkv|compressor|indexer|routed_expert_\w+|hc_\w+)\b|latent|norm|hyper_conn"
)


def layer(name: str) -> int | None:
    return int(found[1]) if (found := _LAYER.search(name)) else None


def experts_module(name: str) -> str | None:
    """The module that an engine makes of a routed expert's tensor, such as `model.layers.3.mlp.experts`."""
    return f"{name[: found.start()]}.experts" if (found := _ROUTED.search(name)) else None


def unquantized_experts(names: Iterable[str]) -> list[str]:
    """Return the matrices of single experts, and the modules of stacked ones, that have no scales or codes."""
    is_plain: dict[str, bool] = {}
    for name in names:
        if (module := experts_module(name)) and not name.endswith("bias"):
            holder = found[0] if (found := _ONE_EXPERTS_MATRIX.match(name)) else module
            is_plain[holder] = is_plain.get(holder, True) and bool(_PLAIN_MATRIX.search(name))
    return [holder for holder, has_only_weights in is_plain.items() if has_only_weights]


def is_tower(name: str) -> bool:
    """Whether it belongs to an encoder of images or sound."""
    return bool(_TOWER.search(name))


def is_table(name: str) -> bool:
    """Whether it holds the embeddings of n-grams."""
    return bool(_TABLE.search(name))


def predicts(name: str, layers: int) -> bool:
    """Whether it belongs to the layers that predict further tokens, which follow the model's or are named apart."""
    return bool(_PREDICTING.search(name)) or (layer(name) or 0) >= layers


def is_unread(name: str) -> bool:
    return bool(_UNREAD.search(name))


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


def is_head(name: str) -> bool:
    return bool(_HEAD.search(name))


def may_be_quantized(name: str) -> bool:
    """Whether it is a matrix of a layer's, and no router or the like, which engines and quantizers leave alone."""
    is_weight = name.endswith((".weight", ".qweight", ".weight_packed"))
    return is_weight and not (is_embedding(name) or is_head(name) or _NEVER_QUANTIZED.search(name))


def is_on_every_rank(name: str) -> bool:
    return bool(_ON_EVERY_RANK.search(name))
