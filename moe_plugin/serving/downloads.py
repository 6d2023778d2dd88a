"""Stands in for an engine's download of a checkpoint, so that experts which it would pass over are not fetched.

The engine keeps the model's name. So the served name, tokenizer, revision and remote code are as without the plugin.
"""

from collections.abc import Callable
from typing import Any

from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.without_experts import WithoutExperts
from moe_plugin.serving.loader import Loader

# By the first pattern that an engine asks for. Any other is a format that cannot be read by ranges, or a model's own.
_STEMS = {"*.safetensors": "model", "consolidated*.safetensors": "consolidated"}


def sparing_experts(stock: Callable[..., str], loader: Loader, is_model: Callable[[str], bool]) -> Callable[..., str]:
    """Wraps `download_weights_from_hf`, which both engines have. `is_model` tells the model from a separate draft."""

    def download(name: str, folder: str | None, patterns: list[str], revision: str | None = None, **others: Any) -> str:
        location, stem = Location(name, revision, folder), _STEMS.get(patterns[0])
        is_plain = not others.get("subfolder") and is_model(name)
        if stem and is_plain and loader.reads_no_experts() and (commit := location.commit()):
            draft_layers = sum(layer.shard.is_draft for layer in loader.layers)
            if view := WithoutExperts(location, commit, stem, draft_layers).provide():
                return str(view)
        return stock(name, folder, patterns, revision, **others)

    return download
