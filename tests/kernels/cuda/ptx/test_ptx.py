"""The PTX that nvcc emits for the product's kernels, run by the interpreter and held to float64."""

import dataclasses
import functools
import itertools
import os
import re
from unittest import mock

import pytest
import torch

from moe_plugin.core.formats import FORMATS
from moe_plugin.core.routes import RouteFilter
from moe_plugin.jit import cache
from moe_plugin.util.errors import PluginError
from support import formats
from support.devices.interpreted_gpu import InterpretedGpu, interpreter
from support.devices.nvcc_builds import ARCHITECTURES, RUNTIME_ARCHITECTURE, USUAL_CODECS, architectures_of
from support.garbage import collect_garbage
from support.oracle import TOLERANCE, random_dense, random_layer, relative_error, same_bits
from support.selection import shares

INSTRUCTIONS = "cuda/kernels/instructions.h"
# One format of each kind, whose codecs nvcc compiles for test_nvcc.py in any case. The precisions take turns.
_USUAL_CASES = [next(case for case in formats.TABLE if shares.codec_of(case) == codec) for codec in USUAL_CODECS]
USUAL = dict(zip(_USUAL_CASES, itertools.cycle(TOLERANCE)))
GRIDS = [name for name, format in FORMATS.items() if format.recoded_codec]


@dataclasses.dataclass(frozen=True)
class Kernel:
    symbol: str  # part of its name
    option: str  # of MOE_PLUGIN_PREFILL_KERNEL
    routes: tuple  # to each of three experts, with which a call takes this kernel


KERNELS = {
    "decode": Kernel("multiply_few", "pipelined", (1, 0, 2)),
    "small shape": Kernel("BlockShape<32,", "pipelined", (1, 33, 0)),
    "large shape": Kernel("BlockShape<128,", "pipelined", (1, 0, 130)),
    "plain": Kernel("multiply_many", "plain", (1, 33, 0)),
}
# The negative controls: a format, a kernel, and what to replace in instructions.h.
SWAPS = {
    "dp4a": ("int4", "decode", "%0, %1, %2, %0;", "%0, %2, %1, %0;"),
    "ldmatrix": ("int4", "small shape", "b16 {%0, %1, %2,", "b16 {%0, %2, %1,"),
    "prmt": ("mxfp4", "decode", "prmt.b32 %0, %1, %2,", "prmt.b32 %0, %2, %1,"),
    "mma": ("bf16", "plain", "tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6,", "tf32.f32 {%0, %1, %2, %3}, {%4, %6, %5,"),
}


@dataclasses.dataclass(frozen=True)
class Outcome:
    out: torch.Tensor
    error: float
    is_steady: bool  # it gave the same bits in disorder
    lines: set  # of source that ran


class UncheckedGpu(InterpretedGpu):
    """A GPU with no check at start, which would keep a faulty kernel from the tests' own comparison."""

    def _check_kernels(self, *_):
        pass


@pytest.fixture(autouse=True)
def _reset():
    yield
    collect_garbage()
    interpreter().reset()


def batch_for(layer, routes):
    x, _, weights = layer.batch(sum(routes), top_k=1)
    x[1::5] /= 8
    x[1::5, 7] = 16  # so large that its neighbours get a second term
    ids = torch.arange(len(routes)).repeat_interleave(torch.tensor(routes))
    return x, ids[torch.randperm(len(ids), generator=torch.manual_seed(0)), None], weights


def run_kernel(gpu, kernel, layer, **options):
    with gpu.installed(), mock.patch.dict(os.environ, MOE_PLUGIN_PREFILL_KERNEL=kernel.option):
        experts = layer.experts(device="cuda", **options)
        batch = batch_for(layer, kernel.routes)
        out = experts(*batch)
        with interpreter().disordered():
            is_steady = same_bits(experts(*batch), out)
    trace = interpreter().take_trace()
    assert any(kernel.symbol in name for name in trace)
    return Outcome(out, relative_error(out, layer.expected(*batch)), is_steady, set().union(*trace.values()))


def run_kernels(architecture, layer, **options):
    """Returns each kernel's outcome, by name."""
    gpu = UncheckedGpu(architecture)
    return {name: run_kernel(gpu, kernel, layer, **options) for name, kernel in KERNELS.items()}


def layer_of(case):
    """Returns a layer whose rows take more chunks than the pipelined kernel has stages."""
    return random_layer(case, 3, 512, 256, bias=True)


@functools.cache
def outcomes_of(case, precision, architecture):
    return run_kernels(architecture, layer_of(case), precision=precision)


