"""One table of tiny checkpoints through each real engine, against transformers."""

import json
import re
import shutil

import numpy as np
import pytest

from moe_plugin.host.cores import default_threads
from support.engines import engine, rehearsals
from support.engines.engine import ENGINE
from support.models import checkpoints, tiny_models
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.processes import EngineError
from support.selection.marks import exhaustive_row

# Each dialect that is not here differs from one of these in little but what it reads.
COMMON = ["bf16", "ct-int4", "mxfp4", "gptq", "fp8", "awq", "quark-fp8", "modelopt-mxfp8"]
MODELS = [
    ("deepseek", "ct-int4"),
    ("gpt-oss", "mxfp4"),
    ("nemotron", "nvfp4"),
    exhaustive_row("llama4", "bf16"),
    exhaustive_row("deepseek", "fp8"),
    exhaustive_row("glm", "fp8", except_on="vllm"),
    exhaustive_row("mixtral", "bf16", except_on="sglang"),
    exhaustive_row("gpt-oss", "bf16"),
    exhaustive_row("nemotron", "bf16"),
    exhaustive_row("qwen3-next", "nvfp4", except_on="vllm"),
    exhaustive_row("qwen3.5", "fp8"),
    exhaustive_row("gemma4", "bf16", except_on="vllm"),
    exhaustive_row("minimax-m2", "fp8"),
    exhaustive_row("hunyuan", "bf16"),
    exhaustive_row("hunyuan3", "bf16"),
    exhaustive_row("qwen3", "bf16"),
    exhaustive_row("qwen3", "ct-int4"),
    exhaustive_row("qwen3", "mxfp4"),
    exhaustive_row("qwen3", "gptq", except_on="sglang"),
    exhaustive_row("qwen3", "fp8"),
    exhaustive_row("qwen3", "awq", except_on="sglang"),
    exhaustive_row("qwen3", "quark-fp8"),
    exhaustive_row("qwen3", "modelopt-mxfp8"),
]
# What the engine itself refuses, or cannot run on a CPU. test_blocks.py has those families.
BEYOND_THE_ENGINE = {
    "vllm": [],
    "sglang": [
        {"qwen3", "mxfp4"},
        {"llama4"},
        {"gpt-oss"},
        {"nemotron"},
        {"qwen3-next"},
        {"qwen3.5"},
        {"minimax-m2"},
        {"gemma4"},
        {"hunyuan"},
    ],
}[ENGINE]


def runnable(*rows):
    def is_beyond(values):
        return any(all(word in values for word in words) for words in BEYOND_THE_ENGINE)

    return [row for row in rows if not is_beyond(getattr(row, "values", row))]


def assert_agrees(model, format=None, **options):
    result = engine.run(model.folder, PROMPT, **options)
    assert disagreement(result.logprobs, model.logprobs) <= AGREEMENT
    assert format is None or {kernel.split("/")[0] for kernel in result.kernels} == {format}
    return result


@pytest.mark.parametrize(
    ("architecture", "dialect"),
    runnable(
        *MODELS,
        *(exhaustive_row("qwen3", dialect) for dialect in checkpoints.DIALECTS if dialect not in COMMON),
    ),
)
def test_logprobs_agree_and_cuda_mode_packs_the_same_bytes(architecture, dialect, tiny):
    dtype = "float16" if (ENGINE, dialect) == ("sglang", "awq") else "bfloat16"  # all that it allows on a CPU
    model = tiny(architecture, dialect)
    on_cpu = assert_agrees(model, checkpoints.DIALECTS[dialect][0], dtype=dtype)
    if ENGINE == "sglang" and dialect in ("mxfp8", "modelopt-mxfp8"):
        with pytest.raises(EngineError, match=r"does not load MXFP8 checkpoints on sm_89. Use vLLM"):
            rehearsals.packed_on_cuda(model.folder, dtype)
        if dialect not in COMMON:  # since starting for another architecture is slow
            assert rehearsals.packed_on_cuda(model.folder, dtype, architecture=100) == on_cpu.packed != []
    elif architecture != "hunyuan":  # which vLLM runs through transformers, beyond what a rehearsal can follow
        assert rehearsals.packed_on_cuda(model.folder, dtype) == on_cpu.packed != []


@pytest.mark.exhaustive
def test_one_changed_scale_changes_the_bytes_that_cuda_mode_packs(tiny, tmp_path):
    folder, name = tiny("qwen3", "ct-int4").folder, "model.layers.1.mlp.experts.7.down_proj.weight_scale"

    def change(tensors):
        tensors[name][-1, -1] *= 2
        return tensors

    changed = tiny_models.rewritten(folder, tmp_path / "m", change)
    before, after = (rehearsals.packed_on_cuda(each, "bfloat16") for each in (folder, changed))
    assert before[0] == after[0] and before[1] != after[1]


