"""Samples of weights, from a GGUF file and from a checkpoint, each with the error that its rounding may have."""

import math
from dataclasses import dataclass, replace

import torch

from moe_plugin.checkpoint.dialects.base import ALL, Dialect
from moe_plugin.checkpoint.gguf.file import GgufIndex, GgufTensor
from moe_plugin.checkpoint.gguf.original import OriginalTensors
from moe_plugin.checkpoint.rules.quantization import Quantization, UnsupportedError
from moe_plugin.core import reference
from moe_plugin.core.formats import Format
from moe_plugin.core.weight import Weight

PLAIN_DTYPES = (torch.float32, torch.float16, torch.bfloat16)

# Either side may have passed through bf16 and through fp16, whatever its type is now.
_FLOAT_ERROR = 2**-8 + 2**-11
_FP16_STEP = 2**-24  # of its subnormal numbers
_FP8_ERROR = 0.045  # of the weights' RMS. Rounding to E4M3 gives 0.027, and at most 0.036.
# A block type of b bits a weight errs by about 2^-b of the largest of every 32 weights, in RMS. On Granite,
# llama.cpp's types reach up to 0.9 times that, with an importance matrix or without.
_BLOCK_ERROR = 1.5
_FP4_BITS = 4.25
# Rounding to the nearest integer errs by 0.29 steps. GPTQ and its kin move weights further, to make up for others.
_INTEGER_ERROR = 0.75
_COLUMNS_OF_TRANSPOSED = 256  # where a matrix is stored by columns, only these are read


@dataclass(frozen=True)
class Sample:
    """Some of a tensor's values, with how far they may be from the true ones."""

    values: torch.Tensor  # a vector, or some rows of a matrix, in float64
    error: float = 0  # the most that quantization may have changed them by, in RMS
    shift: float = 0  # which was added to them after they had been rounded

    def cut(self, rows: slice, columns: int | None = None) -> "Sample":
        """Return some rows of the sample, and only their first columns."""
        return replace(self, values=self.values[rows, :columns])


def agree(first: Sample, second: Sample) -> bool:
    """Return whether two samples can be roundings of the same weights. Floats must agree one by one."""
    larger = torch.maximum(first.values.abs(), second.values.abs()).maximum((second.values - second.shift).abs())
    if not larger.isfinite().all():
        return torch.equal(first.values.isfinite(), second.values.isfinite())
    float_error = _FLOAT_ERROR * larger + _FP16_STEP
    difference = (first.values - second.values).abs()
    if not (first.error or second.error):
        return bool((difference <= float_error).all())
    return _trimmed_rms(difference) <= math.hypot(first.error, second.error, rms(float_error))


def _trimmed_rms(errors: torch.Tensor) -> float:
    """Return the RMS of all but the largest tenth. A quantizer may give up a few weights that hardly matter."""
    ordered = errors.flatten().sort().values
    return rms(ordered[: math.ceil(0.9 * len(ordered))])


def rms(values: torch.Tensor) -> float:
    return float(values.square().mean().sqrt())


def from_file(file: GgufIndex, tensor: GgufTensor, rows: int) -> Sample:
    """Return the first rows of a tensor that can be decoded, times any scale that the file has beside it."""
    values = file.first_rows(tensor, rows)
    error = 0 if tensor.dtype or not tensor.format else _error_in_file(tensor.format, values)
    scale = file.tensors.get(tensor.entry.name.removesuffix(".weight") + ".scale")
    # One with as many numbers as the router has columns is Gemma's, and is a tensor of the model's own.
    if scale and scale.dtype and file.can_decode(scale) and scale.shape in ((1,), tensor.shape[:-2]):
        factor = float(file.values(scale)[0])
        return Sample(values * factor, error * abs(factor))
    return Sample(values, error)


def _error_in_file(format: Format, values: torch.Tensor) -> float:
    """Return the most that rounding to one of GGUF's types may have changed these values by, in RMS."""
    if format.name == "fp8":
        return _FP8_ERROR * rms(values)
    bits = 8 * format.unit_bytes / format.unit_columns
    # Among tiny weights a block's scale is subnormal, and each of its steps is multiplied by the codes.
    if format.name == "gguf_nvfp4":
        coarse_scale = 2**-8
    elif format.unit_columns > 64:
        coarse_scale = _FP16_STEP * 1024
    else:
        coarse_scale = _FP16_STEP * 32
    return _error_of_blocks(values, bits) + coarse_scale


