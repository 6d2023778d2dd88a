"""Decides whether a server's grid formats are recoded."""

from collections.abc import Callable, Sequence

from moe_plugin.backends.base import LayerConfig
from moe_plugin.backends.cpu import recoding
from moe_plugin.backends.cpu.selection import reconfigure
from moe_plugin.host.memory import available_bytes
from moe_plugin.serving.served_layer import ServedLayer
from moe_plugin.util.errors import BuildError
from moe_plugin.util.log import format_bytes, log

_MOST_OF_RAM = 0.75  # for everything that is known. The rest is left to a KV cache that grows, and to other programs.


def recoded(config: LayerConfig) -> LayerConfig:
    encodings = tuple(each and each.recoded for each in config.encodings)
    return config if encodings == config.encodings else reconfigure(config, encodings)


def recode_if_it_pays(layers: Sequence[ServedLayer], other_bytes: Callable[[], int]) -> None:
    """`other_bytes` tells what else this worker will take. Outputs keep their bits, so workers need not agree."""
    grids = [each for each in layers if any(one and one.format.recoded_codec for one in each.config.encodings)]
    if sum(each.packed_bytes for each in grids) < recoding.TIMED_BYTES:  # the measurement would say nothing of them
        return
    try:
        others, configs = other_bytes(), [recoded(each.config) for each in layers]
    except (BuildError, ValueError) as error:  # an image may lack these kernels, and a config may defy sizing
        log.warning("the experts are not recoded, since %s", error)
        return
    size, ranks = sum(each.experts * each.expert_bytes for each in configs), configs[0].options.ranks_on_host
    if ranks * (size + others) > _MOST_OF_RAM * available_bytes():
        return
    if (gain := recoding.speed_up(grids[len(grids) // 2].config)) < recoding.WORTHWHILE:
        return
    log.info(
        "recoding the experts: they decode %.1f times as fast here, in %s more RAM; --moe-recode off prevents it",
        gain,
        format_bytes(size - sum(each.packed_bytes for each in layers)),
    )
    for layer, config in zip(layers, configs, strict=True):
        layer.config = config
