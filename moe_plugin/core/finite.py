"""Finds NaN and infinity in weights that are still packed. It reads bits, since decoding would slow a load."""

import numpy as np
import torch

from moe_plugin.core.formats import Format
from moe_plugin.core.weight import ExpertMatrix

# The least bits, without the sign, of a number that is not finite.
_LIMITS = {torch.float32: 0x7F800000, torch.bfloat16: 0x7F80, torch.float16: 0x7C00, torch.float8_e4m3fn: 0x7F}
_ROW_SCALES = {2: torch.float16, 4: torch.float32}


def part_not_finite(format: Format, matrix: ExpertMatrix) -> str | None:
    """Names the first such part of the matrix, if there is one."""
    if not abs(matrix.global_scale) <= torch.finfo(torch.float32).max:
        return "global scale"
    if matrix.bias is not None and not matrix.bias.isfinite().all():
        return "bias"
    if matrix.scale is not None and _has_any(matrix.scale.view(torch.uint8).numpy(), matrix.scale.dtype):
        return "scale"
    data, prefix = matrix.data.numpy(), format.row_prefix_bytes
    if format.dtypes[0] in _LIMITS:
        return "weight" if _has_any(data, format.dtypes[0]) else None
    if prefix and _has_any(data[:, :prefix], _ROW_SCALES[prefix]):
        return "scale"
    for offset, width, bits in format.exponents:
        fields = data[:, prefix:].reshape(len(data), -1, format.unit_bytes)[..., offset : offset + width]
        if (fields.view(f"u{width}") & bits).max() == bits:
            return "scale"
    return None


def _has_any(data: np.ndarray, dtype: torch.dtype) -> bool:
    """Takes rows of bytes. As integers, the largest signed one is the largest number, and the unsigned the least."""
    if dtype not in _LIMITS:  # E8M0
        return bool(data.max() == 0xFF)
    size, limit = dtype.itemsize, _LIMITS[dtype]
    return bool(data.view(f"i{size}").max() >= limit or data.view(f"u{size}").max() >= limit | 1 << 8 * size - 1)
