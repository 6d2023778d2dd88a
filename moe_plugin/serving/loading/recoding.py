"""Decides whether a server's grid formats are recoded."""

import dataclasses
from collections.abc import Callable, Sequence

from moe_plugin.backends import recoding
from moe_plugin.backends.base import LayerConfig
from moe_plugin.backends.cpu.selection import reconfigure
from moe_plugin.host.memory import available_bytes
from moe_plugin.serving.layer_stages import DeclaredLayer
from moe_plugin.util.errors import BuildError
from moe_plugin.util.log import format_bytes, log

_MOST_OF_RAM = 0.75  # for everything that is known. The rest is left to a KV cache that grows, and to other programs.


def recoded(config: LayerConfig) -> LayerConfig:
    """Return the config with its grid formats recoded."""
    encodings = tuple(encoding.recoded if encoding else None for encoding in config.encodings)
    return config if encodings == config.encodings else reconfigure(config, encodings)


def recoded_if_it_pays(layers: Sequence[DeclaredLayer], other_bytes: Callable[[], int]) -> Sequence[DeclaredLayer]:
    """Return the layers, recoded if RAM has room and they then decode faster.

    `other_bytes` tells what else this worker will take. Outputs keep their bits, so workers need not agree.
    """
    grids = [layer for layer in layers if _has_grid_format(layer.config)]
    if not grids or sum(layer.packed_bytes for layer in grids) < recoding.TIMED_BYTES:  # too small to measure
        return layers
    try:
        others = other_bytes()
        changed = [dataclasses.replace(layer, config=recoded(layer.config)) for layer in layers]
    except (BuildError, ValueError) as error:  # an image may lack these kernels, and a config may defy sizing
        log.warning("the experts are not recoded, since %s", error)
        return layers
    size = sum(layer.packed_bytes for layer in changed)
    if layers[0].config.options.ranks_on_host * (size + others) > _MOST_OF_RAM * available_bytes():
        return layers
    gain = recoding.speed_up(grids[len(grids) // 2].config)
    if gain < recoding.WORTHWHILE:
        return layers
    log.info(
        "recoding the experts: they decode %.1f times as fast here, in %s more RAM; --moe-recode off prevents it",
        gain,
        format_bytes(size - sum(layer.packed_bytes for layer in layers)),
    )
    return changed


def _has_grid_format(config: LayerConfig) -> bool:
    return any(encoding and encoding.format.recoded_codec for encoding in config.encodings)
