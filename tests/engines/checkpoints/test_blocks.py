"""Families whose attention an engine cannot run on a CPU. It builds and loads the model, and the MoE block is run."""

import dataclasses
import functools

import pytest

from support.engines import engine
from support.engines.engine import BLOCK_TOLERANCE, ENGINE
from support.models import tiny_blocks, tiny_models
from support.selection.marks import exhaustive_row

OWN_BLOCKS = {
    ("kimi-k3", "ct-mxfp4"): tiny_blocks.kimi_k3,
    ("deepseek-v4", "fp4"): tiny_blocks.deepseek_v4,
    ("minimax-m3", "mxfp8"): tiny_blocks.minimax_m3,
    ("deepseek-v4", "nvfp4"): functools.partial(tiny_blocks.deepseek_v4, is_nvfp4=True),
    ("qwen3.8", "bf16"): tiny_blocks.qwen3_8,
    ("step3.5", "fp8"): tiny_blocks.step3_5,
}


@pytest.fixture(scope="module")
def block_of(tmp_path_factory, tiny):
    @functools.cache
    def build(*row):
        return OWN_BLOCKS[row](tmp_path_factory.mktemp(row[0])) if row in OWN_BLOCKS else tiny(*row)

    return build


def error(family, model, **options):
    prepare = functools.partial(engine.offline.build_without_attention, family)
    return engine.block_error(model, prepare=prepare, **options)


ROWS = [
    exhaustive_row("kimi-k3", "ct-mxfp4", {}, except_on="vllm"),
    exhaustive_row("deepseek-v4", "fp4", {}, except_on="sglang"),
    exhaustive_row("minimax-m3", "mxfp8", {}),
    exhaustive_row("deepseek-v4", "nvfp4", {}),
    exhaustive_row("qwen3.8", "bf16", {}, except_on="vllm"),
    exhaustive_row("step3.5", "fp8", {}, except_on="sglang"),
    exhaustive_row("glm5", "fp8", {}),
    exhaustive_row("kimi-linear", "bf16", {}),
]
if ENGINE == "sglang":
    ROWS += [
        exhaustive_row("gpt-oss", "mxfp4", {}),
        ("gpt-oss", "mxfp4", {"tp": 2}),  # which adds its bias once
        exhaustive_row("gpt-oss", "mxfp4", {"ep": 2}),
        exhaustive_row("gpt-oss", "bf16", {}),
        exhaustive_row("nemotron", "bf16", {}),
        ("nemotron", "nvfp4", {}),
        exhaustive_row("qwen3-next", "nvfp4", {}),
        ("qwen3.5", "fp8", {}),
        exhaustive_row("gemma4", "bf16", {}),
        exhaustive_row("minimax-m2", "fp8", {}),
        exhaustive_row("hunyuan", "bf16", {}),
    ]


@pytest.mark.parametrize(("family", "dialect", "ranks"), ROWS, ids=str)
def test_the_block_agrees(family, dialect, ranks, block_of):
    assert error(family, block_of(family, dialect), **ranks) <= BLOCK_TOLERANCE


FAULTS = [
    exhaustive_row("kimi-k3", "ct-mxfp4", {"activation_situ_beta": 4.0}),
    exhaustive_row("deepseek-v4", "fp4", {"swiglu_limit": 100.0}, except_on="sglang"),
    exhaustive_row("kimi-k3", "ct-mxfp4", {"routed_scaling_factor": 1.0}),
    exhaustive_row("step3.5", "fp8", {"swiglu_limits": [0.0]}),
]
if ENGINE == "sglang":
    FAULTS += [
        exhaustive_row("gpt-oss", "mxfp4", {"swiglu_limit": 100.0}),
        exhaustive_row("nemotron", "bf16", {"routed_scaling_factor": 2.0}),
    ]
    # Each family's factor, left out and applied twice.
    FACTORS = [("glm5", "fp8", "routed", 2.5), ("kimi-linear", "bf16", "routed", 2.446)]
    FACTORS += [("minimax-m3", "mxfp8", "routed", 2.5), ("step3.5", "fp8", "moe_router", 2.5)]
    FAULTS += [
        exhaustive_row(family, dialect, {f"{key}_scaling_factor": wrong})
        for family, dialect, key, factor in FACTORS
        for wrong in (1.0, factor**2)
    ]


@pytest.mark.parametrize(("family", "dialect", "change"), FAULTS, ids=str)
def test_another_parameter_disagrees(family, dialect, change, block_of, tmp_path):
    model = block_of(family, dialect)
    folder = tiny_models.reconfigured(model.folder, tmp_path / "m", **change)
    assert error(family, dataclasses.replace(model, folder=folder)) > 3 * BLOCK_TOLERANCE
