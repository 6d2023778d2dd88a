"""Checks a device against the float64 reference, through the public API and with no engine."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import torch

from moe_plugin.backends import registry
from moe_plugin.backends.base import Backend
from moe_plugin.backends.checks.tolerance import TOLERANCE
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.core import reference, samples
from moe_plugin.core.activation import ACTIVATIONS, Activation
from moe_plugin.core.formats import Format
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding
from moe_plugin.experts import Experts
from moe_plugin.jit import cache
from moe_plugin.util.errors import BuildError, PluginError

_EXPERTS = 6
_TOP_K = 3
_INTERMEDIATE = 256
_WIDTH = 2304  # at which a GPU thread takes several steps of a row, and some one more than others
_FEW = 5  # tokens, for the decode kernels
_MANY = 80  # tokens, for the prefill kernels
_CALLS = 8  # with few tokens, over which an error is measured

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """The result of one check of one format or activation. It has passed if it has no problem."""

    subject: str
    check: str
    error: float | None
    problem: str | None = None


def run(backend: Backend, formats: Sequence[Format]) -> Iterator[Outcome]:
    """Yield the outcome of every check of these formats, and then of every activation."""
    codecs = [codec for format in formats for codec in format.codecs]
    for device in {registry.open_backend("", registry.HOST), backend}:
        cache.provide(device.libraries(codecs))  # all at once, which uses every core
    for format in formats:
        for name, encoding in _encodings(format).items():
            layer = _Subject(name, backend, encoding, Activation("silu"))
            checks = [layer.decode, layer.prefill, layer.precise, layer.padding, layer.dtypes]
            if backend.is_gpu:
                checks.append(layer.split)
            if isinstance(backend, EngineGpu):
                checks += [layer.graph, layer.streaming]
            yield from map(layer.attempt, checks)
    for name in ACTIVATIONS:
        activation = Activation(name, limit=1.5) if "limit" in ACTIVATIONS[name].defaults else Activation(name)
        layer = _Subject(name, backend, samples.usual_encoding(formats[0]), activation)
        yield layer.attempt(layer.precise)


def _encodings(format: Format) -> dict[str, Encoding]:
    """Return an encoding for each of the format's codecs, by the name under which it is reported."""
    usual = dataclasses.replace(samples.usual_encoding(format), has_bias=True)
    found = {format.name: usual}
    if format.zero_point_codec:
        found[f"{format.name} with zero points"] = dataclasses.replace(usual, has_zero_point=True)
    if format.narrow_codecs:
        narrow = dataclasses.replace(usual, block=(1, 16))
        found[f"{format.name} by 16"] = narrow
        found[f"{format.name} by 16, asymmetric"] = dataclasses.replace(narrow, has_zero_point=True)
    if format.tile_scale_codec:
        found[f"{format.name} by row"] = dataclasses.replace(usual, block=(1, 128))
    return found


