"""Has a draft take the model's embedding and head, packed or not, before SGLang sizes the KV cache.

SGLang frees the draft's own only afterwards, unless it replicates the embedding. Their room, of gigabytes, would never
be used. This patch can go once SGLang always shares them first, and shares the layers and not only their weights.
"""

from typing import Any

from moe_plugin.serving.dense.method import follow_shared_weights
from moe_plugin.util.errors import PluginError
from moe_plugin_sglang.names import optional, private

_HOOK = "_maybe_share_embed_before_pool_sizing"
_SHARE = "_share_target_embed_and_head"
_SHARING_ALGORITHMS = ("EAGLE", "NEXTN")  # which also run a model's MTP layers


def can_share_early() -> bool:
    """Return whether this release has the two methods. Without them, the copies are counted instead."""
    return all(hasattr(_worker_class(), name) for name in (_HOOK, _SHARE))


def is_the_models_mtp(server: Any, speculative: Any) -> bool:
    """Return whether the draft is made of the model's own MTP layers. `speculative` has the options for drafts."""
    is_in_the_model = speculative.speculative_draft_model_path in (None, server.model_path)
    return is_in_the_model and speculative.speculative_algorithm in _SHARING_ALGORITHMS


def needs_plain_vocabulary(server: Any) -> bool:
    """Return whether there is a draft that cannot take a packed embedding and head. Only plain MTP can."""
    speculative = private("get_spec")()
    if speculative.speculative_algorithm in (None, "NGRAM"):
        return False
    if not (is_the_models_mtp(server, speculative) and can_share_early()):
        return True
    return bool(speculative.speculative_token_map or speculative.enable_multi_layer_eagle or server.pp_size > 1)


def share_early(server: Any) -> None:
    """Have the server's draft take them early, if it is of a kind that shares them."""
    if server.speculative_algorithm in _SHARING_ALGORITHMS and can_share_early():
        setattr(_worker_class(), _HOOK, _share)


def _share(worker: Any) -> None:
    getattr(worker, _SHARE)()
    follow_shared_weights(worker.draft_runner.model, worker.target_worker.model_runner.model)


def _worker_class() -> Any:
    try:
        return optional("EagleDraftWorker")
    except PluginError:
        return None
