"""The MoE layers that one worker process takes over from its engine."""

from collections import Counter
from collections.abc import Mapping

import torch

from moe_plugin.cpu import quantize
from moe_plugin.cpu.selection import choose_tier
from moe_plugin.errors import PluginError
from moe_plugin.experts import Experts
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.log import format_bytes, log
from moe_plugin.machine.cores import default_threads
from moe_plugin.machine.memory import require_memory
from moe_plugin.serving.sources import CheckpointSource, Source, Weights
from moe_plugin.serving.spec import LayerSpec
from moe_plugin.settings import Settings


class ServedLayer:
    """One layer, from its declaration to its packed experts. It is packed the moment that its last tensor arrives."""

    experts: Experts

    def __init__(self, spec: LayerSpec, declared: Mapping[str, torch.Tensor], settings: Settings) -> None:
        self.spec, self._settings = spec, settings
        self.threads = settings.threads or default_threads()
        self.source: Source = CheckpointSource(spec, declared, self._pack)

    @property
    def is_packed(self) -> bool:
        return hasattr(self, "experts")

    def prepare(self) -> tuple[int, int]:
        """Compiles and checks the kernels before any weight is read. Returns the bytes to hold and to stage."""
        weights = self.source.preview()
        planned = self._definition(self._quantized(weights))
        choose_tier(planned, self._settings.precision, self._settings.isa)
        return planned.stored_bytes, self._definition(weights).stored_bytes

    def _definition(self, weights: Weights) -> LayerDefinition:
        return LayerDefinition(
            weights.get("gate"), weights["up"], weights["down"], self.spec.activation, self.spec.weight_on_input
        )

    def _quantized(self, weights: Weights) -> Weights:
        format, settings = self._settings.quantize, self._settings
        if format is None or not self.is_quantizable(weights):
            return weights
        if self.spec.width % quantize.GROUP or self.spec.intermediate % quantize.GROUP:
            raise PluginError(
                f"moe-plugin: --moe-quantize needs sizes that are multiples of {quantize.GROUP}, but {self.spec.name} is "
                f"{self.spec.width} x {self.spec.intermediate} on this rank. Drop the flag, or change the tensor parallel size."
            )
        planned = {name: quantize.preview(weight, format) for name, weight in weights.items()}
        if weights["up"]._is_meta:
            return planned
        tier = choose_tier(self._definition(planned), settings.precision, settings.isa)
        return {name: quantize.quantize(weight, format, tier, self.threads) for name, weight in weights.items()}

    @staticmethod
    def is_quantizable(weights: Weights) -> bool:
        return all(weight._format.name in quantize.SOURCE_FORMATS for weight in weights.values())

    def _pack(self, weights: Weights) -> None:
        weights = self._quantized(weights)
        self.experts = Experts(
            gate=weights.get("gate"),
            up=weights["up"],
            down=weights["down"],
            activation=self.spec.activation,
            weight_on_input=self.spec.weight_on_input,
            precision=self._settings.precision,
            threads=self.threads,
            isa=self._settings.isa,
        )


class Takeover:
    """The adapter calls `add` for each layer, `prepare` once a model is declared, and `finish` once all are loaded."""

    def __init__(self, settings: Settings, ranks_on_host: int = 1) -> None:
        self.settings, self._ranks_on_host = settings, ranks_on_host
        self.layers: list[ServedLayer] = []

    def add(self, spec: LayerSpec, declared: Mapping[str, torch.Tensor]) -> ServedLayer:
        self.layers.append(ServedLayer(spec, declared, self.settings))
        return self.layers[-1]

    def require_layers(self, model: str) -> None:
        if not self.layers:
            raise PluginError(
                f"moe-plugin: {model} has no MoE layer that the plugin can take over. "
                "Choose a Mixture-of-Experts model, or drop --moe-placement."
            )

    def prepare(self) -> None:
        """Finds whatever would stop the server, before the checkpoint is read."""
        pending = [layer for layer in self.layers if not layer.is_packed]
        if not pending:
            return
        quantizable = any(layer.is_quantizable(layer.source.preview()) for layer in self.layers)
        if self.settings.quantize and not quantizable:
            raise PluginError(
                "moe-plugin: --moe-quantize takes 16-bit experts, and these are already quantized. Drop the flag."
            )
        held, staged = zip(*(layer.prepare() for layer in pending), strict=True)
        can_shrink = quantizable and self.settings.quantize != "int4"
        require_memory(
            (sum(held) + max(staged)) * self._ranks_on_host,
            f"moe-plugin: the experts of {len(pending)} layers",
            "add --moe-quantize int4" if can_shrink else "use a checkpoint with fewer bits a weight",
        )

    def finish(self) -> None:
        for layer in self.layers:
            self.complete(layer)
        if not self.layers:
            return
        kernels = Counter(layer.experts.kernel for layer in self.layers)
        log.info(
            "took over %d MoE layers (%d experts each): format %s, kernel %s, %d threads, %s of RAM",
            len(self.layers),
            len(self.layers[0].spec.expert_ids),
            ", ".join(dict.fromkeys(name for kernel in kernels for name in kernel.split("/")[0].split("+"))),
            ", ".join(kernel if len(kernels) == 1 else f"{kernel} ({count})" for kernel, count in kernels.items()),
            self.layers[0].threads,
            format_bytes(sum(layer.experts.nbytes for layer in self.layers)),
        )

    def complete(self, layer: ServedLayer) -> None:
        """Raises unless every tensor of the layer was loaded."""
        if not layer.is_packed:
            layer.source.finish()
