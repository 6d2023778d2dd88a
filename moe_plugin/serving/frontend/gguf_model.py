"""Before any worker starts: finds the original of a GGUF file that was given as the model."""

from dataclasses import dataclass
from pathlib import Path

from moe_plugin.checkpoint.gguf.file import GgufError
from moe_plugin.checkpoint.gguf.source import portable, read_index
from moe_plugin.checkpoint.gguf.whole import tokenizer
from moe_plugin.model.gguf_original import find_original
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log


@dataclass(frozen=True)
class GgufModel:
    """What an engine is to be given in place of a GGUF file."""

    original: str  # its name on Hugging Face
    tokenizer: Path  # a folder, which also has the generation config
    stop_tokens: list[int]


def resolve(name: str) -> GgufModel:
    """Find a file's original, from its headers alone. So a file that cannot be served is not downloaded."""
    try:
        file = read_index(portable(name))
        original, note = find_original(file)
    except GgufError as error:
        raise PluginError(str(error).replace(GgufError.PREFIX, "moe-plugin: ", 1)) from None
    log.info("taking the config and the tokenizer of %s. %s", original.name, note)
    folder = tokenizer.adapted(file, original.folder)
    return GgufModel(original.name, folder, tokenizer.stop_tokens(file, original.folder))
