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
        stem = _STEMS.get(patterns[0])
        is_plain = not others.get("subfolder") and is_model(name)
        view = stem and is_plain and _view(loader, Location(name, revision, folder), stem)
        return view or stock(name, folder, patterns, revision, **others)

    return download


def instead_of_snapshot(loader: Loader, path: str, download_folder: str | None, load_format: str) -> str:
    """Offline, vLLM is given the path of a model's snapshot, and downloads nothing. That may have no weights."""
    location = Location.of(path, None, download_folder)
    if location.name == path or not location.revision or load_format in ("pt", "npcache"):
        return path
    is_mistrals = load_format == "auto" and WithoutExperts(location, location.revision, "consolidated").has_begun()
    return _view(loader, location, "consolidated" if is_mistrals or load_format == "mistral" else "model") or path


def _view(loader: Loader, location: Location, stem: str) -> str | None:
    if not (loader.reads_no_experts() and (commit := location.commit())):
        return None
    draft_layers = sum(layer.shard.is_draft for layer in loader.layers)
    view = WithoutExperts(location, commit, stem, draft_layers).provide()
    return str(view) if view else None
