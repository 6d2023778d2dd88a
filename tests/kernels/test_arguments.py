"""Bad arguments name the tensor, what was expected and what came."""

import copy
import pickle

import pytest
import torch

from moe_plugin import Activation, Experts, Weight, unpack_routes
from moe_plugin.host import memory
from support.oracle import random_layer

CODES, SCALE = torch.zeros(2, 32, 32, dtype=torch.uint8), torch.ones(2, 32, 2)
FP8 = torch.zeros(2, 64, 256, dtype=torch.float8_e4m3fn)


def bf16(*shape, **options):
    return Weight("bf16", torch.zeros(shape, dtype=torch.bfloat16, **options))


def experts(**changes):
    return Experts(**{"gate": bf16(2, 16, 32), "up": bf16(2, 16, 32), "down": bf16(2, 32, 16), **changes})


def call(**changes):
    arguments = {
        "x": torch.ones(3, 32),
        "topk_ids": torch.zeros(3, 2, dtype=torch.int32),
        "topk_weights": torch.ones(3, 2),
    }
    return experts()(**arguments | changes)


BAD = [
    (lambda: Weight("int3", CODES), ValueError, "format: expected bf16, .* got 'int3'"),
    (lambda: Weight(None, CODES), ValueError, "format: expected .* got None"),
    (lambda: Weight("int4", CODES.numpy(), SCALE), TypeError, "data: expected a tensor or a list .* got ndarray"),
    (lambda: Weight("int4", CODES.float(), SCALE), TypeError, "data: expected dtype uint8 or int32, got float32"),
    (lambda: Weight("int4", CODES[0], SCALE), ValueError, r"data: expected shape \[E, N, stored K\], got \[32, 32\]"),
    (lambda: Weight("int4", [], SCALE), ValueError, "data: expected at least one expert"),
    (lambda: Weight("int4", [CODES[0], None], SCALE), TypeError, r"data\[1\]: expected a tensor, got NoneType"),
    (
        lambda: Weight("int4", [CODES[0], CODES[0, 1:]], SCALE),
        ValueError,
        r"data\[1\]: expected shape \[32, 32\].* got \[31",
    ),
    (
        lambda: Weight("int4", [CODES[0], CODES[0].int()], SCALE),
        TypeError,
        r"data\[1\]: expected uint8, .* got .*int32",
    ),
    (lambda: Weight("int4", CODES[:, :0], SCALE), ValueError, r"data: expected E, N and K from 1 .* got \[2, 0, 64\]"),
    (
        lambda: Weight("int4", CODES[:, :, 1:], SCALE),
        ValueError,
        "K to be a multiple of the block's 32 columns, got 62",
    ),
    (lambda: Weight("int4", CODES), ValueError, r"scale: expected a tensor of shape \[2, 32, 2\], got None"),
    (lambda: Weight("int4", CODES, SCALE.int()), TypeError, "scale: expected dtype .* got int32"),
    (lambda: Weight("int4", CODES, SCALE[:1]), ValueError, r"scale: expected shape \[2, 32, 2\], got \[1, 32, 2\]"),
    (lambda: Weight("int4", CODES, SCALE, block=(1, 64)), ValueError, r"got \[2, 32, 2\].*pass `block`"),
    (
        lambda: Weight("int4", CODES, SCALE, block=(1, 8)),
        ValueError,
        r"block: expected .* multiple of 16 .* got \(1, 8\)",
    ),
    (lambda: Weight("int4", CODES, SCALE, block=32), ValueError, r"block: expected \(rows, columns\) .* got 32"),
    (lambda: Weight("int4", CODES, SCALE, zero_point=SCALE), TypeError, "zero_point: expected dtype .* got float32"),
    (lambda: Weight("int4", CODES, SCALE, zero_point=-SCALE.int()), ValueError, "zero_point: .* 0 to 16, got -1"),
    (
        lambda: Weight("int8", CODES.char(), SCALE, block=(1, 16), zero_point=256 * SCALE.int()),
        ValueError,
        "zero_point: .* 0 to 255, got 256",
    ),
    (lambda: Weight("int4", CODES, SCALE, zero_point=CODES), ValueError, r"zero_point: expected shape \[2, 32, 2\]"),
    (
        lambda: Weight("int4", CODES, SCALE, bias=torch.ones(2, 3)),
        ValueError,
        r"bias: expected shape \[2, 32\], got \[2, 3\]",
    ),
    (
        lambda: Weight("int4", CODES, SCALE, global_scale=torch.ones(3)),
        ValueError,
        r"global_scale: expected shape \[2\]",
    ),
    (lambda: Weight("bf16", CODES.bfloat16(), SCALE), ValueError, "bf16 scale: expected None"),
    (
        lambda: Weight("mxfp4", CODES, SCALE.byte(), zero_point=SCALE.byte()),
        ValueError,
        "mxfp4 zero_point: expected None",
    ),
    (
        lambda: Weight("mxfp4", CODES, SCALE.byte(), block=(1, 64)),
        ValueError,
        r"block: expected \(1, 32\), got \(1, 64\)",
    ),
    (
        lambda: Weight("fp8", FP8, torch.ones(2, 1, 1)),
        ValueError,
        r"scale: expected shape \[2, 1, 2\], got \[2, 1, 1\]",
    ),
    (
        lambda: Weight("fp8", FP8, torch.ones(2, 8, 2), block=(8, 128)),
        ValueError,
        "block: expected 1, all or a multiple of 16",
    ),
    (lambda: Weight("q4_0", CODES), ValueError, "q4_0 data: expected rows of whole 18-byte blocks, got 32"),
    (lambda: Weight("iq4_ks", CODES), ValueError, "iq4_ks data: expected rows of a 4-byte scale and whole 136-byte"),
    (lambda: Weight("iq4_ks", CODES[..., :4]), ValueError, r"iq4_ks data: expected E, N and K .* got \[2, 32, 0\]"),
    (lambda: Activation("tanh"), ValueError, "activation: expected silu, .* got 'tanh'"),
    (lambda: Activation("silu", alpha=1), TypeError, "activation silu: expected limit, got alpha"),
    (lambda: Activation("silu", limit="7"), TypeError, "limit to be a number, got '7'"),
    (lambda: Activation("situ", beta=0), ValueError, "beta to be positive and finite, got 0"),
    (lambda: experts(up=CODES), TypeError, "up: expected a moe_plugin.Weight, got Tensor"),
    (lambda: experts(gate=bf16(3, 16, 32)), ValueError, r"gate: expected shape \[2, 16, 32\].* got \[3, 16, 32\]"),
    (lambda: experts(down=bf16(2, 16, 32)), ValueError, r"down: expected shape \[2, 32, 16\].* got \[2, 16, 32\]"),
    (lambda: experts(down=bf16(2, 32, 16, device="meta")), ValueError, "down: expected tensors with data"),
    (lambda: experts(gate=None), ValueError, "gate: expected a Weight for activation silu"),
    (lambda: experts(activation="relu2"), ValueError, "gate: expected None for activation relu2"),
    (lambda: experts(precision="exact"), ValueError, "precision: expected fast or precise, got 'exact'"),
    (lambda: experts(threads=0), ValueError, "threads: expected .* got 0"),
    (lambda: experts(threads=2.0), ValueError, "threads: expected .* got 2.0"),
    (lambda: experts(isa="sse9"), ValueError, "isa: expected .* got 'sse9'"),
    (lambda: experts(device="vulkan:x"), ValueError, "vulkan or vulkan:N, got 'vulkan:x'"),
    (lambda: experts(device="cuda", device_experts=[2]), ValueError, "device_experts: expected ids from 0 to 1, got 2"),
    (lambda: experts(device="cuda", device_experts=[1, 1]), ValueError, "device_experts: expected each id once"),
    (lambda: experts(device="cuda", device_experts=1), TypeError, "device_experts: expected a list of expert ids"),
    (lambda: experts(device="cuda", device_experts=[True]), TypeError, "device_experts: expected a list"),
    (lambda: experts(device="tpu"), ValueError, "device: expected cpu, cuda, cuda:N, vulkan or vulkan:N, got 'tpu'"),
    (lambda: experts(device_experts=[0]), ValueError, "device_experts: expected None"),
    (lambda: experts(weight_on_input="no"), TypeError, "weight_on_input: expected True or False"),
    (lambda: call(x=torch.ones(3, 31)), ValueError, r"x: expected shape \[T, 32\], got \[3, 31\]"),
    (lambda: call(x=torch.ones(1, 3, 32)), ValueError, r"x: expected shape \[T, 32\], got \[1, 3, 32\]"),
    (lambda: call(x=torch.ones(3, 32).double()), TypeError, "x: expected dtype .* got float64"),
    (lambda: call(topk_ids=torch.ones(3, 2)), TypeError, "topk_ids: expected dtype int32 or int64, got float32"),
    (lambda: call(topk_ids=torch.ones(4, 2).int()), ValueError, r"topk_ids: expected shape \[3, k\].* got \[4, 2\]"),
    (lambda: call(topk_weights=torch.ones(3, 1)), ValueError, r"topk_weights: expected shape \[3, 2\].* got \[3, 1\]"),
    (lambda: call(topk_weights=[1.0]), TypeError, "topk_weights: expected a tensor, got list"),
    (lambda: unpack_routes(torch.ones(3, 2)), ValueError, r"payload: expected shape \[2T, k\], got \[3, 2\]"),
    (lambda: unpack_routes(torch.ones(4, 2).half()), TypeError, "payload: expected dtype float32, got float16"),
    (lambda: pickle.dumps(experts()), TypeError, "cannot be pickled"),
]


@pytest.mark.parametrize(("attempt", "error", "message"), BAD, ids=[message[:50] for *_, message in BAD])
def test_bad_argument(attempt, error, message):
    with pytest.raises(error, match=message):
        attempt()


def test_experts_larger_than_the_memory_are_refused(monkeypatch):
    monkeypatch.setattr(memory, "available_bytes", lambda: 100_000)
    with pytest.raises(MemoryError, match=r"need 1.5 MiB of RAM, but 0.1 MiB is available. Free memory"):
        random_layer("bf16").experts()


def test_a_copy_is_the_same_layer():
    layer = experts()
    assert copy.copy(layer) is layer and copy.deepcopy({"layer": layer})["layer"] is layer
