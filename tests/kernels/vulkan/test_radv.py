"""What AMD's driver, RADV, needs of the shaders. It can compile for a card that is absent, but not run anything."""

import pytest

from moe_plugin.backends.vulkan import libraries
from moe_plugin.core.formats import FORMATS
from moe_plugin.jit import cache
from support.devices.vulkan import with_edit
from support.tools import ROOT, run

# From the SPIR-V specification.
HEADER_WORDS = 5
OP_VARIABLE = 59
OP_CONSTANTS = (43, 50, 52)  # OpConstant, OpSpecConstant and OpSpecConstantOp
OP_ACCESS_CHAINS = (65, 66)  # OpAccessChain and OpInBoundsAccessChain
PUSH_CONSTANT = 9  # a storage class

OLDER_FAMILIES = [pytest.param(name, marks=pytest.mark.exhaustive) for name in ("polaris10", "vega10", "navi10")]


@pytest.fixture(scope="module")
def shaders():
    """The file of every shader, by name."""
    codecs = [codec for format in FORMATS.values() if libraries.has_shader(format) for codec in format.codecs]
    wanted = [*libraries.STAGES.values(), *map(libraries.codec_shader, codecs)]
    return {shader.name: path for shader, path in zip(wanted, cache.provide(wanted), strict=True)}


@pytest.fixture(scope="module")
def compile_shaders(tmp_path_factory):
    program = tmp_path_factory.mktemp("radv") / "compile_shaders"
    source = ROOT / "tests/native/vulkan/compile_shaders.cpp"
    run("g++", "-std=c++20", f"-I{cache.SOURCE_ROOT}", source, "-o", program, "-lvulkan")
    return program


def instructions_in(path):
    """Yields the opcode and the operands of each instruction in a file of SPIR-V."""
    words = memoryview(path.read_bytes()).cast("I").tolist()
    start = HEADER_WORDS
    while start < len(words):
        length, opcode = divmod(words[start], 1 << 16)
        yield opcode, words[start + 1 : start + length]
        start += length


def indexes_push_constants_by_a_variable(path):
    """Whether any index into the push constants is computed, and so might differ between threads."""
    constants = set()
    pointers = set()
    for opcode, operands in instructions_in(path):
        if opcode in OP_CONSTANTS:
            constants.add(operands[1])
        elif opcode == OP_VARIABLE and operands[2] == PUSH_CONSTANT:
            pointers.add(operands[1])
        elif opcode in OP_ACCESS_CHAINS and operands[2] in pointers:
            if not constants.issuperset(operands[3:]):
                return True
            pointers.add(operands[1])
    return False


def test_no_shader_indexes_push_constants_by_thread(shaders):
    """RADV would give every lane of a wave the element that the first lane asked for."""
    assert [name for name, path in shaders.items() if indexes_push_constants_by_a_variable(path)] == []


def test_push_constants_that_are_indexed_by_thread_are_found(monkeypatch, tmp_path):
    with_edit("block.glsl", "return words[index];", "return projection.codebook[index];", monkeypatch, tmp_path)
    (path,) = cache.provide([libraries.codec_shader(FORMATS["mxfp4"].codec)])
    assert indexes_push_constants_by_a_variable(path)


@pytest.mark.parametrize("family", ["navi21", *OLDER_FAMILIES])
def test_radv_compiles_every_shader_without_spills(family, shaders, compile_shaders):
    result = run(
        compile_shaders,
        *shaders.values(),
        RADV_FORCE_FAMILY=family,
        VK_LOADER_DRIVERS_SELECT="radeon*",
        VK_INSTANCE_LAYERS="",
        MESA_SHADER_CACHE_DISABLE="true",
    )
    device, *lines = result.stdout.splitlines()
    assert f"RADV {family.upper()}" in device
    rows = [line.split("\t") for line in lines]
    spills = {(path, routes): int(value) for path, routes, name, value in rows if name == "Spilled VGPRs"}
    assert len(spills) == 2 * len(shaders)
    assert [variant for variant, registers in spills.items() if registers] == []
