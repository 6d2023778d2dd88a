"""Single instructions of the interpreter of PTX, against Python's integers and torch's floats.

A row is a piece of inline PTX, the types of its result and of its operands, and a reference.
"""

import ctypes
import dataclasses
import hashlib
import math
import operator
from collections.abc import Callable

import pytest
import torch

from moe_plugin.jit import cache
from support.devices.interpreted_gpu import FOLDER, interpreter
from support.devices.nvcc_builds import NvccBuild

LANES = 4096
DTYPES = {
    "s16": torch.int16,
    "u16": torch.uint16,
    "s32": torch.int32,
    "u32": torch.uint32,
    "s64": torch.int64,
    "u64": torch.uint64,
    "f16": torch.float16,
    "f32": torch.float32,
    "count": torch.int32,  # of bits or lanes, from 0 to a little beyond 64
}
CONSTRAINTS = {2: "h", 4: "r", 8: "l"}  # of inline PTX, by bytes
RELATIONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


@dataclasses.dataclass(frozen=True)
class Row:
    ptx: str
    types: list
    reference: Callable  # takes a tensor for each operand, and returns the result's


def plain(name, types):
    """Returns the inline PTX of an instruction that takes its operands in order. Whole inline PTX stays as it is."""
    if name.startswith("setp"):
        return f"{{.reg .pred p; {name} p, %1, %2; selp.u32 %0, 1, 0, p;}}"
    if "%" in name:
        return name
    return f"{name} {', '.join(f'%{index}' for index in range(len(types)))};"


def wrapped(numbers, type_name):
    """Returns Python's integers as a tensor of that type, without their higher bits."""
    dtype = DTYPES[type_name]
    data = b"".join((number % 256**dtype.itemsize).to_bytes(dtype.itemsize, "little") for number in numbers)
    return torch.frombuffer(bytearray(data), dtype=dtype)


def of_floats(name, types, reference):
    """Returns a row whose reference takes a tensor for each operand."""
    return Row(plain(name, types.split()), types.split(), reference)


def of_integers(name, types, function):
    """Returns a row whose function takes one lane's operands as Python's integers."""

    def reference(*operands):
        return wrapped(map(function, *(operand.tolist() for operand in operands)), types.split()[0])

    return of_floats(name, types, reference)


