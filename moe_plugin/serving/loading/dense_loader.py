"""Loads the weights that are not routed experts: packs their layers, and feeds them from a GGUF file."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from moe_plugin.backends.base import Options
from moe_plugin.checkpoint import names
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.core.weight import Weight
from moe_plugin.engines.workload import UNLOADED
from moe_plugin.serving.dense import from_gguf, hidden_quantization
from moe_plugin.serving.dense.expansion import expanding
from moe_plugin.serving.dense.layers import DenseLayers, EngineMethods
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.frontend.settings import EXPAND
from moe_plugin.serving.loading.sources import Sources
from moe_plugin.serving.named_tensors import Named, change_while_loading
from moe_plugin.util.budget import Needs


class DenseLoader:
    """The dense weights of a worker's model and of its draft. Its methods are in the order in which they are called.

    `choice` is the value of --moe-dense. Without it or a whole GGUF file, the dense layers stay the engine's.
    """

    def __init__(self, choice: str | None, options: Options, engine: EngineDevice, sources: Sources) -> None:
        self._choice = choice
        self._options = options
        self._engine = engine
        self._sources = sources
        self._layers: DenseLayers | None = None
        # These are of the model that the engine is building, if a GGUF file has its dense weights.
        self._file_tensors: Iterable[Named] | None = None
        self._file_previews: Iterable[Weight] | None = None

    def begin_model(self, config: Any, methods: EngineMethods, is_dummy: bool) -> DenseLayers | None:
        """Return what is to declare the dense layers of the model that the engine is about to build, if anything.

        `config` is the model's, from transformers.
        """
        file_bytes = None
        if from_gguf.is_marked(config) and not is_dummy:
            weights = self._sources.take_whole_file(config.to_dict())
            self._file_tensors = expanding(weights, names.is_ngram_table, self._options)
            self._file_previews = from_gguf.previews(weights)
            file_bytes = from_gguf.bytes_per_weight(weights)
        elif self._choice in (None, EXPAND):
            return None
        self._layers = DenseLayers(self._choice, file_bytes, self._options, self._engine, methods, is_dummy)
        return self._layers

    def begin_mtp_draft(self, config: Any, is_dummy: bool) -> None:
        """Have the draft that the engine is about to build take its weights from the GGUF file, if the model does.

        `config` is the model's. A draft keeps the engine's own dense layers, so it gets their weights expanded.
        """
        if from_gguf.is_marked(config):
            tensors = self._sources.take_draft(config.to_dict())
            if tensors and not is_dummy:
                self._file_tensors = expanding(tensors, lambda _: True, self._options)

    @property
    def reads_whole_file(self) -> bool:
        """Whether the model that the engine is building gets its dense weights from the GGUF file too."""
        return self._file_tensors is not None

    def take_over(self, model: torch.nn.Module, is_draft: bool, hidden: Quantization | None) -> None:
        """Take on the dense layers of a model that has been built, and choose the tensors that it will load.

        `hidden` is the checkpoint's quantization, if that was hidden from the engine.
        """
        if self._layers and not is_draft:
            self._layers.note_model(model)
            self._layers.prepare(self._file_previews)
        if self._file_tensors:
            from_gguf.feed_while_loading(model, self._file_tensors)
        if hidden:
            change_while_loading(
                model, lambda weights: hidden_quantization.expanded(weights, hidden, hidden.plain.dtype)
            )

    def counted_by_engine(self) -> EngineDevice:
        """Return the engine, with the packed layers among what it will yet allocate on its GPU."""

        def needs() -> Needs:
            stated = self._engine.needs()
            packed_bytes = self._layers.expected_bytes if self._layers else 0
            return {**stated, UNLOADED: stated.get(UNLOADED, 0) + packed_bytes} if packed_bytes else stated

        return dataclasses.replace(self._engine, needs=needs)

    @property
    def ram_bytes(self) -> int:
        """The RAM that the packed layers will take, once they are built."""
        if not self._layers:
            return 0
        return self._layers.pinned_bytes if self._engine.is_on_gpu else self._layers.expected_bytes

    def finish(self) -> None:
        """Build the packed layers and let go of the GGUF file, now that the engine has read its weights."""
        if self._layers:
            self._layers.finish()
        self._file_tensors = None
        self._file_previews = None

    def report(self) -> None:
        """Log what was packed."""
        if self._layers:
            self._layers.report()
