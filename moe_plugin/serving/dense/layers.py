"""Takes over a model's linear layers, its head and its embedding, so that their weights are never held in 16 bits.

An engine declares each such weight through the method of an unquantized layer. The plugin declares a stand-in instead,
to which the engine's loader writes this rank's share as it always does.
"""

import functools
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.cpu.selection import tier_for_linear
from moe_plugin.backends.linear import PackedLinear
from moe_plugin.backends.packing.quantize import quantize
from moe_plugin.checkpoint import names
from moe_plugin.core import quantizing
from moe_plugin.core.lazy_weight import LazyWeight
from moe_plugin.core.weight import Weight
from moe_plugin.serving.dense.devices import DenseDevice, open_device
from moe_plugin.serving.dense.method import FittedLinear, method_class
from moe_plugin.serving.dense.pieces import Pieces
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.frontend.settings import EXPAND
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import format_bytes, log

_EMBEDDING = "VocabParallelEmbedding"
_HEAD = "ParallelLMHead"
# Models read a weight's dtype to choose kernels of their own, which take the weight itself. None has one for this.
OPAQUE = torch.int32


@dataclass(frozen=True)
class EngineMethods:
    """How an engine multiplies dense layers."""

    base: type  # of every method
    linear: type  # of a linear layer that is not quantized
    embedding: type  # of such an embedding or head
    name_of: Callable[[Any], str]  # a layer, while it is being built; empty if the model gives it none
    reads_vocabulary: bool = False  # something takes the head's or the embedding's own weight, so those must stay
    width: int | None = None  # of the model, which tells its embedding from other tables where those have no names


@dataclass
class _Taken:
    """One weight. A head and an embedding may share it."""

    pieces: Pieces
    parameter: torch.nn.Parameter
    multiplying: list[Any] = field(default_factory=list)  # the engine's layers
    looking_up: list[Any] = field(default_factory=list)


