"""Expands large matrices of a GGUF file for layers that stay the engine's own, with the CPU's kernels.

A FileMatrix can decode itself, but on one thread and many times as slowly.
"""

from collections.abc import Callable, Iterable, Iterator

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.cpu.linear import CpuLinear
from moe_plugin.backends.cpu.selection import tier_for_linear
from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix
from moe_plugin.serving.named_tensors import Named

_WEIGHTS_IN_BAND = 1 << 24  # which are packed and decoded at once


def expanding(tensors: Iterable[Named], is_chosen: Callable[[str], bool], options: Options) -> Iterator[Named]:
    """Yield the tensors, with each chosen matrix in the engine's type."""
    for name, tensor in tensors:
        if isinstance(tensor, FileMatrix) and is_chosen(name):
            yield name, _expanded(tensor, options)
        else:
            yield name, tensor


def _expanded(matrix: FileMatrix, options: Options) -> torch.Tensor:
    result = torch.empty(matrix.shape, dtype=options.dtype or matrix.dtype, device="cpu")
    height = max(_WEIGHTS_IN_BAND // matrix.shape[1], 1)
    for band, target in zip(matrix.split(height), result.split(height), strict=True):
        assert isinstance(band, FileMatrix)
        weights, inputs = band.packable()
        if inputs is None:
            table = CpuLinear(weights, tier_for_linear(weights, options), options)
            target.copy_(table.rows(torch.arange(len(band), device="cpu"), torch.float32))
        else:  # its columns cut the file's blocks
            target.copy_(band)
    return result
