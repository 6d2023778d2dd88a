"""Dense weights that SGLang quantizes to fp8. It would hold them all on the GPU in 16 bits until the last is read."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_plugin_sglang import hooks


class DenseInRam:
    """The linear layers whose 16-bit weights wait in RAM. Each goes to the GPU when it is to be quantized."""

    def __init__(self) -> None:
        self._layers: set[Any] = set()

    def __contains__(self, layer: Any) -> bool:
        return layer in self._layers

    @property
    def quantized_bytes(self) -> int:
        """The bytes that the waiting weights will take in fp8."""
        return sum(layer.weight.numel() for layer in self._layers)

    @contextlib.contextmanager
    def keeping(self, device: str) -> Iterator[None]:
        """Keep them in RAM while the model is built and loaded.

        These hooks can go once SGLang quantizes each layer as it is read.
        """
        prefixes: dict[Any, str] = {}

        def init(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
            stock(layer, *args, **kwargs)
            prefixes[layer] = inspect.signature(stock).bind(layer, *args, **kwargs).arguments.get("prefix", "")

        def create_weights(stock: Callable[..., None], method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
            # Latent attention copies from kv_b_proj while loading, and the copy must be on the GPU.
            waits = not method.is_checkpoint_fp8_serialized and not prefixes.get(layer, "").endswith("kv_b_proj")
            with torch.device("cpu") if waits else contextlib.nullcontext():
                stock(method, layer, *args, **kwargs)
            if waits:
                self._layers.add(layer)

        def quantize(stock: Callable[[Any, Any], None], method: Any, layer: Any) -> None:
            if layer in self._layers:
                self._layers.remove(layer)
                layer.weight = torch.nn.Parameter(layer.weight.data.to(device), requires_grad=False)
            stock(method, layer)

        with (
            hooks.adding("LinearBase.__init__", init),
            hooks.adding("Fp8LinearMethod.create_weights", create_weights),
            hooks.adding("Fp8LinearMethod.process_weights_after_loading", quantize),
        ):
            yield
