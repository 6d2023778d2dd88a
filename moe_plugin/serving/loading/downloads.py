"""Stands in for an engine's download of a checkpoint, so that experts which it would pass over are not fetched.

The engine keeps the model's name. So the served name, tokenizer, revision and remote code are as without the plugin.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from moe_plugin.checkpoint.hub.without_experts import WithoutExperts
from moe_plugin.checkpoint.location import Location
from moe_plugin.serving.loading.loader import Loader

# By the first pattern that an engine asks for. Any other is a format that cannot be read by ranges, or a model's own.
_STEMS = {"*.safetensors": "model", "consolidated*.safetensors": "consolidated"}


def sparing_experts(stock: Callable[..., str], loader: Loader, is_model: Callable[[str], bool]) -> Callable[..., str]:
    """Wrap SGLang's `download_weights_from_hf`. `is_model` tells the model from a separate draft."""

    def download(name: str, folder: str | None, patterns: list[str], revision: str | None = None, **others: Any) -> str:
        stem = _STEMS.get(patterns[0])
        is_plain = not others.get("subfolder") and is_model(name)
        view = _view(loader, Location(name, revision, folder), stem) if stem and is_plain else None
        return view or stock(name, folder, patterns, revision, **others)

    return download


def instead_of(loader: Loader, model: Location, load_format: str, has_mistral_files: Callable[[], bool]) -> str:
    """Return what vLLM's loader is to read in place of a model: a folder without the experts, or the model itself.

    `model` may name a snapshot's folder, which vLLM puts in place of the name when it is offline. That may hold no
    weights. `has_mistral_files` asks the hub whether the model has Mistral's own format, which vLLM prefers.
    """
    is_folder = Path(model.name).is_dir()
    location = Location.of(model.name, None, model.download_folder) if is_folder else model
    if is_folder and (location.name == model.name or not location.revision):
        return model.name
    if load_format in ("pt", "npcache") or loader.layers_to_read() is None:
        return model.name
    if load_format != "auto":
        is_mistrals = load_format == "mistral"
    elif is_folder:
        is_mistrals = WithoutExperts(location, str(location.revision), "consolidated").has_begun()
    else:
        is_mistrals = has_mistral_files()
    return _view(loader, location, "consolidated" if is_mistrals else "model") or model.name


def _view(loader: Loader, location: Location, stem: str) -> str | None:
    """Return a folder with the checkpoint less the experts that the loader does not need, if one can be made."""
    layers = loader.layers_to_read()
    commit = location.commit()
    if layers is None or not commit:
        return None
    draft_layers = sum(layer.shard.is_draft for layer in loader.layers)
    checkpoint = WithoutExperts(location, commit, stem, draft_layers, layers, loader.dense.reads_whole_file)
    loader.after_reading.callback(checkpoint.release)
    view = checkpoint.provide()
    return str(view) if view else None
