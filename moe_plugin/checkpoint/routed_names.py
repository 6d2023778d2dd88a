"""Tells a checkpoint's routed experts from its other tensors, by name.

A name that is not known here counts as dense. That costs a larger download, where the opposite would lose a weight.
"""

import re

_PROJECTION = r"((gate|up|down|gate_up)_proj\w*|w[123])"
_ROUTED = re.compile(
    r"((model|language_model|backbone|transformer)\.)*((?P<draft>mtp\.)(layers\.)?|layers\.)(?P<layer>[0-9]{1,9})\."
    rf"(((mlp|block_sparse_moe|feed_forward|ffn|mixer|moe)\.)?experts\.([0-9]+\.)?{_PROJECTION}"
    r"|block_sparse_moe\.(input|output)_linear"  # Granite
    r"|moe\.(gate|up|down)_proj)"  # Step
    r"(\..*)?"
)


def is_routed(name: str) -> bool:
    return bool(_ROUTED.fullmatch(name))


def routed_layer(name: str) -> int | None:
    """Return the number of a routed expert's layer. None for other tensors, and for a draft that is named apart."""
    match = _ROUTED.fullmatch(name)
    return int(match["layer"]) if match and not match["draft"] else None


def draft_layer(name: str, model_layers: int) -> str | None:
    """Names the layer of a routed expert's tensor, if it is one of those that predict further tokens."""
    if (match := _ROUTED.fullmatch(name)) and (match["draft"] or int(match["layer"]) >= model_layers):
        return name[: match.end("layer")]
    return None
