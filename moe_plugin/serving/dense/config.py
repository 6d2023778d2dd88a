"""Before any worker starts: decides where the dense weights come from, and changes the model's config to suit."""

from typing import Any

from moe_plugin.checkpoint.gguf.source import open_file
from moe_plugin.model.gguf_original import NotWholeError, dense_weights_beside
from moe_plugin.serving.dense import from_gguf, hidden_quantization
from moe_plugin.util.log import log


def overrides(config: Any, gguf: str | None, model: str, revision: str | None) -> dict[str, Any]:
    """Return the changes to a model's config, from transformers, that its dense weights need.

    The engine merges nested ones.
    """
    try:
        weights = dense_weights_beside(open_file(gguf), model, revision) if gguf else None
    except NotWholeError as reason:
        log.warning("the dense weights come from %s, since %s", model, reason)
        weights = None
    return from_gguf.overrides(config, weights) if weights else hidden_quantization.overrides(config)
