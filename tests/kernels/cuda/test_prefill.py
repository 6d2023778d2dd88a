"""The kernels for many tokens: their tiles and their passes."""

import dataclasses

import pytest
import torch

from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.cuda import workspace
from moe_plugin.backends.cuda.experts import CudaBuilder, CudaLayer
from moe_plugin.core.formats import FORMATS
from moe_plugin.tools.bench import workload
from support import formats
from support.oracle import TOLERANCE, random_layer, same_bits
from support.selection import shares
from support.selection.marks import exhaustive_except
from support.splits import split

USUAL_SCRATCH_BYTES = workspace.SCRATCH_BYTES
KERNEL = "MOE_PLUGIN_PREFILL_KERNEL"
COUNTS = (1, 33, 97, 128, 129, 0)  # of routes to each expert: every number of runs in a tile, and siblings
USUAL = ("int4", "fp8", "bf16", "q4_k")
CASES = exhaustive_except([case for case in formats.TABLE if shares.codec_of(case) in shares.ON_GPUS], *USUAL)


def uneven_batch(layer):
    x, _, weights = layer.batch(sum(COUNTS), top_k=1)
    ids = torch.arange(len(COUNTS)).repeat_interleave(torch.tensor(COUNTS))
    return x, ids[torch.randperm(len(ids), generator=torch.manual_seed(0)), None], weights


@pytest.mark.parametrize("case", CASES)
def test_large_and_uneven_groups_are_right_in_both_kernels(case, gpu, monkeypatch):
    precision = "precise" if list(formats.TABLE).index(case) % 2 else "fast"
    layer, outputs = random_layer(case, len(COUNTS), bias=True), []
    for kernel in ("pipelined", "plain"):
        monkeypatch.setenv(KERNEL, kernel)
        experts = layer.experts(device="cuda", precision=precision)
        assert experts._layer.is_pipelined == (kernel == "pipelined")
        assert layer.error(experts, *uneven_batch(layer)) < TOLERANCE[precision]
        outputs.append(experts(*uneven_batch(layer)))
    assert same_bits(*outputs) != layer.samples["up"].weight()._format.multiplies_floats


@pytest.mark.parametrize("held", [4, 2])
def test_ranges_of_columns_change_no_bit_and_count_each_route_once(held, gpu, monkeypatch):
    layer = random_layer(("int4", "fp8", "int4"), 4, width=1056, intermediate=32)
    batch = layer.batch(190, top_k=2)
    batch = (batch[0], *(torch.nn.functional.pad(each, (0, 8), value=-1) for each in batch[1:]))
    in_ranges = split(layer, range(held), float("inf"))
    monkeypatch.setattr(workspace, "SCRATCH_BYTES", 16 << 20)
    out = in_ranges(*batch)
    assert same_bits(out, split(layer, range(held), float("inf"))(*batch))
    assert in_ranges._layer.route_counts().by_expert.sum() == 380
    assert layer.error(lambda *_: out, *batch) < TOLERANCE["fast"]


@pytest.mark.parametrize(("model", "passes", "ranges"), [("qwen3-30b-a3b", 1, 4), ("kimi-k2", 2, 14)])
def test_a_long_prompt_reads_the_weights_once_or_twice(model, passes, ranges, gpu, emulator, monkeypatch):
    monkeypatch.setattr(workspace, "SCRATCH_BYTES", USUAL_SCRATCH_BYTES)
    monkeypatch.setattr(CudaLayer, "always_poisons", False)
    shape = dataclasses.replace(workload.SHAPES[model], experts=1)
    config = configure(workload.random_layer(FORMATS["int4"], shape, torch.manual_seed(0)), Options(threads=1))
    shared = workspace.Workspace(gpu, workspace.Sizes.of(config, Split.NONE), "auto")
    layer = CudaBuilder(gpu, config, Split.NONE, shared, True).build(config.allocate([]), config.allocate([0]), [0])
    emulator.is_hollow, before = True, emulator.kernels
    layer(torch.empty(4096, shape.width, dtype=torch.bfloat16), torch.zeros(4096, 8).int(), torch.ones(4096, 8))
    assert emulator.kernels - before == passes * (3 + 2 * ranges)  # sort, encode, gate and up; then down and its sum


def test_an_unknown_kernel_is_named(gpu, monkeypatch):
    monkeypatch.setenv(KERNEL, "old")
    with pytest.raises(ValueError, match=f"{KERNEL}: expected .*plain"):
        random_layer("int4").experts(device="cuda")