class _Subject:
    """A random layer of one encoding and activation, and its checks. Each returns its largest error, or raises."""

    def __init__(self, name: str, backend: Backend, encoding: Encoding, activation: Activation) -> None:
        self._name = name
        self._backend = backend
        self._generator = torch.Generator().manual_seed(0)
        gate, up, down = (
            samples.random_weight(encoding, _EXPERTS, rows, columns, self._generator)
            for rows, columns in ((_INTERMEDIATE, _WIDTH), (_INTERMEDIATE, _WIDTH), (_WIDTH, _INTERMEDIATE))
        )
        self._definition = LayerDefinition(gate if ACTIVATIONS[activation.name].gated else None, up, down, activation)
        self._matrix_of = functools.cache(reference.dequantize)

    def attempt(self, check: Callable[[], float]) -> Outcome:
        allowed = TOLERANCE["precise" if check == self.precise else "fast"]
        try:
            error = check()
        except BuildError:
            raise
        except RuntimeError as failure:
            return Outcome(self._name, check.__name__, None, str(failure))
        problem = None if error <= allowed else f"an error of {error:.2g}, where {allowed} is allowed"
        return Outcome(self._name, check.__name__, error if math.isfinite(error) else None, problem)

    def decode(self) -> float:
        return self._error(self._whole, _FEW)

    def prefill(self) -> float:
        return self._error(self._whole, _MANY)

    def precise(self) -> float:
        experts = self._experts("precise")
        return max(self._error(experts, tokens) for tokens in (_FEW, _MANY))

    def padding(self) -> float:
        return max(self._error(self._whole, tokens, padded=True) for tokens in (_FEW, _MANY))

    def dtypes(self) -> float:
        """Check inputs in bf16 and fp16, which a server gives. The other checks give fp32."""
        layers = [self._whole, self._split(break_even_routes=16)] if self._backend.is_gpu else [self._whole]
        cases = itertools.product(layers, (_FEW, _MANY), (torch.bfloat16, torch.float16))
        return max(self._error(experts, tokens, dtype=dtype) for experts, tokens, dtype in cases)

    def split(self) -> float:
        experts = self._split(break_even_routes=math.inf)
        return max(self._error(experts, tokens, padded=True) for tokens in (_FEW, _MANY))

    def streaming(self) -> float:
        return self._error(self._split(break_even_routes=16), _MANY, padded=True)

    def graph(self) -> float:
        return max(
            self._replay_error(experts, tokens)
            for experts in (self._whole, self._split(16))
            for tokens in (_FEW, _MANY)
        )

    @functools.cached_property
    def _whole(self) -> Experts:
        return self._experts("fast")

    def _split(self, break_even_routes: float) -> Experts:
        experts = self._experts("fast", device_experts=[1, 4])
        experts._layer.break_even_routes = break_even_routes
        return experts

    def _experts(self, precision: str, device_experts: list[int] | None = None) -> Experts:
        layer = self._definition
        experts = Experts(
            gate=layer.gate,
            up=layer.up,
            down=layer.down,
            activation=layer.activation,
            precision=precision,
            device=self._backend.argument,
            device_experts=device_experts,
        )
        failure = experts._layer.failed_check
        if failure:  # or the checks would pass on the mode that took over
            raise PluginError(failure)
        return experts

    def _batch(self, tokens: int, padded: bool) -> Batch:
        """Return random inputs, ids and weights. If `padded`, some rows and routes are unused, and hold NaN."""
        x = torch.randn(tokens, _WIDTH, generator=self._generator)
        ids, weights = samples.random_routes(tokens, _EXPERTS, _TOP_K, self._generator)
        if padded:
            rows = torch.randperm(tokens, generator=self._generator)[: tokens // 2]
            ids[::2, 1] = _EXPERTS
            ids[rows] = -1
            x[rows] = weights[rows] = weights[::2, 1] = math.nan
        return x, ids, weights

    def _error(
        self,
        experts: Callable[..., torch.Tensor],
        tokens: int,
        padded: bool = False,
        dtype: torch.dtype = torch.float32,
    ) -> float:
        """Return the error against the reference, on calls of so many tokens.

        Small calls are repeated, since the rounding error of a few tokens scatters widely.
        """
        x, ids, weights = self._batch(max(tokens, _FEW * _CALLS), padded)
        batch = x.to(dtype), ids, weights
        parts = zip(*(tensor.split(tokens) for tensor in batch), strict=True)
        actual = torch.cat([experts(*part).cpu() for part in parts])
        if actual[batch[1][:, 0] < 0].count_nonzero():
            raise PluginError("a row of padding did not give zeros")
        error = reference.relative_error(actual, reference.forward(self._definition, *batch, matrix_of=self._matrix_of))
        return math.inf if math.isnan(error) else error

    def _replay_error(self, experts: Experts, tokens: int) -> float:
        """Return the error of a captured graph, replayed on other inputs than it was captured with."""
        gpu = self._backend
        assert isinstance(gpu, EngineGpu)
        inputs = [tensor.to(gpu.device) for tensor in self._batch(tokens, padded=False)]
        outputs = []
        replay = gpu.capture(lambda: outputs.append(experts(*inputs)))

        def run_graph(*batch: torch.Tensor) -> torch.Tensor:
            for tensor, values in zip(inputs, batch, strict=True):
                tensor.copy_(values)
            replay()
            return outputs[0].clone()

        return max(self._error(run_graph, tokens, padded=True) for _ in range(1 if tokens == _FEW else 3))
