"""Before any worker starts: decides where the dense weights come from, and changes the model's config to suit."""

from typing import Any

from moe_plugin.checkpoint.gguf.file import GgufError, GgufIndex
from moe_plugin.checkpoint.gguf.source import open_file
from moe_plugin.checkpoint.gguf.whole.weights import DenseWeights
from moe_plugin.model.gguf_original import Original
from moe_plugin.serving.dense import dense_weights, from_gguf
from moe_plugin.util.log import log

_MODELOPT_CONFIG = "hf_quant_config.json"


def overrides(config: Any, gguf: str | None, model: str, revision: str | None) -> dict[str, Any]:
    """Return the changes to a model's config, from transformers, that its dense weights need.

    The engine merges nested ones.
    """
    weights = _dense_weights(open_file(gguf), model, revision) if gguf else None
    return from_gguf.overrides(config, weights) if weights else dense_weights.overrides(config)


def _dense_weights(file: GgufIndex, model: str, revision: str | None) -> DenseWeights | None:
    """Return the file's dense weights if they can be served with this model's config, or say why they cannot.

    The model's own are then served, once they have been found to agree with the file's.
    """
    if "token_embd.weight" not in file.tensors:
        return None
    try:
        original = Original.fetch(model, revision)
        weights = original.dense_weights_in(file)
    except GgufError as error:
        log.warning("the dense weights come from %s, since the GGUF file %s", model, error.problem)
        return None
    except ValueError as error:  # the engine may find the model elsewhere, or will say why not
        log.warning("the dense weights come from %s, since %s", model, error)
        return None
    if not weights:
        log.info("the dense weights come from %s, since those of %s cannot be read yet", model, file.description)
    elif (original.folder / _MODELOPT_CONFIG).is_file():
        log.info(
            "the dense weights come from %s, whose %s an engine would apply to the file's", model, _MODELOPT_CONFIG
        )
        return None
    return weights
