"""SGLang's dense layers: those that the plugin packs, and those that SGLang quantizes to fp8."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch

from moe_plugin.serving.dense.layers import EngineMethods
from moe_plugin.serving.loading.loader import Loader
from moe_plugin_sglang import drafts, hooks, lora
from moe_plugin_sglang.names import private

_NAME = "_moe_plugin_prefix"  # an attribute of each linear layer, since SGLang does not keep it


def naming_layers() -> contextlib.AbstractContextManager[None]:
    """Have each linear layer that is built keep its name."""

    def init(stock: Callable[..., None], layer: Any, *args: Any, **kwargs: Any) -> None:
        stock(layer, *args, **kwargs)
        setattr(layer, _NAME, inspect.signature(stock).bind(layer, *args, **kwargs).arguments.get("prefix", ""))

    return hooks.adding("LinearBase.__init__", init)


def _name_of(layer: Any) -> str:
    return getattr(layer, _NAME, "")


@contextlib.contextmanager
def declaring(loader: Loader, server: Any, config: Any, is_dummy: bool) -> Iterator[None]:
    """Let the loader declare the weights of unquantized layers, if it is to pack them.

    A quantization config of our own would not do, since many models give their head and embedding none.
    """
    methods = EngineMethods(
        private("QuantizeMethodBase"),
        private("UnquantizedLinearMethod"),
        private("UnquantizedEmbeddingMethod"),
        _name_of,
        reads_vocabulary=drafts.needs_plain_vocabulary(server) or lora.is_enabled(),
        width=getattr(config.get_text_config(), "hidden_size", None),
    )
    dense = loader.dense.begin_model(config, methods, is_dummy)
    with contextlib.ExitStack() as stack:
        if dense:
            stack.enter_context(hooks.adding("UnquantizedLinearMethod.create_weights", dense.create_weights))
            stack.enter_context(hooks.adding("UnquantizedEmbeddingMethod.create_weights", dense.create_weights))
        yield


class DenseInRam:
    """The linear layers that SGLang is to quantize to fp8, whose 16-bit weights wait in RAM until then.

    SGLang would hold them all on the GPU until the last is read.
    """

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

        def create_weights(stock: Callable[..., None], method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
            # Latent attention copies from kv_b_proj while loading, and the copy must be on the GPU.
            waits = not method.is_checkpoint_fp8_serialized and not _name_of(layer).endswith("kv_b_proj")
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
            hooks.adding("Fp8LinearMethod.create_weights", create_weights),
            hooks.adding("Fp8LinearMethod.process_weights_after_loading", quantize),
        ):
            yield
