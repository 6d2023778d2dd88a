import math

import pytest
import torch

from moe_plugin import Weight
from moe_plugin.backends.base import Options
from moe_plugin.backends.packing.quantize import quantize
from moe_plugin.host.tiers import TIERS
from support.models.checkpoints import unpack_nibbles


def round_trip(values, format, isa, threads=2):
    source = Weight("bf16" if values.dtype == torch.bfloat16 else "fp16", values)
    weight = quantize(source, format, TIERS[isa], Options(threads=threads))
    matrices = [weight._expert(expert) for expert in range(len(values))]
    data, scale = torch.stack([m.data for m in matrices]), torch.stack([m.scale for m in matrices])
    codes = unpack_nibbles(data) - 8 if format == "int4" else data.view(torch.int8)
    return codes.double() * scale.double().repeat_interleave(32, dim=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("format", "levels", "at_most"), [("int4", 7, 0.9), ("int8", 127, 1.02)])
def test_no_worse_than_plain_rounding(format, levels, at_most, dtype, isa):
    values = (0.02 * torch.randn(2, 77, 352, generator=torch.Generator().manual_seed(0))).to(dtype)
    groups = values.double().unflatten(2, (-1, 32))
    step = groups.abs().amax(dim=3, keepdim=True) / levels
    plain_error = ((groups / step).round() * step - groups).norm()
    assert (round_trip(values, format, isa) - values).norm() <= at_most * plain_error
    assert torch.equal(round_trip(values, format, isa), round_trip(values, format, isa, threads=1))


@pytest.mark.parametrize("format", ["int4", "int8"])
def test_zeros_stay_zeros_and_a_nan_stays_a_nan(format, isa):
    values = torch.zeros(1, 3, 64, dtype=torch.bfloat16)
    values[0, 1, 40], values[0, 2, 3] = math.nan, -0.5
    result = round_trip(values, format, isa)[0]
    assert not result[0].any() and result[1, 40].isnan() and torch.equal(result[2], values[0, 2].double())
