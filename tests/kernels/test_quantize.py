import math

import gguf
import pytest
import torch

from moe_plugin import Weight
from moe_plugin.backends.base import Options
from moe_plugin.backends.packing.quantize import quantize
from moe_plugin.host.tiers import TIERS
from support import ik_types

TARGETS = ["int4", "int6", "int8"]


def round_trip(values, target, isa, threads=2):
    source = Weight("bf16" if values.dtype == torch.bfloat16 else "fp16", values)
    weight = quantize(source, target, TIERS[isa], Options(threads=threads))
    matrices = [weight._expert(expert) for expert in range(len(values))]
    data = torch.stack([matrix.data for matrix in matrices])
    if target == "int4":
        return torch.from_numpy(gguf.quants.dequantize(data.numpy(), gguf.GGMLQuantizationType.IQ4_NL)).double()
    if target == "int6":
        return torch.from_numpy(ik_types.dequantize(data.numpy(), "q6_0"))
    scales = torch.stack([matrix.scale for matrix in matrices])
    return data.view(torch.int8).double() * scales.double().repeat_interleave(32, dim=2)


def normal_values(dtype=torch.bfloat16):
    return (0.02 * torch.randn(2, 77, 352, generator=torch.Generator().manual_seed(0))).to(dtype)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("target", "levels", "at_most"), [("int4", 7, 0.78), ("int6", 31, 0.91), ("int8", 127, 1.02)])
def test_no_worse_than_plain_rounding(target, levels, at_most, dtype, isa):
    values = normal_values(dtype)
    groups = values.double().unflatten(2, (-1, 32))
    step = groups.abs().amax(dim=3, keepdim=True) / levels
    plain_error = ((groups / step).round() * step - groups).norm()
    assert (round_trip(values, target, isa) - values).norm() <= at_most * plain_error
    assert torch.equal(round_trip(values, target, isa), round_trip(values, target, isa, threads=1))


@pytest.mark.parametrize("target", ["int4", "int6"])
def test_weights_are_not_shrunk(target, isa):
    """Scales of least squares would give 0.994 and 0.9996."""
    values = normal_values()
    gain = (round_trip(values, target, isa) * values).sum() / values.double().square().sum()
    assert abs(gain - 1) < 1e-4


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("factor", [2.0**-7, 2.0**20])
def test_small_and_large_weights_are_rounded_as_well(target, factor, isa):
    values = normal_values()
    usual_error = (round_trip(values, target, isa) - values).norm()
    assert (round_trip(values * factor, target, isa) / factor - values).norm() <= 1.02 * usual_error


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_zeros_stay_zeros_and_what_is_not_finite_stays_so(target, isa):
    values = torch.zeros(1, 4, 64, dtype=torch.bfloat16)
    values[0, 1, 40] = math.nan
    values[0, 2, 41] = math.inf
    values[0, 3, 3] = -0.5
    result = round_trip(values, target, isa)[0]
    assert not result[0].any() and result[1, 40].isnan() and not result[2, 41].isfinite()
    # The level of iq4_nl that is nearest to zero is 1, and the furthest -127.
    tolerance = {"int4": 0.5 / 126, "int6": 0.5 / 2048, "int8": 0}[target]
    assert (result[3] - values[0, 3]).abs().max() <= tolerance
