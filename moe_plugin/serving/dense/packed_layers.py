"""Quantizes the linear layers and the head of an engine that runs on a CPU, and multiplies them on our kernels.

The engine loads and divides the weights as it always does. Each layer only gets another method, which packs the weight
once the checkpoint has been read, and frees it.
"""

import functools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.cpu.linear import CpuLinear
from moe_plugin.backends.cpu.selection import tier_for_linear
from moe_plugin.backends.packing.quantize import quantize
from moe_plugin.checkpoint import names
from moe_plugin.core import quantizing
from moe_plugin.core.weight import Weight
from moe_plugin.util.checks import FLOAT_DTYPES
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes, log


@dataclass(frozen=True)
class EngineMethods:
    """The classes through which an engine multiplies dense layers."""

    base: type  # of every method
    linear: type  # of a linear layer that is not quantized
    embedding: type  # of such an embedding or head
    draft_takes_the_heads_weight: bool = False  # and not the head itself, so that weight must stay


class PackedLayers:
    """The dense layers of one model, in the format of `--moe-dense`."""

    def __init__(self, format_name: str, options: Options) -> None:
        self._format_name = format_name
        self._options = options
        self._packed: list[CpuLinear] = []

    def take_over(self, model: torch.nn.Module, methods: EngineMethods) -> None:
        """Give our method to each layer that may be quantized. The model has not read its checkpoint yet."""
        modules: list[tuple[str, Any]] = list(model.named_modules(remove_duplicate=False))
        paths_to = Counter(id(module) for _, module in modules)
        has_taken_any = False
        for path, module in modules:
            if not _may_be_packed(path, module, methods):
                continue
            # A head that is also the embedding needs its weight for that.
            is_needed = paths_to[id(module)] > 1 or methods.draft_takes_the_heads_weight
            pack = functools.partial(self._pack, path, keeps_weight=names.is_head(path) and is_needed)
            module.quant_method = _method_class(methods.base)(module.quant_method, pack)
            has_taken_any = True
        if not has_taken_any:
            raise PluginError(
                "moe-plugin: --moe-dense takes 16-bit dense weights, and this model's are already quantized. "
                "Drop the flag."
            )

    def _pack(self, path: str, module: Any, keeps_weight: bool) -> CpuLinear:
        values = module.weight.detach()
        if not torch.stack(values.aminmax()).isfinite().all():  # rounding would hide it
            raise PluginError(f"moe-plugin: {path} has a weight that is NaN or infinite. Use another checkpoint.")
        source = (
            Weight("fp16", values[None]) if values.dtype == torch.float16 else Weight("bf16", values.bfloat16()[None])
        )
        tier = tier_for_linear([quantizing.preview(source, self._format_name)], self._options)
        self._packed.append(CpuLinear([quantize(source, self._format_name, tier, self._options)], tier, self._options))
        if not keeps_weight:  # an empty one stays, since models read its type, its device and its sizes
            module.weight = torch.nn.Parameter(values.new_empty(0, 0), requires_grad=False)
        return self._packed[-1]

    def report(self) -> None:
        if self._packed:
            kernels = ", ".join(dict.fromkeys(layer.kernel for layer in self._packed))
            size = format_bytes(sum(layer.nbytes for layer in self._packed))
            log.info("packed %d dense layers: kernel %s, %s of RAM", len(self._packed), kernels, size)


def _may_be_packed(path: str, module: Any, methods: EngineMethods) -> bool:
    """Return whether a module is a head or a linear layer that the engine only ever multiplies through its method."""
    method = type(getattr(module, "quant_method", None))
    if names.is_head(path):
        is_wanted = method in (methods.linear, methods.embedding)
    else:
        is_wanted = method is methods.linear and names.may_be_quantized(f"{path}.weight")
    if not is_wanted or names.is_encoder(path) or names.is_read_by_attention(path):
        return False
    weight = module.weight
    return weight.dim() == 2 and weight.dtype in FLOAT_DTYPES and weight.shape[1] % quantizing.GROUP == 0


@functools.cache
def _method_class(base: Any) -> Any:
    class PackedMethod(base):
        """The method of one layer. The stock method that it replaces has declared the weight."""

        def __init__(self, stock: Any, pack: Any) -> None:
            self._stock = stock
            self._pack = pack
            self._linear: CpuLinear | None = None
            self._outputs = 0

        def create_weights(self, *args: Any, **kwargs: Any) -> None:
            self._stock.create_weights(*args, **kwargs)

        def embedding(self, *args: Any, **kwargs: Any) -> torch.Tensor:
            return self._stock.embedding(*args, **kwargs)

        def tie_weights(self, *args: Any, **kwargs: Any) -> Any:
            return self._stock.tie_weights(*args, **kwargs)

        def process_weights_after_loading(self, layer: Any) -> None:
            if self._linear:
                return
            self._linear = linear = self._pack(layer)
            self._outputs = linear.outputs
            # A buffer is an input of a compiled graph, so no process's handle is frozen into one.
            layer.register_buffer("packed_handle", linear.handle, persistent=False)

        def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
            out = torch.ops.moe_plugin.linear(x.reshape(-1, x.shape[-1]), layer.packed_handle, self._outputs)
            out = out.view(*x.shape[:-1], self._outputs)
            return out if bias is None else out + bias

    return PackedMethod