@pytest.mark.parametrize(
    ("architecture", "dialect"),
    runnable(
        exhaustive_row("qwen3", "bf16", except_on="vllm"),
        exhaustive_row("deepseek", "ct-int4", except_on="sglang"),
        *(pytest.param(each, "bf16", marks=pytest.mark.exhaustive) for each in ("gpt-oss", "mixtral", "nemotron")),
    ),
)
def test_zeroed_experts_disagree(architecture, dialect, tiny, tmp_path):
    model = tiny(architecture, dialect)
    zeroed = tiny_models.rewritten(model.folder, tmp_path / "zeroed", tiny_models.zero_experts)
    assert disagreement(engine.run(zeroed, PROMPT).logprobs, model.logprobs) > 5 * AGREEMENT


@pytest.mark.exhaustive
@pytest.mark.parametrize("factor", [1.0, 2.5**2])
def test_a_scaling_factor_applied_never_or_twice_disagrees(factor, tiny, tmp_path):
    model = tiny("deepseek", "ct-int4")
    folder = tiny_models.reconfigured(model.folder, tmp_path / "m", routed_scaling_factor=factor)
    assert disagreement(engine.run(folder, PROMPT).logprobs, model.logprobs) > 5 * AGREEMENT


@pytest.mark.parametrize(
    ("architecture", "dialect", "ranks", "share"),
    runnable(
        exhaustive_row("deepseek", "ct-int4", {"tp": 2}, "2 MoE layers of 8 experts.* 0.8 MiB", except_on="vllm"),
        exhaustive_row("deepseek", "fp8", {"ep": 2}, "2 MoE layers of 4 experts.* 1.5 MiB", except_on="sglang"),
        exhaustive_row(
            "gpt-oss", "mxfp4", {"tp": 2}, "2 MoE layers of 8 experts.* 0.8 MiB"
        ),  # which adds its bias once
        exhaustive_row("qwen3", "gptq", {"tp": 2}, "2 MoE layers of 8 experts.* 0.8 MiB"),
        exhaustive_row("qwen3", "bf16", {"pp": 2}, "1 MoE layers of 8 experts.* 3.0 MiB"),
    ),
    ids=lambda value: "" if "MiB" in value else str(value),
)
def test_each_of_two_ranks_holds_only_its_share(architecture, dialect, ranks, share, tiny):
    reports = assert_agrees(tiny(architecture, dialect), **ranks).reports
    threads = max(default_threads() - 1 if "pp" in ranks else default_threads() // 2, 1)
    assert len(reports) == 2 and all(re.search(share, line) and f" {threads} threads" in line for line in reports)


@pytest.mark.exhaustive
def test_a_share_that_would_cut_a_block_is_refused_with_the_sizes_that_work(tiny):
    with pytest.raises(EngineError, match=r"blocks of 128.* 384 among 2 ranks.* size of 1 or 3, or expert parallelism"):
        engine.run(tiny("qwen3", "gptq", moe_intermediate_size=384).folder, PROMPT, tp=2)


@pytest.mark.exhaustive(except_on="vllm")
def test_fp8_with_a_ragged_last_block(tiny):
    assert_agrees(tiny("qwen3", "fp8", moe_intermediate_size=352), "fp8")


@pytest.mark.exhaustive(except_on="sglang")
def test_gptq_with_a_short_last_group(tiny):
    assert_agrees(tiny("qwen3", "gptq", moe_intermediate_size=192), "int4")


@pytest.mark.exhaustive(except_on="sglang")
def test_a_gptq_rule_for_the_experts_alone_is_honoured_or_refused_by_name(tiny, tmp_path):
    def with_rule(model, **rule):
        config = json.loads((model.folder / "config.json").read_text())["quantization_config"] | {"sym": True}
        config["dynamic"][r"+:.*\.experts.*"] = rule
        folder = tiny_models.reconfigured(model.folder, tmp_path / str(*rule), quantization_config=config)
        return tiny_models.TinyModel(folder, model.logprobs)

    assert_agrees(with_rule(tiny("qwen3", "gptq-zero"), sym=False), "int4")
    with pytest.raises(EngineError, match="desc_act"):
        engine.run(with_rule(tiny("qwen3", "gptq"), desc_act=True).folder, PROMPT)


@pytest.mark.exhaustive(except_on="sglang")
def test_the_flags_reach_the_kernels_and_the_engine_may_compute_in_fp32(tiny):
    moe = {"quantize": "int8", "precision": "precise", "isa": "portable", "threads": 3}
    result = assert_agrees(tiny("qwen3"), moe=moe, dtype="float32")
    assert result.kernels == {"int8/portable/precise"} and " 3 threads" in result.reports[0]


@pytest.mark.parametrize(
    ("architecture", "dialect"),
    runnable(
        exhaustive_row("deepseek", "fp8", except_on="vllm"),
        exhaustive_row("qwen3", "nvfp4", except_on="sglang"),
        exhaustive_row("gpt-oss", "mxfp4"),
    ),
)
def test_dummy_weights_need_only_the_config(architecture, dialect, tiny, tmp_path):
    shutil.copy(tiny(architecture, dialect).folder / "config.json", tmp_path)
    result = engine.run(tmp_path, PROMPT, load_format="dummy")
    assert np.isfinite(result.logprobs).all() and f"format {checkpoints.DIALECTS[dialect][0]}," in result.reports[0]


@pytest.fixture(scope="module")
def with_gguf(tmp_path_factory):
    return tiny_models.build_with_gguf(
        tmp_path_factory.mktemp("gguf"), "qwen3", {"gate": "Q4_0", "up": "MXFP4", "down": "Q5_1"}
    )


@pytest.fixture
def gguf(with_gguf):
    return {"gguf": with_gguf.folder / "experts.gguf"}


@pytest.mark.parametrize(
    "ranks", [exhaustive_row({}), exhaustive_row({"tp": 2}), exhaustive_row({"ep": 2}, except_on="sglang")], ids=str
)
def test_experts_from_a_gguf_file(with_gguf, gguf, ranks):
    assert_agrees(with_gguf, "q4_0+gguf_mxfp4+q5_1", moe=gguf, **ranks)


def test_a_gguf_file_needs_no_experts_in_the_checkpoint(with_gguf, gguf, tmp_path):
    dense = tiny_models.rewritten(
        with_gguf.folder, tmp_path / "dense", lambda all: {k: t for k, t in all.items() if ".experts." not in k}
    )
    assert_agrees(tiny_models.TinyModel(dense, with_gguf.logprobs), moe=gguf)


@pytest.mark.exhaustive
def test_another_models_gguf_file_is_refused(with_gguf, gguf, tmp_path):
    name = "model.layers.1.self_attn.o_proj.weight"
    tuned = tiny_models.rewritten(with_gguf.folder, tmp_path / "tuned", lambda all: all | {name: 1.05 * all[name]})
    with pytest.raises(EngineError, match=rf"another model's file.* differs from {name} .* another fine-tune"):
        engine.run(tuned, PROMPT, gguf)


@pytest.mark.exhaustive
def test_a_gguf_file_of_another_shape_is_refused(gguf, tiny):
    with pytest.raises(EngineError, match=r"another model's file.* it has 2 layers, and the model 3"):
        engine.run(tiny("deepseek", "fp8").folder, PROMPT, gguf)


@pytest.mark.exhaustive(except_on="vllm")
def test_a_missing_scale_is_named(tiny, tmp_path):
    name = "model.layers.1.mlp.experts.0.up_proj.weight_scale"
    folder = tiny_models.rewritten(
        tiny("qwen3", "ct-int4").folder, tmp_path / "m", lambda all: {k: all[k] for k in all.keys() - {name}}
    )
    with pytest.raises(
        EngineError, match=r"lacks the up projection's weight_scale .* expert 0 of model.layers.1.mlp.experts"
    ):
        engine.run(folder, PROMPT)


@pytest.mark.exhaustive
def test_a_model_with_no_moe_layer_is_refused(tiny):
    with pytest.raises(EngineError, match=r"has no MoE layer .* drop --moe-placement"):
        engine.run(tiny("dense").folder, PROMPT)


@pytest.mark.exhaustive(except_on="sglang")
def test_experts_larger_than_the_ram_are_refused_before_loading(tiny, tmp_path):
    folder = tiny_models.reconfigured(tiny("qwen3").folder, tmp_path / "m", moe_intermediate_size=2**23)
    with pytest.raises(
        EngineError, match=r"the experts of 2 layers need .* GiB of RAM, but .* add --moe-quantize int4"
    ):
        engine.run(folder, PROMPT)


@pytest.mark.exhaustive(except_on="vllm")
def test_the_engines_own_quantizing_is_refused(tiny):
    with pytest.raises(EngineError, match=r"the format of model.layers.0.mlp.experts, .* is not supported"):
        engine.run(tiny("qwen3").folder, PROMPT, quantization={"vllm": "experts_int8", "sglang": "fp8"}[ENGINE])


@pytest.mark.exhaustive
def test_activation_ordered_gptq_is_refused_by_name(tiny, tmp_path):
    folder = tiny("qwen3", "gptq").folder
    config = json.loads((folder / "config.json").read_text())["quantization_config"] | {"desc_act": True}
    with pytest.raises(EngineError, match="desc_act"):
        engine.run(tiny_models.reconfigured(folder, tmp_path / "m", quantization_config=config), PROMPT)
