"""A layer in float64 with plain torch: what kernels are checked against before they are trusted."""

from collections.abc import Callable

import torch

from moe_plugin.core.activation import ACTIVATIONS
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.core.weight import Encoding, SourceMatrix, Weight


def dequantize(weight: Weight, expert: int) -> torch.Tensor:
    """Return one expert's matrix in float64."""
    return dequantize_matrix(weight._encoding, weight._expert(expert))


def dequantize_matrix(encoding: Encoding, matrix: SourceMatrix) -> torch.Tensor:
    """Return a matrix, or any rows of one, in float64."""
    format = encoding.format
    block = encoding.block
    values = format.decode(matrix.data.contiguous())
    if format.scales and block and matrix.scale is not None:
        block_of_column = torch.arange(values.shape[1], device="cpu") // block[1]
        zero = format.default_zero_point if matrix.zero_point is None else matrix.zero_point[:, block_of_column]
        values = (values - zero) * format.scales.decode(matrix.scale)[:, block_of_column]
    return values * matrix.global_scale


def forward(
    layer: LayerDefinition,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    *,
    matrix_of: Callable[[Weight, int], torch.Tensor] = dequantize,
) -> torch.Tensor:
    """Return the layer's output. `matrix_of` is for a caller that has decoded the experts already."""

    def project(weight: Weight, expert: int, inputs: torch.Tensor) -> torch.Tensor:
        bias = weight._expert(expert).bias
        return inputs @ matrix_of(weight, expert).T + (0 if bias is None else bias)

    activate = ACTIVATIONS[layer.activation.name].reference
    x = x.double()
    weights = weights.double()
    out = torch.zeros_like(x)
    for expert in ids[(ids >= 0) & (ids < layer.experts)].unique().tolist():
        tokens, slots = (ids == expert).nonzero(as_tuple=True)
        weight = weights[tokens, slots, None]
        inputs = x[tokens] * weight if layer.weight_on_input else x[tokens]
        gate = project(layer.gate, expert, inputs) if layer.gate else None
        hidden = activate(gate, project(layer.up, expert, inputs), **layer.activation.parameters)
        outputs = project(layer.down, expert, hidden)
        out.index_add_(0, tokens, outputs if layer.weight_on_input else outputs * weight)
    return out


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the norm of the difference, divided by that of `expected`."""
    return float((actual.double() - expected).norm() / expected.norm())
