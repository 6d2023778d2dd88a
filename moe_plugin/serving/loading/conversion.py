"""Turns a source's weights into those that are packed: quantized or recoded if the settings ask, and checked."""

import dataclasses
import functools
import math
from collections.abc import Callable

from moe_plugin.backends.base import Options
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.packing.quantize import quantize
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.core import quantizing
from moe_plugin.core.finite import part_not_finite
from moe_plugin.core.formats import Format
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import SourceMatrix, Weight
from moe_plugin.model.sizes import format_for_draft
from moe_plugin.serving.engine_device import DraftVram
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.layer_stages import DeclaredLayer, PlacedLayer
from moe_plugin.serving.loading import recoding
from moe_plugin.util.errors import PluginError


class NotFiniteError(Exception):
    """A weight or a scale is NaN or infinite. The text says which."""


class Conversion:
    """Applies --moe-quantize and --moe-recode: to a layer's description first, and later to its weights."""

    def __init__(self, settings: Settings, options: Options, draft: DraftVram) -> None:
        self._settings = settings
        self._options = options
        self._draft = draft

    def _format_of(self, shard: LayerShard) -> str | None:
        """Return the format that a layer is rounded to, if it is in 16 bits."""
        return self._settings.quantize or (self._draft.format if shard.is_draft else None)

    def declare(self, number: int, shard: LayerShard, preview: LayerDefinition) -> DeclaredLayer:
        """Describe a layer as it will be packed, and compile and check its CPU kernels. No weight is read."""
        is_quantizable = all(weight._format.name in quantizing.SOURCE_FORMATS for weight in preview.weights)
        definition = preview
        format = self._format_of(shard)
        if is_quantizable and format:
            _require_whole_groups(shard, preview)
            definition = _converted(preview, format, quantizing.preview)
        config = configure(definition, self._options)
        if not shard.is_draft and _has_whole_groups(preview):
            weights = sum(math.prod(weight._shape[1:]) for weight in preview.weights)
            self._draft.format = format_for_draft(8 * config.expert_bytes / weights)
        if self._settings.recode == "on":
            config = recoding.recoded(config)
        return DeclaredLayer(number, shard, config, preview.source_bytes, is_quantizable)

    def apply(self, layer: PlacedLayer, definition: LayerDefinition) -> LayerDefinition:
        """Return the weights to pack. Packing them raises NotFiniteError if a number is not finite."""
        format = self._format_of(layer.declared.shard)
        if layer.declared.is_quantizable and format:
            rounding = functools.partial(quantize, tier=layer.config.tier, options=layer.config.options)
            definition = _converted(definition, format, rounding)
        definition = dataclasses.replace(definition, inspect=functools.partial(_require_finite, layer.declared.shard))
        is_recoded = any(encoding and encoding.is_recoded for encoding in layer.config.encodings)
        return definition.recoded() if is_recoded else definition

    def fitted_to(self, layer: PlacedLayer, definition: LayerDefinition) -> PlacedLayer:
        """Return the layer for the weights that have come, whose scales may have another type than was declared."""
        if definition.encodings == layer.config.encodings:
            return layer
        declared = dataclasses.replace(layer.declared, config=configure(definition, self._options))
        builder = layer.builder.backend.prepare(declared.config, layer.builder.split)
        return PlacedLayer(declared, builder, layer.gpu_experts)


def _converted(source: LayerDefinition, format: str, convert: Callable[[Weight, str], Weight]) -> LayerDefinition:
    gate = convert(source.gate, format) if source.gate else None
    return dataclasses.replace(source, gate=gate, up=convert(source.up, format), down=convert(source.down, format))


def _has_whole_groups(definition: LayerDefinition) -> bool:
    return all(size % quantizing.GROUP == 0 for size in definition.up._shape[1:])


def _require_whole_groups(shard: LayerShard, definition: LayerDefinition) -> None:
    _, intermediate, width = definition.up._shape
    if not _has_whole_groups(definition):
        raise PluginError(
            f"moe-plugin: --moe-quantize needs sizes that are multiples of {quantizing.GROUP}, but {shard.name} "
            f"is {width} x {intermediate} on this rank. Drop the flag, or change the tensor parallel size."
        )


def _require_finite(shard: LayerShard, projection: str, expert: int, format: Format, matrix: SourceMatrix) -> None:
    """Refuse a number that is not finite. It would make every logit NaN, and every answer one repeated token."""
    part = part_not_finite(format, matrix)
    if part:
        raise NotFiniteError(
            f"the {projection} projection of expert {shard.expert_ids[expert]} of {shard.name} has a {part} that is "
            "NaN or infinite."
        )