def of_a_warp(ptx, function):
    """Returns a row whose function takes a warp's values, a lane, and that lane's count."""

    def reference(values, counts):
        warps = values.view(-1, 32).tolist()
        results = [function(warps[index // 32], index % 32, count % 32) for index, count in enumerate(counts.tolist())]
        return wrapped(results, "u32")

    return Row(ptx, ["u32", "u32", "count"], reference)


def quotient(a, b):
    """Returns a / b, rounded towards zero as in C."""
    size = abs(a) // abs(b)
    return size if (a < 0) == (b < 0) else -size


def field(value, first, length, bits, is_signed):
    """Returns the result of bfe, bit by bit as the manual defines it."""
    top = bits - 1
    fill = value >> min(first + length - 1, top) & 1 if is_signed and length else 0
    taken = [value >> first + index & 1 if index < length and first + index <= top else fill for index in range(bits)]
    return sum(bit << index for index, bit in enumerate(taken))


def with_field(value, base, first, length):
    ones = (1 << length) - 1
    return base & ~(ones << first) | (value & ones) << first


def permuted(low, high, selectors):
    choices = list((high << 32 | low).to_bytes(8, "little"))
    choices += [255 if byte >= 128 else 0 for byte in choices]
    return int.from_bytes(bytes(choices[selectors >> 4 * place & 15] for place in range(4)), "little")


def dot_of_bytes(a, b, start):
    signed = memoryview(b.to_bytes(4, "little")).cast("b")
    return start + sum(map(operator.mul, a.to_bytes(4, "little"), signed))


def number_rows(name):
    """Yields the rows of an integer type such as s32."""
    bits = int(name[1:])
    binary = f"{name} {name} {name}"
    yield of_integers(f"add.{name}", binary, operator.add)
    yield of_integers(f"sub.{name}", binary, operator.sub)
    yield of_integers(f"mul.lo.{name}", binary, operator.mul)
    yield of_integers(f"mul.hi.{name}", binary, lambda a, b: a * b >> bits)
    yield of_integers(f"mad.lo.{name}", f"{binary} {name}", lambda a, b, c: a * b + c)
    yield of_integers(f"min.{name}", binary, min)
    yield of_integers(f"max.{name}", binary, max)
    yield of_integers(f"shr.{name}", f"{name} {name} count", operator.rshift)
    odd_divisor = f"{{.reg .b{bits} d; or.b{bits} d, %2, 1; OPCODE.{name} %0, %1, d;}}"
    yield of_integers(odd_divisor.replace("OPCODE", "div"), binary, lambda a, b: quotient(a, b | 1))
    yield of_integers(odd_divisor.replace("OPCODE", "rem"), binary, lambda a, b: a - quotient(a, b | 1) * (b | 1))
    for relation, function in RELATIONS.items():
        yield of_integers(f"setp.{relation}.{name}", f"u32 {name} {name}", function)
    for source in ("s16", "u16", "s32", "u32", "s64", "u64"):
        yield of_integers(f"cvt.{name}.{source}", f"{name} {source}", int)
    yield of_integers(f"cvt.{name}.s8", f"{name} u16", lambda a: (a + 128) % 256 - 128)
    yield of_integers(f"cvt.{name}.u8", f"{name} u16", lambda a: a % 256)
    if name[0] == "s":
        yield of_integers(f"neg.{name}", f"{name} {name}", operator.neg)
        yield of_integers(f"abs.{name}", f"{name} {name}", abs)
    if bits < 64:
        wide = f"{name[0]}{2 * bits}"
        yield of_integers(f"mul.wide.{name}", f"{wide} {name} {name}", operator.mul)
        yield of_integers(f"mad.wide.{name}", f"{wide} {name} {name} {wide}", lambda a, b, c: a * b + c)
    if bits > 16:
        yield of_integers(f"bfe.{name}", f"{name} {name} count count", lambda *a: field(*a, bits, name[0] == "s"))


def bit_rows(bits):
    binary = f"u{bits} u{bits} u{bits}"
    yield of_integers(f"and.b{bits}", binary, operator.and_)
    yield of_integers(f"or.b{bits}", binary, operator.or_)
    yield of_integers(f"xor.b{bits}", binary, operator.xor)
    yield of_integers(f"not.b{bits}", f"u{bits} u{bits}", operator.invert)
    yield of_integers(f"shl.b{bits}", f"u{bits} u{bits} count", operator.lshift)
    if bits > 16:
        half = f"u{bits // 2}"
        yield of_integers(f"bfi.b{bits}", f"{binary} count count", with_field)
        yield of_integers(f"mov.b{bits} %0, {{%1, %2}};", f"u{bits} {half} {half}", lambda a, b: b << bits // 2 | a)
        yield of_integers(f"mov.b{bits} {{_, %0}}, %1;", f"{half} u{bits}", lambda a: a >> bits // 2)


def float_comparison_rows():
    def is_unordered(a, b):
        return a.isnan() | b.isnan()

    for name, holds in RELATIONS.items():
        yield of_floats(f"setp.{name}.f32", "s32 f32 f32", lambda a, b, holds=holds: holds(a, b) & ~is_unordered(a, b))
        yield of_floats(f"setp.{name}u.f32", "s32 f32 f32", lambda a, b, holds=holds: holds(a, b) | is_unordered(a, b))
    yield of_floats("setp.nan.f32", "s32 f32 f32", is_unordered)
    yield of_floats("setp.num.f32", "s32 f32 f32", lambda a, b: ~is_unordered(a, b))


def saturated(whole):
    return whole.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1)


def unit_of(values, significant_bits):
    """Returns the spacing of the numbers around each value, in a format that has fp32's exponents."""
    _, exponents = torch.frexp(values.double())
    return torch.pow(2.0, exponents.clamp(min=-125).double() - significant_bits)


def rounded_to_tf32(values):
    """Returns the nearest TF32 numbers. Ties go away from zero."""
    unit = unit_of(values, significant_bits=11)
    return (values.abs() / unit + 0.5).floor().mul(unit).copysign(values)


def fma_of_bf16_pairs(*pairs):
    """Returns a * b + c in bf16. It is rounded in fp64, since torch's own conversion would round to fp32 first."""
    a, b, c = (operand.view(torch.bfloat16).double() for operand in pairs)
    unit = unit_of(a * b + c, significant_bits=8)
    return ((a * b + c) / unit).round().mul(unit).bfloat16()


ROWS = [
    *(row for name in ("s16", "u16", "s32", "u32", "s64", "u64") for row in number_rows(name)),
    *(row for bits in (16, 32, 64) for row in bit_rows(bits)),
    of_integers("prmt.b32", "u32 u32 u32 u32", permuted),
    of_integers("dp4a.u32.s32", "s32 u32 u32 s32", dot_of_bytes),
    of_integers("shf.l.wrap.b32", "u32 u32 u32 count", lambda low, high, by: (high << 32 | low) << by % 32 >> 32),
    of_integers("shf.r.wrap.b32", "u32 u32 u32 count", lambda low, high, by: (high << 32 | low) >> by % 32),
    *float_comparison_rows(),
    of_floats("add.rn.f32", "f32 f32 f32", torch.add),
    of_floats("sub.rn.f32", "f32 f32 f32", torch.sub),
    of_floats("mul.rn.f32", "f32 f32 f32", torch.mul),
    of_floats("div.rn.f32", "f32 f32 f32", torch.div),
    of_floats("fma.rn.f32", "f32 f32 f32 f32", lambda a, b, c: a.double() * b + c),
    of_floats("rcp.rn.f32", "f32 f32", lambda a: 1 / a.double()),
    of_floats("neg.f32", "f32 f32", torch.neg),
    of_floats("abs.f32", "f32 f32", torch.abs),
    of_floats("min.f32", "f32 f32 f32", torch.fmin),
    of_floats("max.f32", "f32 f32 f32", torch.fmax),
    of_floats("cvt.f32.f16", "f32 f16", lambda a: a),
    of_floats("cvt.rn.f16.f32", "f16 f32", lambda a: a),
    of_floats("cvt.rna.tf32.f32", "f32 f32", rounded_to_tf32),
    of_floats("cvt.rni.f32.f32", "f32 f32", torch.round),
    of_floats("cvt.rni.s32.f32", "s32 f32", lambda a: saturated(a.round())),
    of_floats("cvt.rzi.s32.f32", "s32 f32", lambda a: saturated(a.trunc())),
    *(of_floats(f"cvt.rn.f32.{name}", f"f32 {name}", torch.Tensor.double) for name in ("s16", "u16", "s32", "u32")),
    of_floats("cvt.rn.f16x2.e4m3x2", "u32 u16", lambda a: a.view(torch.float8_e4m3fn).half()),
    of_floats("fma.rn.bf16x2", "u32 u32 u32 u32", fma_of_bf16_pairs),
    of_a_warp("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;", lambda warp, lane, by: warp[lane ^ by]),
    of_a_warp("shfl.sync.idx.b32 %0, %1, %2, 31, -1;", lambda warp, lane, by: warp[by]),
    of_a_warp("shfl.sync.idx.b32 %0, %1, %2, 0x181f, -1;", lambda warp, lane, by: warp[lane // 8 * 8 + by % 8]),
    of_a_warp("shfl.sync.up.b32 %0, %1, %2, 0, -1;", lambda warp, lane, by: warp[lane - by if lane >= by else lane]),
    of_a_warp(
        "shfl.sync.down.b32 %0, %1, %2, 31, -1;", lambda warp, lane, by: warp[lane + by if lane + by < 32 else lane]
    ),
    of_a_warp(
        "{.reg .pred p; setp.lt.s32 p, %1, 0; vote.sync.ballot.b32 %0, !p, -1;}",
        lambda warp, *_: sum(1 << lane for lane, value in enumerate(warp) if value < 2**31),
    ),
]


def source_of(row, number):
    """Returns a kernel that runs a row in each lane, and a function `run_NUMBER` that launches it."""
    sizes = [DTYPES[name].itemsize for name in row.types]
    parameters = ", ".join(f"uint{8 * size}_t* x{index}" for index, size in enumerate(sizes))
    arguments = ", ".join(f"x{index}" for index in range(len(sizes)))
    result = f'"={CONSTRAINTS[sizes[0]]}"(x0[lane])'
    inputs = ", ".join(f'"{CONSTRAINTS[sizes[index]]}"(x{index}[lane])' for index in range(1, len(sizes)))
    return f"""
        __global__ void row_{number}({parameters}) {{
          const int lane = blockIdx.x * blockDim.x + threadIdx.x;
          asm volatile("{row.ptx}" : {result} : {inputs});
        }}
        EXPORTED void run_{number}({parameters}) {{ row_{number}<<<{LANES // 256}, 256>>>({arguments}); }}
    """


@pytest.fixture(scope="module")
def library():
    """The kernels of all rows. Their source is kept in the cache under its hash, so that their build is found again."""
    kernels = [source_of(row, number) for number, row in enumerate(ROWS)]
    source = "\n".join(["#include <cstdint>", f'#include "{FOLDER}/self_test/exported.h"', *kernels])
    path = cache.cache_root() / f"instruction_rows-{hashlib.sha256(source.encode()).hexdigest()[:16]}.cu"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(source)
    (built,) = cache.provide([interpreter().link(NvccBuild("instruction_rows", (str(path),), (), architecture=89))])
    return ctypes.CDLL(str(built))


def operand_of(type_name, seed):
    """Returns a value for each lane. Half are random bits, and the others are at the type's edges or near one."""
    generator = torch.manual_seed(seed)
    dtype = DTYPES[type_name]
    if type_name == "count":
        return torch.randint(70, (LANES,), generator=generator, dtype=dtype)
    values = torch.randint(256, (LANES * dtype.itemsize,), generator=generator, dtype=torch.uint8).view(dtype)
    if dtype.is_floating_point:
        edges = torch.tensor([0.0, -0.0, 0.5, 1, -1.5, 2.5, 1e-40, 65520, 2**31, math.inf, -math.inf, math.nan])
        # These have 13 bits, so many are ties for TF32 and fp16, whose subnormal numbers they reach too.
        scales = 2.0 ** torch.randint(-36, 4, (LANES // 4,), generator=generator)
        values[-LANES // 4 :] = torch.randint(-8192, 8192, (LANES // 4,), generator=generator) * scales
    else:
        top = 1 << 8 * dtype.itemsize - 1
        edges = wrapped([0, 1, 2, -1, -2, top - 1, top, top + 1], type_name)
    choices = torch.randint(len(edges), (LANES // 4,), generator=generator).tolist()
    values[: LANES // 4] = torch.tensor([edges[index].item() for index in choices], dtype=dtype)
    return values


@pytest.mark.parametrize("number", range(len(ROWS)), ids=[row.ptx for row in ROWS])
def test_an_instruction_agrees_with_its_reference(number, library):
    row = ROWS[number]
    result = torch.zeros(LANES, dtype=DTYPES[row.types[0]])
    operands = [operand_of(name, seed) for seed, name in enumerate(row.types[1:])]
    getattr(library, f"run_{number}")(*map(interpreter().lend, (result, *operands)))
    interpreter().reset()
    expected = row.reference(*operands)
    if len(expected) == 2 * LANES:  # pairs of 16 bits
        result = result.view(expected.dtype)
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0, equal_nan=True)