def usual_architecture(case):
    return architectures_of(shares.codec_of(case))[-1]


def assert_right(outcomes, precision):
    assert {name: outcome.error for name, outcome in outcomes.items() if outcome.error > TOLERANCE[precision]} == {}
    assert [name for name, outcome in outcomes.items() if not outcome.is_steady] == []


def row(*values, is_usual):
    """Returns a test's parameters, which run only with --exhaustive unless they are usual."""
    return pytest.param(*values, marks=[] if is_usual else [pytest.mark.exhaustive])


@pytest.mark.parametrize(
    ("case", "precision"),
    [row(case, name, is_usual=USUAL.get(case) == name) for case in formats.TABLE for name in TOLERANCE],
)
def test_all_four_kernels_agree_with_float64(case, precision):
    for architecture in architectures_of(shares.codec_of(case)):
        assert_right(outcomes_of(case, precision, architecture), precision)


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", GRIDS)
def test_recoded_grids_agree_with_float64(case):
    layer = layer_of(case)
    recoded = {name: sample.weight()._recoded() for name, sample in layer.samples.items()}
    for architecture in architectures_of(FORMATS[case].recoded_codec):
        assert_right(run_kernels(architecture, layer, **recoded), "fast")
        dense = random_dense([case], [35], 512)
        assert_linear_is_right(architecture, dense, "fast", [dense.weights()[0]._recoded()])


@pytest.mark.exhaustive
@pytest.mark.parametrize(("case", "extras"), [("fp8", {}), ("nvfp4", {"scale_bytes": formats.FINITE_E4M3})])
def test_sm_89_converts_in_hardware_and_has_shorter_chunks_with_the_same_bits(case, extras):
    layer = layer_of(case)
    layer.samples["down"] = formats.sample(case, (3, 512, 256), **extras)
    on_sm_80 = run_kernels(80, layer)
    on_sm_89 = run_kernels(89, layer)
    assert_right(on_sm_89, "fast")
    assert [name for name in KERNELS if not same_bits(on_sm_80[name].out, on_sm_89[name].out)] == []


def test_ragged_sizes_stay_aligned_and_in_bounds():
    layer = random_layer("fp8-1x32", 3, 203, 77, bias=True)
    assert_right(run_kernels(usual_architecture("fp8-1x32"), layer), "fast")


def assert_linear_is_right(architecture, dense, precision, weights=None):
    """Runs the three kernels of linear layers, in order and in disorder, and then looks up rows in pinned RAM."""
    gpu = InterpretedGpu(architecture)
    weights = weights or dense.weights()
    layer = gpu.linear(weights, precision, most_tokens=40)
    for symbol, tokens in {"linear_few": 10, "linear_many": 35, "decode_rows": 41}.items():
        x = dense.inputs(tokens)
        x[1::5] /= 8
        x[1::5, 7] = 16
        out = layer(x)
        assert relative_error(out, dense.expected(x)) <= TOLERANCE[precision], symbol
        with interpreter().disordered():
            assert same_bits(layer(x), out), symbol
        assert any(symbol in name for name in interpreter().take_trace())
    embedding = gpu.linear(weights, in_ram=True)
    ids = torch.tensor([layer.outputs - 1, 0, 34, layer.outputs, -1])
    rows = embedding.rows(ids, torch.float32)
    assert relative_error(rows[:3], dense.matrix[ids[:3]]) <= 1e-6 and rows[3:].isnan().all()
    for dtype in (torch.bfloat16, torch.float16):
        assert same_bits(embedding.rows(ids[:3].int(), dtype), rows[:3].to(dtype))


@pytest.mark.parametrize(
    ("case", "precision"),
    [row(case, name, is_usual=USUAL.get(case) == name) for case in formats.TABLE for name in TOLERANCE],
)
def test_linear_layers_agree_with_float64(case, precision):
    dense = random_dense([case] * 2, [35, 20], 512, bias=True)
    for architecture in architectures_of(shares.codec_of(case)):
        assert_linear_is_right(architecture, dense, precision)


def test_a_ragged_linear_layer_stays_aligned_and_in_bounds():
    dense = random_dense(["fp8-1x32"], [35], 203, bias=True)
    assert_linear_is_right(usual_architecture("fp8-1x32"), dense, "fast")


