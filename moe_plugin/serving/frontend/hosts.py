"""Each host of a server has a command line of its own. This checks that they agree where ranks work together."""

import json
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.util.errors import PluginError

_TIMEOUT = timedelta(seconds=60)  # the ranks have only just connected, and none has begun to load


def require_agreement(settings: Settings) -> None:
    """Raise PluginError unless every rank has the plugin, with the same shared settings.

    It goes through torch's key-value store, since a rank without the plugin would never join a collective.
    """
    store = dist.PrefixStore("moe_plugin", dist.distributed_c10d._get_default_store())
    ours = _shared(settings)
    store.set(str(dist.get_rank()), json.dumps(ours))
    for rank in range(dist.get_world_size()):
        try:
            store.wait([str(rank)], _TIMEOUT)
        except dist.DistStoreError:
            raise PluginError(
                f"moe-plugin: rank {rank} runs without the plugin. Install it on every host, and give each the same "
                "--moe-placement."
            ) from None
        for flag, theirs in json.loads(store.get(str(rank))).items():
            if theirs != ours[flag]:
                raise PluginError(
                    f"moe-plugin: {flag} is {ours[flag] or 'not set'} on rank {dist.get_rank()}, but "
                    f"{theirs or 'not set'} on rank {rank}. Give every host the same."
                )


def _shared(settings: Settings) -> dict[str, str | None]:
    """Return the settings that decide a rank's shard, its numbers, its graphs or its batch sizes. Paths may differ."""
    return {
        "--moe-placement": settings.placement,
        "--moe-device": settings.device.partition(":")[0],
        "--moe-quantize": settings.quantize,
        "--moe-dense": settings.dense,
        "--moe-gguf": Path(settings.gguf).name.rpartition(":")[2] if settings.gguf else None,
    }
