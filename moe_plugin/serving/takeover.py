"""The MoE layers that one worker process takes over from its engine."""

from collections import Counter
from collections.abc import Mapping

import torch

from moe_plugin.errors import PluginError
from moe_plugin.log import format_bytes, log
from moe_plugin.machine.memory import require_memory
from moe_plugin.serving.gguf_file import GgufFile
from moe_plugin.serving.placement import EngineDevice, Placer
from moe_plugin.serving.progress import Progress
from moe_plugin.serving.served_layer import ServedLayer
from moe_plugin.serving.spec import LayerSpec
from moe_plugin.serving.staging import Spare
from moe_plugin.settings import Settings


class Takeover:
    """An adapter calls `add` for each layer, `prepare` once a model is declared, `complete` once its checkpoint has
    been read, and `report` at the end."""

    def __init__(self, settings: Settings, ranks_on_host: int = 1, engine: EngineDevice | None = None) -> None:
        self.settings, self._ranks_on_host = settings, ranks_on_host
        self._placer = Placer(settings, engine or EngineDevice())
        self.layers: list[ServedLayer] = []
        self._spare: Spare = {}
        self._progress: Progress | None = None
        self._gguf = GgufFile(settings.gguf) if settings.gguf else None

    def add(self, spec: LayerSpec, declared: Mapping[str, torch.Tensor]) -> ServedLayer:
        gguf = self._gguf if self.reads_gguf(spec) else None
        self.layers.append(ServedLayer(spec, declared, self.settings, gguf, self._spare, self._place, self._advance))
        return self.layers[-1]

    def reads_gguf(self, spec: LayerSpec) -> bool:
        return self._gguf is not None and not spec.is_draft

    def require_layers(self, model: str) -> None:
        if not self.layers:
            raise PluginError(
                f"moe-plugin: {model} has no MoE layer that the plugin can take over. "
                "Choose a Mixture-of-Experts model, or drop --moe-placement."
            )

    def prepare(self) -> None:
        """Finds whatever would stop the server, before the checkpoint is read."""
        if not (pending := self._pending()):
            return
        is_quantizable = any(layer.is_quantizable for layer in self.layers)
        if self.settings.quantize and not is_quantizable:
            raise PluginError(
                "moe-plugin: --moe-quantize takes 16-bit experts, and these are already quantized. Drop the flag."
            )
        self._place()
        can_shrink = is_quantizable and self.settings.quantize != "int4"
        remedies = ["add --moe-quantize int4" if can_shrink else "use a checkpoint with fewer bits a weight"]
        if any(layer.adapts and layer.gpu_experts for layer in pending):
            remedies.append("add --moe-adapt off, with which the GPU's experts take no RAM")
        peak = sum(layer.host_bytes for layer in pending) + max(
            layer.source_bytes + layer.planned_bytes - layer.host_bytes for layer in pending
        )
        require_memory(
            peak * self._ranks_on_host,
            f"moe-plugin: the experts of {len(pending)} layers",
            " or ".join(remedies),
        )
        self._progress = Progress(len(pending), sum(layer.source_bytes for layer in pending))

    def complete(self) -> None:
        """Reads the GGUF file if there is one, and raises unless every expert tensor has been loaded."""
        for layer in self._pending():
            layer.finish()
        self._gguf = None  # unmaps it
        self._spare.clear()

    def report(self) -> None:
        self.complete()
        if not self.layers:
            return
        kernels = Counter(layer.experts.kernel for layer in self.layers)
        log.info(
            "took over %d MoE layers of %d experts: format %s, kernel %s, %d threads, %s of RAM",
            len(self.layers),
            len(self.layers[0].spec.expert_ids),
            ", ".join(dict.fromkeys(name for kernel in kernels for name in kernel.split("/")[0].split("+"))),
            ", ".join(kernel if len(kernels) == 1 else f"{kernel} ({count})" for kernel, count in kernels.items()),
            self.layers[0].threads,
            format_bytes(sum(layer.host_bytes for layer in self.layers)),
        )
        if (gpu := self._placer.gpu) and (prepared := self.layers[0].prepared):
            log.info(
                "%s holds %d of %d experts, in %s%s",
                gpu.name,
                sum(layer.gpu_experts for layer in self.layers),
                sum(len(layer.spec.expert_ids) for layer in self.layers),
                format_bytes(sum(layer.experts.nbytes - layer.host_bytes for layer in self.layers)),
                f"; {remark}" if (remark := prepared.remark()) else "",
            )

    def _advance(self, size: int) -> None:
        if self._progress:
            self._progress.add_layer(size)

    def _place(self) -> None:
        self._placer.place([layer for layer in self.layers if not layer.is_placed])

    def _pending(self) -> list[ServedLayer]:
        return [layer for layer in self.layers if not layer.is_packed]
