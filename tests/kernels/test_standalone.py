"""The C++ on its own: built for aarch64 and run under qemu, and built with sanitizers."""

import ctypes
import functools
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_plugin import Activation
from moe_plugin.backends.base import Options
from moe_plugin.backends.native import libraries
from moe_plugin.backends.packing.experts import describe, to_native
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.host.cores import Cores
from moe_plugin.host.tiers import TIERS, candidate_tiers
from moe_plugin.jit import cache
from support import formats
from support.devices.emulation import emulated, require_simde
from support.oracle import TOLERANCE, random_layer, relative_error
from support.selection.marks import exhaustive_except
from support.selection.shares import codec_of
from support.tools import ROOT, require, run

BEST = candidate_tiers()[0]
TWO_UNEVEN_NODES = Cores(((0,), (1,), (2,)), nodes=(0, 0, 1))  # as in driver.cpp
CROSS = ["aarch64-linux-gnu-g++", "-O2", "-static"]
ADDRESS = ["g++", "-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# The compiler with its flags, the tier, and what to run the program with.
TARGETS = {
    "aarch64": (CROSS, TIERS["portable"], ["qemu-aarch64", "-cpu", "cortex-a53"]),
    "neon_dot": (CROSS, TIERS["neon_dot"], ["qemu-aarch64", "-cpu", "neoverse-n1"]),
    "address": (ADDRESS, BEST, []),
    "address-amx": (ADDRESS, emulated(TIERS["amx"]), []),
    # Older runtimes of the thread sanitizer cannot cope with the kernel's address randomization.
    "thread": (["g++", "-O1", "-fsanitize=thread"], BEST, ["setarch", "-R"]),
}
# The formats that each target builds by default, and those that --exhaustive adds.
CASES = {
    "aarch64": ([], ["fp16", "int8", "nvfp4"]),
    "neon_dot": (["bf16", "int8", "q4_k"], ["fp16", "fp8", "int4", "nvfp4", "iq2_xxs"]),
    "address": (["fp8", "iq2_xs"], ["nvfp4", "int4-g16-zero"]),
    "address-amx": ([], ["bf16", "nvfp4", "iq5_ks"]),
    "thread": (["int4"], []),
}


def tools(name):
    (program, *flags), _, launcher = TARGETS[name]
    warnings = ("-Wall", "-Wextra", "-Werror")
    compiler = [require(program), *cache.COMMON_FLAGS, *flags, *warnings, f"-I{cache.SOURCE_ROOT}"]
    return compiler, [*map(require, launcher[:1]), *launcher[1:]]


@pytest.fixture(scope="module")
def runtime(tmp_path_factory):
    """As one object file, for each compiler command."""

    @functools.cache
    def build(*compiler):
        folder = tmp_path_factory.mktemp("runtime")
        (folder / "all.cpp").write_text("".join(f'#include "{source}"\n' for source in libraries.RUNTIME_SOURCES))
        run(*compiler, "-c", folder / "all.cpp", "-o", folder / "all.o")
        return folder / "all.o"

    return build


@pytest.fixture(scope="module", params=exhaustive_except(TARGETS, "neon_dot", "address"))
def target(request, runtime, exhaustive, tmp_path_factory):
    compiler, launcher = tools(request.param)
    _, tier, _ = TARGETS[request.param]
    usual_cases, further_cases = CASES[request.param]
    cases = usual_cases + further_cases if exhaustive else usual_cases
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "address-amx":
        require_simde()

    def compile_one(name, source, *own_flags):
        run(*compiler, *own_flags, "-c", cache.SOURCE_ROOT / source, "-o", folder / f"{name}.o")
        return folder / f"{name}.o"

    def kernels(name, library, table):
        return (name, *library.sources, *library.flags[len(cache.COMMON_FLAGS) :], f"-Dmoe_kernels={table}")

    codecs = {case: codec_of(case) for case in cases}
    units = [kernels(case, libraries.codec_library(tier, codec), "codec_kernels") for case, codec in codecs.items()]
    units += [
        kernels("tier", libraries.tier_library(tier), "tier_kernels"),
        ("driver", ROOT / "tests/native/driver.cpp"),
    ]
    with ThreadPoolExecutor(4) as executor:
        objects = list(executor.map(lambda unit: compile_one(*unit), units))
    for case, own in zip(cases, objects, strict=False):
        run(*compiler, own, *objects[len(cases) :], runtime(*compiler), "-o", folder / case)
    return {case: [*launcher, folder / case] for case in cases}


@pytest.mark.parametrize("name", exhaustive_except(["address", "aarch64", "thread"], "thread"))
def test_the_pool_on_made_up_machines(name, runtime, tmp_path):
    compiler, launcher = tools(name)
    run(*compiler, ROOT / "tests/native/pool_checks.cpp", runtime(*compiler), "-o", tmp_path / "checks")
    assert run(*launcher, tmp_path / "checks").stderr == ""


def records(layer, batch, precision):
    weights = [sample.weight() for sample in layer.samples.values()]
    codebook = weights[0]._encoding.codec.codebook
    yield codebook() if codebook else None
    yield from (weights[0]._shape[0], *batch[1].shape, precision == "precise")
    config = describe(LayerDefinition(*weights, Activation("silu")), BEST, Options(cores=TWO_UNEVEN_NODES))
    native = to_native(config.allocate([]))
    yield from (bytes(native.layouts), ctypes.string_at(native.first_slice, 2 * ctypes.sizeof(native.first_slice[0])))
    for matrix in (weight._expert(expert) for expert in range(weights[0]._shape[0]) for weight in weights):
        yield from (matrix.data, matrix.scale, matrix.zero_point, matrix.global_scale)
    yield from batch


def encode(value):
    if isinstance(value, torch.Tensor):
        value = value.contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, int | float):
        value = struct.pack("f" if isinstance(value, float) else "i", value)
    return struct.pack("q", len(value or b"")) + (value or b"")


@pytest.mark.parametrize("tokens", [1, 19])
def test_the_driver_agrees_with_float64(target, tokens, precision):
    for case, command in target.items():
        unit = formats.unit(case)
        layer = random_layer(case, 3, -(-203 // unit) * unit, -(-77 // unit) * unit)
        x, ids, weights = layer.batch(tokens)
        ids[1::4] = -1
        message = b"".join(map(encode, records(layer, (x, ids, weights), precision)))
        result = subprocess.run(command, input=message, capture_output=True)
        assert (result.returncode, result.stderr.decode()) == (0, ""), case
        out = torch.frombuffer(bytearray(result.stdout), dtype=torch.float32).view(x.shape)
        assert relative_error(out, layer.expected(x, ids, weights)) <= TOLERANCE[precision], case