def inline_instructions_left_out(cases):
    """Returns each `asm` statement of instructions.h that no kernel runs for these usual cases."""
    lines_run = set()
    for case in cases:
        for outcome in outcomes_of(case, USUAL[case], usual_architecture(case)).values():
            lines_run |= outcome.lines
    source = (cache.SOURCE_ROOT / INSTRUCTIONS).read_text()
    left_out = []
    for statement in re.finditer(r'\basm\b[^"]*"([^" ;]+).*?\);', source, re.DOTALL):
        first, last = (source.count("\n", 0, place) + 1 for place in statement.span())
        if lines_run.isdisjoint(f"instructions.h:{line}" for line in range(first, last + 1)):
            left_out.append(statement[1])
    return left_out


def test_the_usual_formats_run_every_inline_instruction():
    assert inline_instructions_left_out(USUAL) == []
    assert "cvt.rna.tf32.f32" in inline_instructions_left_out(["int4"])  # the negative control


@pytest.mark.parametrize(
    "architecture", [row(number, is_usual=number == RUNTIME_ARCHITECTURE) for number in ARCHITECTURES]
)
def test_a_split_layer_passes_the_check_at_start(architecture, monkeypatch):
    """That check runs the runtime's kernels and memory operations, with streaming, every dtype and a graph."""
    monkeypatch.setenv("MOE_PLUGIN_PREFILL_KERNEL", "pipelined")  # so that a failure is no mere step down
    monkeypatch.setenv("MOE_PLUGIN_HAND_OFF", "memory")
    layer = random_layer("int4")
    with InterpretedGpu(usual_architecture("int4"), architecture).installed():
        experts = layer.experts(device="cuda", device_experts=[1, 2])
        assert any("send_kernel" in name for name in interpreter().take_trace())
        assert layer.error(experts, *layer.batch(3, dtype=torch.bfloat16)) <= TOLERANCE["fast"]


def test_a_filter_drops_padding_and_maps_ids():
    layer = random_layer("int4")
    x, ids, weights = layer.batch(4)
    route_filter = RouteFilter(
        is_padding=torch.tensor([False, True, False, False]),
        real_rows=torch.tensor([3], dtype=torch.int32),
        expert_map=torch.tensor([3, -1, 0, 1], dtype=torch.int32),
    )
    mapped = route_filter.expert_map[ids]
    mapped[[1, 3]] = -1
    with UncheckedGpu(usual_architecture("int4")).installed():
        out = layer.experts(device="cuda")._layer(x, ids, weights, route_filter)
    assert relative_error(out, layer.expected(x, mapped, weights)) <= TOLERANCE["fast"]


def with_edit(case, old, new, monkeypatch, folder):
    """Returns a GPU whose codecs are compiled with an edited copy of instructions.h, outside the real cache."""
    source = (cache.SOURCE_ROOT / INSTRUCTIONS).read_text()
    assert source.count(old) == 1
    (folder / INSTRUCTIONS).parent.mkdir(parents=True)
    (folder / INSTRUCTIONS).write_text(source.replace(old, new))

    class FaultyGpu(UncheckedGpu):
        def build_of(self, library):
            build = super().build_of(library)
            return dataclasses.replace(build, flags=(f"-I{folder}", *build.flags)) if library.codec else build

    sound = UncheckedGpu(usual_architecture(case))
    with sound.installed():
        layer_of(case).experts(device="cuda")  # loads all that is not to be broken
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(folder / "cache"))
    return FaultyGpu(sound.compute_capability)


@pytest.mark.parametrize("instruction", [row(name, is_usual=name == "dp4a") for name in SWAPS])
def test_two_swapped_operands_are_noticed(instruction, monkeypatch, tmp_path):
    case, kernel, old, new = SWAPS[instruction]
    gpu = with_edit(case, old, new, monkeypatch, tmp_path)
    assert run_kernel(gpu, KERNELS[kernel], layer_of(case)).error > 5 * TOLERANCE["fast"]
    if kernel in ("decode", "plain"):  # whose instructions linear layers share
        dense = random_dense([case], [32], 256)
        assert dense.error(gpu.linear(dense.weights()), dense.inputs(2 if kernel == "decode" else 20)) > 0.1


@pytest.mark.exhaustive
def test_a_wait_for_too_few_copies_is_noticed(monkeypatch, tmp_path):
    gpu = with_edit("int4", '"n"(kLatest)', '"n"(kLatest + 1)', monkeypatch, tmp_path)
    with pytest.raises(PluginError, match=r"has not been waited for.* at ldmatrix\S+ \(instructions.h:\d+\)"):
        run_kernel(gpu, KERNELS["small shape"], layer_of("int4"))
    assert interpreter().take_fault()
