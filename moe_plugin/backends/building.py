"""Builds a layer from its weights or its file, on any back end."""

from collections.abc import Sequence

from moe_plugin.backends.base import Backend, Layer, LayerBuilder, Options, Split
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.packing.experts import pack
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.storage.store.budget import Slots
from moe_plugin.storage.store.layer_file import LayerFile
from moe_plugin.storage.store.pager import PagedExperts, page
from moe_plugin.util.errors import OutOfMemoryError
from moe_plugin.util.log import format_bytes


def pack_and_build(builder: LayerBuilder, definition: LayerDefinition, device_experts: Sequence[int]) -> Layer:
    """Pack a layer's experts, and return the layer with `device_experts` on its GPU."""
    config = builder.config
    every = range(definition.experts)
    if builder.split is Split.ADAPTING:
        packed = pack(definition, config, every)
        return builder.build(packed, packed, device_experts)
    on_host = pack(definition, config, sorted(set(every) - set(device_experts)))
    return builder.build(on_host, pack(definition, config, device_experts), device_experts)


def build_from_store(
    builder: LayerBuilder, file: LayerFile, on_host: PagedExperts | None, device_experts: Sequence[int]
) -> Layer:
    """Return a layer on its file. The GPU's experts are read now, into memory that is freed after their upload."""
    config = builder.config
    to_upload = config.allocate([])
    if device_experts:
        (to_upload,) = page([file], [config.layout], Slots([len(device_experts)]), config.options.cores.by_node)
        to_upload.pager.fetch(0, device_experts)
    return builder.build(on_host or config.allocate([]), to_upload, device_experts)


def build_layer(
    backend: Backend, definition: LayerDefinition, options: Options, device_experts: Sequence[int]
) -> Layer:
    """Describe, prepare and build one layer. A server instead takes each step for all of its layers."""
    config = configure(definition, options)
    builder = backend.prepare(config, Split.FIXED if len(device_experts) < definition.experts else Split.NONE)
    needed = len(device_experts) * config.expert_bytes
    free = backend.free_bytes()
    if needed > free:
        raise OutOfMemoryError(
            f"{len(device_experts)} experts need {format_bytes(needed)} of {backend.name}'s memory, but "
            f"{format_bytes(free)} is free. Free some, or list at most {free // config.expert_bytes} in device_experts."
        )
    return pack_and_build(builder, definition, device_experts)
