"""Tells from its name what a checkpoint's tensor is, and which layer it is in.

"Is this a routed expert?" has two answers, since the two mistakes have different costs:

- `experts_module` takes any name that looks like an expert's, under any prefix. Loading and planning use it, and they
  must not miss the experts of a family that is new.
- `is_surely_routed` takes only the names that are known in full. Downloads use it, and to them an unknown name counts
  as dense. That costs a larger download, where the opposite would lose a weight.
"""

import re
from collections.abc import Collection, Iterable

_LAYER_NUMBER = r"(?P<layer>[0-9]{1,18})"
_NUMBERED = re.compile(rf"(?:^|\.){_LAYER_NUMBER}(?=\.)")
# Granite and Step stack a layer's experts under names of their own.
_ROUTED = re.compile(r"\.experts\.|(?<=\.block_sparse_moe)\.(input|output)_linear\.|(?<=\.moe)\.(gate|up|down)_proj\b")
_PROJECTION = r"((gate|up|down|gate_up)_proj\w*|w[123])"
_SURELY_ROUTED = re.compile(
    rf"((model|language_model|backbone|transformer)\.)*((?P<mtp>mtp\.)(layers\.)?|layers\.){_LAYER_NUMBER}\."
    rf"(((mlp|block_sparse_moe|feed_forward|ffn|mixer|moe)\.)?experts\.([0-9]+\.)?{_PROJECTION}"
    r"|block_sparse_moe\.(input|output)_linear"  # Granite
    r"|moe\.(gate|up|down)_proj)"  # Step
    r"(\..*)?"
)
_ONE_EXPERTS_MATRIX = re.compile(r".*\.experts\.[0-9]+\.\w+")
_PLAIN_MATRIX = re.compile(r"(_proj|_linear|\.w[123])(\.weight)?$")
_ENCODER = re.compile(r"vision|visual|audio|projector|patch_merge|aligner|^(model\.)?(vit_|mlp1\.)")
_NGRAM_TABLE = re.compile(r"\.engram\.embed|\.ngram_embedding\.|ngram_embeddings\.embedders")
_MTP = re.compile(r"(^|\.)mtp[._]")
_UNREAD = re.compile(r"^(talker|code2wav)\.|\.(weight_shape|(weight_)?g_idx|input(_global)?_scale)$")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|(word_|tok_)?embeddings|embed|wte|token_embd)\b")
_HEAD = re.compile(r"(^|\.)lm_head\b|^(head|output)\b")
_ROUTER = r"gate|router|shared_expert_gate|ffn_gate_inp\w*"
_NEVER_QUANTIZED = re.compile(rf"\.({_ROUTER}|compressor|weights_proj|routed_expert_\w+)\b|norm|conv|hyper_connection")
_READ_BY_ATTENTION = re.compile(r"\.(kv_b_proj|indexer|wo_a)\b")
_ON_EVERY_RANK = re.compile(
    rf"\.({_ROUTER}|\w+_a_proj\w*|w(q|kv)_a\w*|wkv|compressor|indexer|routed_expert_\w+|hc_\w+)\b|latent|norm|hyper_conn"
)


def split_at_layer(name: str, lists: Collection[str] | None = ("layers",)) -> tuple[int | None, str]:
    """Return the number of a name's layer and what follows it, or None and the whole name if it is in no layer.

    `lists` says what the model's list of layers may be called. With None, the first number counts whatever it follows.
    """
    for match in _NUMBERED.finditer(name):
        word_before = name[: match.start()].rpartition(".")[2]
        if lists is None or word_before in lists:
            return int(match["layer"]), name[match.end() + 1 :]
    return None, name


def layer(name: str) -> int | None:
    """Return the number that follows `layers` in a name, or None if there is none."""
    return split_at_layer(name)[0]


def experts_module(name: str) -> str | None:
    """Return the module that an engine makes of a routed expert's tensor, or None if the name looks like no expert's.

    An example is `model.layers.3.mlp.experts`.
    """
    match = _ROUTED.search(name)
    return f"{name[: match.start()]}.experts" if match else None


def is_surely_routed(name: str) -> bool:
    """Return whether the whole name is one that a known family gives a routed expert's tensor."""
    return bool(_SURELY_ROUTED.fullmatch(name))


def surely_routed_layer(name: str) -> int | None:
    """Return the layer of a tensor that `is_surely_routed`. It is None for any other, and for one under `mtp`."""
    match = _SURELY_ROUTED.fullmatch(name)
    return int(match["layer"]) if match and not match["mtp"] else None


def draft_layer(name: str, model_layers: int) -> str | None:
    """Return the name of the MTP layer that holds a tensor which `is_surely_routed`, or None for any other tensor."""
    match = _SURELY_ROUTED.fullmatch(name)
    if match and (match["mtp"] or int(match["layer"]) >= model_layers):
        return name[: match.end("layer")]
    return None


def unquantized_experts(names: Iterable[str]) -> list[str]:
    """Return the matrices of single experts, and the modules of stacked ones, that have no scales or codes."""
    is_plain: dict[str, bool] = {}
    for name in names:
        module = experts_module(name)
        if module and not name.endswith("bias"):
            matrix = _ONE_EXPERTS_MATRIX.match(name)
            holder = matrix[0] if matrix else module
            is_plain[holder] = is_plain.get(holder, True) and bool(_PLAIN_MATRIX.search(name))
    return [holder for holder, has_only_weights in is_plain.items() if has_only_weights]


def is_encoder(name: str) -> bool:
    """Return whether a tensor belongs to a vision or audio encoder."""
    return bool(_ENCODER.search(name))


def is_ngram_table(name: str) -> bool:
    """Return whether a tensor holds the embeddings of n-grams."""
    return bool(_NGRAM_TABLE.search(name))


def is_mtp(name: str, layers: int) -> bool:
    """Return whether a tensor is in an MTP layer. Those follow the model's `layers`, or are named apart."""
    return bool(_MTP.search(name)) or (layer(name) or 0) >= layers


def is_unread(name: str) -> bool:
    """Return whether a server never loads a tensor: it is for speech output, or it is a quantizer's metadata."""
    return bool(_UNREAD.search(name))


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name))


def is_head(name: str) -> bool:
    """Return whether a tensor belongs to the output layer."""
    return bool(_HEAD.search(name))


def may_be_quantized(name: str) -> bool:
    """Return whether a tensor is a layer's matrix. Routers and the like are not: engines and quantizers skip them."""
    is_weight = name.endswith((".weight", ".qweight", ".weight_packed"))
    return is_weight and not (is_embedding(name) or is_head(name) or _NEVER_QUANTIZED.search(name))


def is_read_by_attention(name: str) -> bool:
    """Return whether engines read a module's weight directly, as they do for latent and for sparse attention."""
    return bool(_READ_BY_ATTENTION.search(name))


def is_on_every_rank(name: str) -> bool:
    """Return whether tensor parallelism gives every rank the whole of a tensor."""
    return bool(_ON_EVERY_RANK.search(name))
