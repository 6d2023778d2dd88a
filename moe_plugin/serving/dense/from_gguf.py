"""Feeds a model its dense weights from a GGUF file. The original checkpoint gives only a vision or audio encoder."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from moe_plugin.checkpoint import names
from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix
from moe_plugin.checkpoint.gguf.whole.weights import DenseWeights
from moe_plugin.core.weight import Weight
from moe_plugin.model.config import HIDDEN_QUANTIZATION, quantization_config_of
from moe_plugin.serving.named_tensors import Named, change_while_loading

# The key of a config that says so to the workers. Its value also keeps an engine from reusing a graph that it has
# compiled for a file of other types.
_MARK = "moe_plugin_gguf"


def overrides(config: Any, weights: DenseWeights) -> dict[str, Any]:
    """Return the changes to a transformers config with which an engine builds the model that the file holds.

    The original's quantization is hidden from the engine, and kept for a draft that the file lacks.
    """
    changes: dict[str, Any] = {"tie_word_embeddings": weights.is_tied}
    quantization = quantization_config_of(config)
    if quantization:
        changes["quantization_config"] = None
    text = config.get_text_config()
    nested = {key: dict(changes) for key, value in vars(config).items() if value is text}
    hidden = {HIDDEN_QUANTIZATION: quantization} if quantization else {}
    return {_MARK: weights.digest, **changes, **hidden, **nested}


def is_marked(config: Any) -> bool:
    """Return whether `overrides` has been applied to this config."""
    return bool(getattr(config, _MARK, None))


def bytes_per_weight(weights: DenseWeights) -> float:
    """Return what a weight of the file's large matrices takes on average."""
    matrices = {name: tensor for name, tensor in weights.outline().items() if tensor.dim() == 2}
    packed = [tensor for name, tensor in matrices.items() if _may_stay_packed(name)]
    size = sum(tensor.source_bytes if isinstance(tensor, FileMatrix) else 2 * tensor.numel() for tensor in packed)
    return size / sum(tensor.numel() for tensor in packed)


def previews(weights: DenseWeights) -> Iterator[Weight]:
    """Yield a weight on the meta device for each type and width that the file's quantized matrices have."""
    found = {}
    for name, tensor in weights.outline().items():
        if isinstance(tensor, FileMatrix) and _may_stay_packed(name):
            parts, _ = tensor.packable()
            found.update({(part._format.name, part._shape[2]): part for part in parts})
    yield from found.values()


def _may_stay_packed(name: str) -> bool:
    return not (names.is_read_by_attention(name) or names.is_ngram_table(name))


def has_encoder(model: torch.nn.Module) -> bool:
    return any(names.is_encoder(name) for name, _ in model.named_parameters())


def feed_while_loading(model: Any, weights: Iterable[Named]) -> None:
    """Have a model load the file's weights. An engine downloads a checkpoint only once its tensors are asked for."""
    tensors = iter(weights)  # which lets go of the file once it is exhausted
    needs_original = has_encoder(model)

    def replace(original: Iterable[Named]) -> Iterable[Named]:
        encoder = (named for named in original if names.is_encoder(named[0])) if needs_original else ()
        return itertools.chain(encoder, tensors)

    change_while_loading(model, replace)
