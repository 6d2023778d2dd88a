"""Finds NaN and infinity in weights that are still packed. It reads bits, since decoding would slow a load."""

import numpy as np
import torch

from moe_plugin.core.formats import Format
from moe_plugin.core.weight import SourceMatrix

# For each type, the smallest bit pattern, without the sign, that is NaN or infinity.
_LIMITS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float8_e4m3fn: 0x7F}
_ROW_SCALE_DTYPES = {2: torch.float16, 4: torch.float32}


def part_not_finite(format: Format, matrix: SourceMatrix) -> str | None:
    """Return the name of the first part of the matrix that has NaN or infinity, or None if all are finite."""
    if not abs(matrix.global_scale) <= torch.finfo(torch.float32).max:
        return "global scale"
    if matrix.bias is not None and not matrix.bias.isfinite().all():
        return "bias"
    if matrix.scale is not None and _has_nan_or_infinity(matrix.scale.view(torch.uint8).numpy(), matrix.scale.dtype):
        return "scale"
    data = matrix.data.numpy()
    prefix = format.row_prefix_bytes
    if format.dtypes[0] in _LIMITS:
        return "weight" if _has_nan_or_infinity(data, format.dtypes[0]) else None
    if prefix and _has_nan_or_infinity(data[:, :prefix], _ROW_SCALE_DTYPES[prefix]):
        return "scale"
    for offset, width, bits in format.exponents:
        fields = data[:, prefix:].reshape(len(data), -1, format.unit_bytes)[..., offset : offset + width]
        if (fields.view(f"u{width}") & bits).max() == bits:
            return "scale"
    return None


def _has_nan_or_infinity(data: np.ndarray, dtype: torch.dtype) -> bool:
    """Return whether rows of bytes, read as `dtype`, hold a number that is not finite."""
    if dtype not in _LIMITS:  # E8M0
        return bool(data.max() == 0xFF)
    size = dtype.itemsize
    positive_limit = _LIMITS[dtype]
    negative_limit = positive_limit | 1 << (8 * size - 1)
    # The largest signed integer is the most positive number, and the largest unsigned one the most negative.
    return bool(data.view(f"i{size}").max() >= positive_limit or data.view(f"u{size}").max() >= negative_limit)