class DenseLayers:
    """The dense layers of one model. Its methods are in the order in which they are called.

    `choice` is the value of --moe-dense. `file_bytes` is what a weight takes on average in the model's GGUF file.
    """

    def __init__(
        self,
        choice: str | None,
        file_bytes: float | None,
        options: Options,
        engine: EngineDevice,
        methods: EngineMethods,
        is_dummy: bool = False,
    ) -> None:
        self._choice = choice
        self._quantizes_to = None if choice == EXPAND else choice
        self._file_bytes = file_bytes
        self._options = options
        self._engine = engine
        self._methods = methods
        self._is_dummy = is_dummy
        self._method = method_class(methods.base)(self.finish)
        self._lock = threading.Lock()  # some loaders write from many threads
        self._declared: dict[Any, _Taken] = {}  # by the engine's layer
        self._waiting: list[_Taken] = []
        self._built: list[PackedLinear] = []
        self._device: DenseDevice | None = None

    def create_weights(self, stock: Callable[..., None], method: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
        """Wrap `create_weights` of the engine's two unquantized methods."""
        order = ("input_size_per_partition", "output_partition_sizes", "input_size", "output_size", "params_dtype")
        given = dict(zip(order, args, strict=False)) | kwargs
        shape = (sum(given["output_partition_sizes"]), given["input_size_per_partition"])
        if getattr(layer, "quant_method", None) is method and self._may_take(layer, shape):
            self._declare(layer, shape, given["params_dtype"])
        else:
            stock(method, layer, *args, **kwargs)

    def _may_take(self, layer: Any, shape: tuple[int, int]) -> bool:
        """Return whether the engine uses a layer's weight only through the layer's method."""
        name = self._methods.name_of(layer)
        if not all(shape) or shape[1] % quantizing.GROUP or names.is_encoder(name):
            return False
        if type(layer.quant_method) is self._methods.embedding:
            is_table = names.is_ngram_table(f".{name}.") or self._methods.width not in (None, shape[1])
            return type(layer).__name__ in (_EMBEDDING, _HEAD) and not (is_table or self._methods.reads_vocabulary)
        is_plain = type(layer.quant_method) is self._methods.linear
        is_projection = bool(name) and names.may_be_quantized(f".{name}.weight")
        return is_plain and is_projection and not names.is_read_by_attention(f".{name}")

    def _declare(self, layer: Any, shape: tuple[int, int], dtype: torch.dtype) -> None:
        device = self._open_device(dtype).device
        pieces = Pieces(self._methods.name_of(layer), shape, dtype)
        declared_dtype = dtype if type(layer.quant_method) is self._methods.embedding else OPAQUE
        if self._is_dummy:  # such loaders fill parameters in ways that a stand-in cannot follow
            weight = torch.empty(0, shape[1], dtype=declared_dtype, device=device)
        else:
            weight = pieces.stand_in(declared_dtype)
        parameter = torch.nn.Parameter(weight, requires_grad=False)
        vars(parameter).update(input_dim=1, output_dim=0, weight_loader=layer.weight_loader)
        layer.register_parameter("weight", parameter)
        self._give_method(layer)
        self._declared[layer] = _Taken(pieces, parameter)

    def _open_device(self, dtype: torch.dtype) -> DenseDevice:
        if self._device is None:
            device = torch.get_default_device()  # on which the engine builds its model
            if self._choice == EXPAND:
                self._device = DenseDevice(device, dtype)
            else:
                self._device = open_device(device, dtype, self._engine, self._options)
        return self._device

    def _give_method(self, layer: Any) -> None:
        layer.quant_method = self._method
        if getattr(layer, "use_fused_embedding", False):  # vLLM's, which reads the weight
            layer.use_fused_embedding = False

    def note_model(self, model: torch.nn.Module) -> None:
        """Find out what the model, which has now been built, does with each weight."""
        by_parameter = {id(taken.parameter): taken for taken in self._declared.values()}
        used: dict[int, _Taken] = {}
        for path, layer in model.named_modules(remove_duplicate=False):
            weight = dict(layer.named_parameters(recurse=False)).get("weight")
            taken = by_parameter.get(id(weight)) or self._declared.get(layer)
            if not taken:
                continue
            if id(taken) not in used:
                taken.pieces.name = path
            used[id(taken)] = taken
            self._give_method(layer)
            is_embedding = type(layer).__name__ == _EMBEDDING and not names.is_head(path)
            (taken.looking_up if is_embedding else taken.multiplying).append(layer)
        self._declared.clear()
        self._waiting = list(used.values())
        if self._quantizes_to and not any(taken.multiplying for taken in self._waiting):
            raise PluginError(
                "moe-plugin: --moe-dense takes 16-bit dense weights, and this model's are already quantized. "
                "Drop the flag."
            )
        for taken in self._waiting:
            if self._quantizes_to and not taken.looking_up:
                taken.pieces.on_arrival = self._quantized

    def prepare(self, stored: Iterable[Weight] | None) -> None:
        """Check the device's kernels before any weight is read. `stored` previews a GGUF file's matrices."""
        if not self._device or self._device.device.type == "cpu":
            return
        previews = list(stored or ())
        self._device.prepare(previews, is_multiplied=True)
        for taken in self._waiting:
            source = taken.pieces.preview()
            if self._quantizes_to and taken.multiplying:
                self._device.prepare([quantizing.preview(source, self._quantizes_to)], is_multiplied=True)
            if self._has_own_table(taken):
                alike = [weight for weight in previews if weight._shape[2] == source._shape[2]]
                self._device.prepare(alike or [source], is_multiplied=False)

    def _has_own_table(self, taken: _Taken) -> bool:
        """Return whether it is an embedding whose bytes no head will share."""
        return bool(taken.looking_up and (self._quantizes_to or not taken.multiplying))

    def _quantized(self, weight: Weight) -> Weight:
        """Return 16-bit weights in the format of --moe-dense, and others as they are."""
        if not self._quantizes_to or weight._format.name not in quantizing.SOURCE_FORMATS:
            return weight
        with self._lock:
            preview = quantizing.preview(weight, self._quantizes_to)
            tier = tier_for_linear([preview], self._options)
            matrix = quantize(weight, self._quantizes_to, tier, self._options)._expert(0)
        return LazyWeight(preview, lambda _: matrix)

    @property
    def expected_bytes(self) -> int:
        """The memory of the engine's device that the layers will take, once they are built."""
        return sum(map(self._expected_bytes, self._waiting))

    @property
    def pinned_bytes(self) -> int:
        """The RAM that embeddings will take beside a GPU."""
        tables = sum(self._source_bytes(taken) for taken in self._waiting if self._has_own_table(taken))
        return self._device.pinned_bytes(tables) if self._device else 0

    def _source_bytes(self, taken: _Taken) -> int:
        rows, columns = taken.pieces.shape
        return int(rows * columns * (self._file_bytes or 2))

    def _expected_bytes(self, taken: _Taken) -> int:
        assert self._device
        rows, columns = taken.pieces.shape
        held = functools.partial(self._device.held_bytes, rows * columns)
        as_stored = self._source_bytes(taken)
        if not (self._quantizes_to and taken.multiplying):
            return held(as_stored, bool(taken.multiplying))
        source = taken.pieces.preview()
        product = held(quantizing.preview(source, self._quantizes_to)._source_bytes, True)
        return product + held(as_stored, False) if taken.looking_up else product

    def finish(self) -> None:
        """Build every layer, now that the engine has read its weights. Raise if any lacks a piece."""
        while self._waiting:
            self._build(self._waiting.pop(0))

    def _build(self, taken: _Taken) -> None:
        """Pack one weight, and give it to every layer of the engine's that uses it."""
        assert self._device
        layers = [*taken.multiplying, *taken.looking_up]
        weight = layers[0].weight
        if weight is not taken.parameter:  # a head that has been tied to an embedding of the engine's own
            taken.pieces.fill(weight.detach())
        elif self._is_dummy:
            taken.pieces.fill(_made_up(*taken.pieces.shape))
        matrix = taken.pieces.assemble()

        linear = None
        weights = matrix.weights
        if taken.multiplying:
            weights = list(map(self._quantized, matrix.weights))
            linear = self._device.build(weights, is_multiplied=True)
            self._built.append(linear)
            for layer in taken.multiplying:
                layer.packed_product = FittedLinear(linear, matrix.inputs, matrix.padding, self._device.device)
        if taken.looking_up and (linear is None or weights != matrix.weights):  # an embedding is never quantized
            linear = self._device.build(matrix.weights, is_multiplied=False)
            self._built.append(linear)
        for layer in taken.looking_up:
            layer.packed_table = linear

        if weight is taken.parameter:  # an empty one stays, since models read its dtype, its device and its columns
            empty = torch.empty(0, taken.pieces.shape[1], dtype=weight.dtype, device=self._device.device)
            parameter = torch.nn.Parameter(empty, requires_grad=False)
            for layer in layers:
                layer.weight = parameter

    def report(self) -> None:
        """Log the kernels and the size of the layers that have been built."""
        if self._built:
            kernels = [linear.kernel.split("/", 1) for linear in self._built]
            formats = dict.fromkeys(name for joined, _ in kernels for name in joined.split("+"))
            runners = dict.fromkeys(runner for _, runner in kernels)
            size = format_bytes(sum(linear.nbytes for linear in self._built))
            names_of_kernels = f"{'+'.join(formats)}/{', '.join(runners)}"
            log.info("packed %d dense layers: kernel %s, %s", len(self._built), names_of_kernels, size)


def _made_up(rows: int, columns: int) -> torch.Tensor:
    """Return small random weights, for an engine's dummy load format. Every row is the same."""
    return (1e-3 * torch.randn(1, columns, device="cpu")).bfloat16().expand(rows, -1)
