"""The interpreter of PTX itself: its control flow, its checks, and the tensor cores beside NVIDIA's own libraries."""

import ctypes
import os
import re

import pytest
import torch

from moe_plugin.jit import cache
from support.devices.interpreted_gpu import FOLDER, interpreter
from support.devices.nvcc_builds import NvccBuild
from support.tools import lacking

NUMBERS = list(range(1, 257))  # in the data that each of kernels.cu is given
THREADS = 64
INVALID_VALUE = 1
INVALID_CONFIGURATION = 9


def load(name, *flags):
    build = NvccBuild(f"self_test_{name}", (str(FOLDER / f"self_test/{name}.cu"),), flags, architecture=89)
    (path,) = cache.provide([interpreter().link(build)])
    return ctypes.CDLL(str(path))


@pytest.fixture(scope="module")
def kernels():
    return load("kernels")


@pytest.fixture(scope="module")
def with_cutlass():
    include = os.environ.get("CUTLASS_INCLUDE") or lacking("CUTLASS, which `scripts/test-cuda --exhaustive` brings,")
    return load("with_cutlass", f"-isystem={include}", "-DNDEBUG")


@pytest.fixture(autouse=True)
def _reset():
    yield
    interpreter().reset()


def data_after(kernel):
    data = torch.tensor(NUMBERS, dtype=torch.int32)
    kernel(interpreter().lend(data))
    return data.tolist()


def collatz_steps(number):
    if number == 1:
        return 0
    return 1 + collatz_steps(3 * number + 1 if number % 2 else number // 2)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("count_collatz_steps_of_neighbour", [collatz_steps(NUMBERS[thread ^ 1]) for thread in range(THREADS)]),
        ("reverse_through_async_copies", NUMBERS[::-1]),
        ("add_square_through_the_stack", [number + (number % 8) ** 2 for number in NUMBERS[:THREADS]]),
        ("vote_on_33_and_on_99", [10] * THREADS),
        ("take_turns", list(range(256, 256 + THREADS))),
        ("read_every_space", NUMBERS[:THREADS] + [256, -30, -20, -50] * 16),
        ("read_fresh_shared_memory", [-1] * THREADS),
    ],
)
def test_a_sound_kernel_runs(name, expected, kernels):
    assert data_after(getattr(kernels, name))[: len(expected)] == expected


def test_disorder_reverses_the_warps_and_fills_memory_with_noise(kernels):
    with interpreter().disordered():
        assert data_after(kernels.take_turns)[:THREADS] == [*range(288, 320), *range(256, 288)]
        assert len(set(data_after(kernels.read_fresh_shared_memory)[:THREADS])) == THREADS


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("write_beyond_an_allocation", "4 bytes at offset 1024 of an allocation of 1024"),
        ("write_beyond_shared_memory", "offset 256 of 256 bytes of shared memory"),
        ("write_beyond_the_stack", "offset 32 of a stack"),
        ("load_a_misaligned_vector", "misaligned: 16 bytes"),
        ("read_without_a_barrier", "race: another thread.* at ld"),
        ("overwrite_without_a_barrier", "race: another thread.* at st"),
        ("read_a_copy_too_soon", "race: a copy"),
        ("exit_before_a_copy_lands", "exits before its copies have landed"),
        ("shuffle_from_lanes_that_left", "a lane that takes no part"),
        ("vote_without_being_named", "without being named"),
        ("load_matrices_with_half_a_warp", "lanes of the warp have exited"),
        ("part_warps_between_barriers", "warps are at different barriers"),
        ("part_lanes_between_barriers", "lanes wait for each other"),
        ("divide_by_zero", "divided by zero"),
        pytest.param("loop_for_ever", "a loop does not end", marks=pytest.mark.exhaustive),
        ("use_an_unknown_instruction", "unsupported instruction.* at pmevent"),
        ("use_an_unknown_modifier", "unsupported modifier .max"),
    ],
)
def test_a_fault_is_named_with_its_line(name, fault, kernels):
    data_after(getattr(kernels, name))
    assert re.search(rf"{fault}.* \(\S+:\d+\) of {name}_kernel", interpreter().take_fault())


def test_memory_of_the_hosts_is_out_of_bounds_and_a_fault_stops_later_kernels(kernels):
    kernels.take_turns((ctypes.c_int32 * 256)())
    assert data_after(kernels.take_turns) == NUMBERS
    assert "out of bounds" in interpreter().take_fault()


@pytest.mark.parametrize(
    ("threads", "blocks_in_y", "shared_kib", "allowed_kib", "status"),
    [
        (128, 1, 99, 99, 0),
        (129, 1, 0, 0, INVALID_CONFIGURATION),
        (128, 0, 0, 0, INVALID_CONFIGURATION),
        (128, 65536, 0, 0, INVALID_CONFIGURATION),
        (128, 1, 65, 64, INVALID_CONFIGURATION),
        (128, 1, 0, 100, INVALID_VALUE),
    ],
)
def test_a_launch_is_held_to_the_limits_of_sm_89(threads, blocks_in_y, shared_kib, allowed_kib, status, kernels):
    assert kernels.launch(threads, blocks_in_y, shared_kib << 10, allowed_kib << 10) == status


def whole_numbers(shape, dtype, seed):
    """Returns random bytes as that type, so that every sum of their products is exact."""
    least = 0 if dtype == torch.uint8 else -128
    return torch.randint(least, least + 256, shape, generator=torch.manual_seed(seed)).to(dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "a_type", "b_type", "sizes"),
    [
        ("mma_s8_k16", torch.int8, torch.int8, (16, 8, 16)),
        ("mma_u8_k16", torch.uint8, torch.int8, (16, 8, 16)),
        ("mma_s8_k32", torch.int8, torch.int8, (16, 8, 32)),
        ("mma_u8_k32", torch.uint8, torch.int8, (16, 8, 32)),
        ("mma_bf16", torch.bfloat16, torch.bfloat16, (16, 8, 16)),
        ("mma_tf32", torch.float32, torch.float32, (16, 8, 8)),
        ("gemm_bf16", torch.bfloat16, torch.bfloat16, (100, 72, 400)),
        ("gemm_tf32", torch.float32, torch.float32, (100, 72, 400)),
    ],
)
def test_nvidias_own_products_are_exact(name, a_type, b_type, sizes, with_cutlass):
    rows, columns, depth = sizes
    a = whole_numbers((rows, depth), a_type, seed=0)
    b = whole_numbers((columns, depth), b_type, seed=1)
    c = torch.zeros(rows, columns, dtype=torch.float32 if a_type.is_floating_point else torch.int32)
    getattr(with_cutlass, name)(*map(interpreter().lend, (a, b, c)), *sizes)
    assert interpreter().take_fault() == ""
    assert torch.equal(c.double(), a.double() @ b.double().T)
