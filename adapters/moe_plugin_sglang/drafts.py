"""Has a draft free its own embedding and head before SGLang sizes the KV cache.

SGLang does so only afterwards, unless it replicates the embedding. Their room, of gigabytes, would never be used. This
patch can go once SGLang always shares them first.
"""

from typing import Any

from moe_plugin.util.errors import PluginError
from moe_plugin_sglang.names import optional

_HOOK = "_maybe_share_embed_before_pool_sizing"
_SHARE = "_share_target_embed_and_head"


def can_share_early() -> bool:
    """Return whether this release has the two methods. Without them, the copies are counted instead."""
    return all(hasattr(_worker_class(), name) for name in (_HOOK, _SHARE))


def share_early() -> None:
    if can_share_early():
        setattr(_worker_class(), _HOOK, lambda worker: getattr(worker, _SHARE)())


def _worker_class() -> Any:
    try:
        return optional("EagleDraftWorker")
    except PluginError:
        return None