def _error_of_blocks(values: torch.Tensor, bits: float) -> float:
    largest = torch.nn.functional.max_pool1d(values.abs(), 32, ceil_mode=True)
    return _BLOCK_ERROR * 2**-bits * rms(largest)


class Sampler:
    """Samples a checkpoint's matrices, in whichever dialect each is stored."""

    def __init__(self, original: OriginalTensors, quantization: Quantization) -> None:
        self._original = original
        self._quantization = quantization

    def shape(self, module: str) -> tuple[int, ...] | None:
        """Return the shape of a module's weight, or None if it is stored in a way that cannot be read."""
        if self._is_plain(module):
            return self._original.shape(f"{module}.weight")
        dialect = self._dialect(module)
        return self._shape_in(dialect, module) if dialect else None

    def first_rows(self, module: str, count: int) -> Sample | None:
        """Return the first rows of a matrix that has a `shape`. Their last columns may be left out."""
        if self._is_plain(module):
            return Sample(self._original.first_rows(f"{module}.weight", count).double())
        dialect = self._dialect(module)
        assert dialect
        try:
            weight = self._corner(dialect, module, count)
            values = reference.dequantize(weight, 0)[:count]
        except (ValueError, TypeError, IndexError, RuntimeError):  # the tensors are not as the config has them
            return None
        return Sample(values, _error_in_checkpoint(weight, values))

    def _is_plain(self, module: str) -> bool:
        name = f"{module}.weight"
        return name in self._original.names and self._original.dtype(name) in PLAIN_DTYPES

    def _dialect(self, module: str) -> Dialect | None:
        """Return a quantized module's dialect, or None unless its tensors are there and can be decoded."""
        try:
            dialect = self._quantization.by_the_rules(module)
        except UnsupportedError:
            return None
        names = [self._name(dialect, module, suffix) for suffix, stored in dialect.tensors.items() if stored.is_read]
        is_there = all(name in self._original.names and self._original.dtype(name) for name in names)
        is_quantized = len(dialect.tensors) > 1
        if not (is_there and is_quantized and len(self._original.shape(names[0])) == 2):
            return None
        return None if dialect.refusal(self._shape_in(dialect, module)[1]) else dialect

    def _name(self, dialect: Dialect, module: str, suffix: str) -> str:
        """Return the checkpoint's name for one of a module's tensors, which may have the suffix's alias."""
        alias = f"{module}.{dialect.tensors[suffix].alias}"
        return alias if alias in self._original.names else f"{module}.{suffix}"

    def _shape_in(self, dialect: Dialect, module: str) -> tuple[int, int]:
        """Return the rows and columns of a module's matrix, from the shape of its codes."""
        suffix, codes = next(iter(dialect.tensors.items()))
        shape = self._original.shape(self._name(dialect, module, suffix))
        down, across = reversed(shape) if dialect.rows_last else shape
        return down * codes.rows, across * codes.columns

    def _corner(self, dialect: Dialect, module: str, count: int) -> Weight:
        """Return the top left corner of a matrix, with at least that many rows, reading one range of each tensor."""
        rows, columns = self._shape_in(dialect, module)
        rows = min(rows, count + -count % 16)  # zero points are packed across rows
        if dialect.rows_last:
            group = math.lcm(*(stored.columns or 1 for stored in dialect.tensors.values()))
            columns = min(columns, _COLUMNS_OF_TRANSPOSED + -_COLUMNS_OF_TRANSPOSED % group)
        tensors = {}
        for suffix, stored in dialect.tensors.items():
            if not stored.is_read:
                continue
            name = self._name(dialect, module, suffix)
            down, across = stored.shape(rows, columns)
            if dialect.rows_last:
                tensor = self._original.first_rows(name, across)[:, :down]
            else:
                tensor = self._original.first_rows(name, down)
            is_one_number = stored.rows == stored.columns == ALL
            tensors[suffix] = tensor.reshape(1) if is_one_number else tensor.reshape(1, len(tensor), -1)
        return dialect.read(tensors, columns, None)


def _error_in_checkpoint(weight: Weight, values: torch.Tensor) -> float:
    """Return the most that a checkpoint's quantization may have changed these values by, in RMS."""
    format = weight._format
    if format.name.endswith("fp8"):
        return _FP8_ERROR * rms(values)
    if format.name.endswith("fp4"):
        return _error_of_blocks(values, _FP4_BITS)
    steps = weight._expert(0).scale
    assert steps is not None
    return _INTEGER_ERROR * rms(steps[: len(values)].double())
