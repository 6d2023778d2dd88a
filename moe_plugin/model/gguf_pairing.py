"""Tells a plan whether a server would accept a GGUF file beside a model."""

import re
from pathlib import Path

from moe_plugin.checkpoint.gguf import pairing
from moe_plugin.checkpoint.gguf.file import GgufIndex
from moe_plugin.checkpoint.gguf.original import UnreadableError
from moe_plugin.checkpoint.hub.file import HubError
from moe_plugin.checkpoint.location import Location
from moe_plugin.model.model import Model

_RESCALING = re.compile(r"awq|smooth_?quant|quarot|spin_?quant", re.IGNORECASE)


def check_for_plan(file: GgufIndex, model: Model) -> str | None:
    """Raise what a server would raise of this pair. Return a note for the plan if they cannot be compared yet."""
    try:
        if pairing.compare(file, Location(model.name), model.architecture.config.quantization, may_fetch=True):
            return None
        reason = "they have no tensor in common"
    except UnreadableError as error:
        reason = f"the model {error}"
    except HubError as error:
        reason = f"the file {error}"
    pairing.require_something_compared(file, [])
    if is_known_to_be_rescaled(model):
        raise file.error(f"does not go with {model.name}: by its name or config, {pairing.RESCALED}. {pairing.REMEDY}")
    return (
        f"The GGUF file has not been compared with {model.name}, since {reason.partition('. ')[0].rstrip('.')}. "
        "A server refuses the file unless it was made from this very model."
    )


def is_known_to_be_rescaled(model: Model) -> bool:
    """Return whether a checkpoint says that its quantizer has moved factors between its layers, as AWQ does."""
    config = model.architecture.config.quantization_config
    if not config:
        return False
    texts = [Path(model.name).name, *map(str, config.values())]
    folder = Location(model.name).folder()
    recipe = folder / "recipe.yaml" if folder else None  # llm-compressor's, whose config does not tell
    if recipe and recipe.is_file():
        texts.append(recipe.read_text(errors="replace"))
    # AutoRound borrows AWQ's packing, but not its factors.
    return any(_RESCALING.search(text) for text in texts if not text.startswith("auto_round"))
