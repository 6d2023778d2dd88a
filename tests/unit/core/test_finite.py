import math

import pytest
import torch

from moe_plugin.core.finite import part_not_finite
from moe_plugin.core.formats import FORMATS
from moe_plugin.core.formats.description import random_bytes
from moe_plugin.core.weight import SourceMatrix

SCALES = {dtype: format for format in FORMATS.values() if format.scales for dtype in format.scales.dtypes}


def matrix(data=None, scale=None, global_scale=1.0, bias=None):
    return SourceMatrix(torch.zeros(1, 4, dtype=torch.uint8) if data is None else data, scale, None, global_scale, bias)


def random_rows(size):
    """Mostly ones, so that exponents are often full."""
    generator = torch.Generator().manual_seed(0)
    return random_bytes((400, size), generator) | random_bytes((400, size), generator)


@pytest.mark.parametrize("name", FORMATS)
def test_it_finds_the_rows_that_do_not_decode_to_numbers(name):
    format = FORMATS[name]
    rows = random_rows(format.row_bytes(2 * format.unit_columns))
    expected = ~format.decode(rows).isfinite().all(dim=1)
    if name == "gguf_mxfp4":  # whose largest scales overflow the decoder's fp32, but are numbers
        expected = (rows[:, :: format.unit_bytes] == 255).any(dim=1)
    assert [bool(part_not_finite(format, matrix(row[None]))) for row in rows] == expected.tolist()
    assert expected.any() == (name not in ("int4", "int8", "mxfp4", "nvfp4", "gguf_nvfp4"))


@pytest.mark.parametrize("dtype", SCALES, ids=str)
def test_scales_of_every_type(dtype):
    format = SCALES[dtype]
    scales = random_rows(2 * dtype.itemsize).view(dtype)
    expected = [None if row.isfinite().all() else "scale" for row in format.scales.decode(scales)]
    assert [part_not_finite(format, matrix(scale=row[None])) for row in scales] == expected and any(expected)


@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e39])
def test_global_scales_and_biases(value):
    assert part_not_finite(FORMATS["bf16"], matrix(global_scale=value)) == "global scale"
    assert part_not_finite(FORMATS["bf16"], matrix(bias=torch.tensor([0, value]))) == "bias"
