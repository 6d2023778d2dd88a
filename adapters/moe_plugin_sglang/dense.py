"""Dense weights that SGLang quantizes to fp8. It would hold them all on the GPU in 16 bits until the last is read."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch

from moe_plugin_sglang.names import private


class DenseInRam:
    """Such weights wait in RAM instead, and each goes to the GPU when its turn comes to be quantized."""

    def __init__(self) -> None:
        self._layers: set[Any] = set()

    def __contains__(self, layer: Any) -> bool:
        return layer in self._layers

    @property
    def quantized_bytes(self) -> int:
        return sum(layer.weight.numel() for layer in self._layers)

    @contextlib.contextmanager
    def keeping(self, device: str) -> Iterator[None]:
        """Holds while the model is built and loaded."""
        base, fp8 = private("LinearBase"), private("Fp8LinearMethod")
        stock_init, stock_create, stock_quantize = base.__init__, fp8.create_weights, fp8.process_weights_after_loading
        prefixes: dict[Any, str] = {}

        def init(layer: Any, *args: Any, **kwargs: Any) -> None:
            stock_init(layer, *args, **kwargs)
            prefixes[layer] = inspect.signature(stock_init).bind(layer, *args, **kwargs).arguments.get("prefix", "")

        def create_weights(method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
            # Latent attention copies from kv_b_proj while loading, and the copy must be on the GPU.
            waits = not method.is_checkpoint_fp8_serialized and not prefixes.get(layer, "").endswith("kv_b_proj")
            with torch.device("cpu") if waits else contextlib.nullcontext():
                stock_create(method, layer, *args, **kwargs)
            if waits:
                self._layers.add(layer)

        def quantize(method: Any, layer: Any) -> None:
            if layer in self._layers:
                self._layers.remove(layer)
                layer.weight = torch.nn.Parameter(layer.weight.data.to(device), requires_grad=False)
            stock_quantize(method, layer)

        with (
            patch.object(base, "__init__", init),
            patch.object(fp8, "create_weights", create_weights),
            patch.object(fp8, "process_weights_after_loading", quantize),
        ):
            yield
