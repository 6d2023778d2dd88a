"""One layer of a served model, from its declaration to its packed experts."""

from collections.abc import Callable, Mapping

import torch

from moe_plugin.cpu import quantize
from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.cpu.selection import choose_tier
from moe_plugin.device import preparation
from moe_plugin.device.interface import Device, Prepared, Split, Target
from moe_plugin.device.layer import DeviceLayer
from moe_plugin.errors import PluginError
from moe_plugin.experts import Experts
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.machine.cores import default_threads
from moe_plugin.machine.memory import require_memory
from moe_plugin.serving.gguf_file import GgufFile
from moe_plugin.serving.gguf_source import GgufSource
from moe_plugin.serving.sources import CheckpointSource, DummySource, Source, Weights
from moe_plugin.serving.spec import LayerSpec
from moe_plugin.serving.staging import Spare
from moe_plugin.settings import Settings


class ServedLayer:
    """It is packed the moment that its source delivers, and the source is then let go."""

    experts: Experts

    def __init__(
        self,
        spec: LayerSpec,
        declared: Mapping[str, torch.Tensor],
        settings: Settings,
        gguf: GgufFile | None,
        spare: Spare,
        place_layers: Callable[[], None],
        on_packed: Callable[[int], None],
    ) -> None:
        self.spec, self._settings, self._place_layers, self._on_packed = spec, settings, place_layers, on_packed
        self.is_placed, self.gpu_experts = False, 0
        self.prepared: Prepared | None = None
        self.threads = settings.threads or default_threads()
        self._router: torch.Tensor | None = None
        source: Source = (
            GgufSource(spec, declared, self._pack, gguf)
            if gguf
            else (DummySource if spec.is_dummy else CheckpointSource)(spec, declared, self._pack, spare)
        )
        # Dummy loaders fill parameters in ways that a stand-in cannot follow, so they get none.
        self.parameters = {} if spec.is_dummy else {name: source.parameter(name) for name in declared}
        self._source: Source | None = source

        preview = source.preview()
        self._planned = planned = self._definition(self._plan_quantizing(preview))
        self.is_quantizable = _are_16_bit(preview)
        self.source_bytes, self.planned_bytes = self._definition(preview).stored_bytes, planned.stored_bytes
        # Compiles and checks the kernels, before any weight is read.
        self._tier = choose_tier(planned, settings.precision, settings.isa)

    @property
    def is_packed(self) -> bool:
        return self._source is None

    @property
    def host_bytes(self) -> int:
        """As planned, until it is packed."""
        if self.is_packed:
            layer = self.experts._layer
            return layer.host_bytes if isinstance(layer, DeviceLayer) else layer.nbytes
        absent = 0 if self.adapts else self.gpu_experts
        return self.planned_bytes - self.planned_bytes * absent // len(self.spec.expert_ids)

    @property
    def adapts(self) -> bool:
        return self.prepared is not None and self.prepared.split is Split.ADAPTING

    def expert_bytes(self, gpu: Device) -> int:
        return preparation.expert_bytes(self._planned, self._target(gpu))

    def place(self, gpu: Device | None, gpu_experts: int) -> None:
        """The GPU starts with the first of this rank's experts."""
        split = Split.ADAPTING if self._settings.adapts else Split.FIXED
        if gpu_experts == len(self.spec.expert_ids):
            split = Split.NONE
        self.prepared = gpu.prepare(self._planned, self._target(gpu), split) if gpu else None
        self.is_placed, self.gpu_experts = True, gpu_experts

    def _target(self, gpu: Device) -> Target:
        return Target(gpu, self._tier, self._settings.precision, self.threads)

    def find_router(self, block: torch.nn.Module) -> None:
        """Remembers the router of the engine's MoE block, to compare with a GGUF file's once it is loaded."""
        for name, parameter in block.named_parameters():
            if name.endswith(("gate.weight", "router.weight")) and parameter.shape == (
                self.spec.total_experts,
                self.spec.width,
            ):
                self._router = parameter.detach()

    def finish(self) -> None:
        """Raises unless every tensor was loaded."""
        if self._source:
            self._source.finish(None if self.spec.is_dummy else self._router)

    def _definition(self, weights: Weights) -> LayerDefinition:
        return LayerDefinition(
            weights.get("gate"), weights["up"], weights["down"], self.spec.activation, self.spec.weight_on_input
        )

    def _plan_quantizing(self, weights: Weights) -> Weights:
        if not (self._settings.quantize and _are_16_bit(weights)):
            return weights
        _, intermediate, width = weights["up"]._shape
        if width % quantize.GROUP or intermediate % quantize.GROUP:
            raise PluginError(
                f"moe-plugin: --moe-quantize needs sizes that are multiples of {quantize.GROUP}, but {self.spec.name} "
                f"is {width} x {intermediate} on this rank. Drop the flag, or change the tensor parallel size."
            )
        return {name: quantize.preview(weight, self._settings.quantize) for name, weight in weights.items()}

    def _pack(self, weights: Weights) -> None:
        self._place_layers()  # for loaders that do not say when the model is declared
        settings = self._settings
        if settings.quantize and self.is_quantizable:
            weights = {
                name: quantize.quantize(weight, settings.quantize, self._tier, self.threads)
                for name, weight in weights.items()
            }
        definition = self._definition(weights)
        if definition.encodings != self._planned.encodings:  # scales keep the checkpoint's type, not the declared one
            self._planned, self._tier = definition, choose_tier(definition, settings.precision, settings.isa)
            self.place(self.prepared.target.gpu if self.prepared else None, self.gpu_experts)
        require_memory(definition.stored_bytes, f"moe-plugin: the experts of {self.spec.name}")
        self.experts = Experts._of(
            definition,
            self.prepared.build(definition, range(self.gpu_experts))
            if self.prepared
            else CpuLayer(definition, self._tier, settings.precision, self.threads),
        )
        self._source = None
        del self._planned  # which may hold views of a mapped file
        self._on_packed(self.source_bytes)


def _are_16_bit(weights: Weights) -> bool:
    return all(weight._format.name in quantize.SOURCE_FORMATS for weight in weights.values())
