"""Tiny checkpoints of every dialect through real vLLM, against transformers."""

import json

import pytest
import torch
from compressed_tensors.compressors import pack_to_int32
from vllm.model_executor.layers.quantization.utils import quant_utils

from support import checkpoints, tiny_models
from support.tiny_models import AGREEMENT, PROMPT, disagreement
from support.vllm_offline import EngineError, prompt_logprobs

# vLLM itself refuses asymmetric GPTQ.
QWEN_DIALECTS = [name for name in checkpoints.DIALECTS if name not in ("gptq-zero", "gptq-v2-zero")]
MODELS = [
    *(("qwen3", dialect) for dialect in QWEN_DIALECTS),
    ("deepseek", "fp8"),
    ("gpt-oss", "mxfp4"),
    ("gpt-oss", "bf16"),
    ("llama4", "bf16"),
    ("nemotron", "bf16"),
    ("nemotron", "nvfp4"),
]


def assert_agrees(model, format=None, **options):
    logprobs, kernels = prompt_logprobs(model.folder, PROMPT, **options)
    assert disagreement(logprobs, model.logprobs) <= AGREEMENT
    assert format is None or {kernel.split("/")[0] for kernel in kernels} == {format}


@pytest.mark.parametrize(("architecture", "dialect"), MODELS)
def test_logprobs_agree(architecture, dialect, tiny):
    assert_agrees(tiny(architecture, dialect), checkpoints.DIALECTS[dialect][0])


@pytest.mark.parametrize("architecture", ["qwen3", "gpt-oss", "nemotron"])
def test_zeroed_experts_disagree(architecture, tiny, tmp_path):
    model = tiny(architecture)
    logprobs, _ = prompt_logprobs(
        tiny_models.rewritten(model.folder, tmp_path / "zeroed", tiny_models.zero_experts), PROMPT
    )
    assert disagreement(logprobs, model.logprobs) > 5 * AGREEMENT


def test_gpt_oss_over_two_ranks_adds_its_bias_once(tiny):
    assert_agrees(tiny("gpt-oss", "mxfp4"), tensor_parallel_size=2)


def test_fp8_with_a_ragged_last_block(tiny):
    assert_agrees(tiny("qwen3", "fp8", moe_intermediate_size=352), "fp8")


def test_the_flags_reach_the_kernels_and_the_engine_may_compute_in_fp32(tiny):
    model, moe = tiny("qwen3"), {"quantize": "int8", "precision": "precise", "isa": "portable", "threads": 3}
    logprobs, kernels = prompt_logprobs(model.folder, PROMPT, moe, dtype="float32")
    assert kernels == {"int8/portable/precise"} and disagreement(logprobs, model.logprobs) <= AGREEMENT


@pytest.fixture(scope="module")
def with_gguf(tmp_path_factory):
    return tiny_models.build_with_gguf(
        tmp_path_factory.mktemp("gguf"), "qwen3", {"gate": "Q4_0", "up": "MXFP4", "down": "Q5_1"}
    )


def test_experts_from_a_gguf_file(with_gguf):
    assert_agrees(with_gguf, "q4_0+gguf_mxfp4+q5_1", moe={"gguf": str(with_gguf.folder / "experts.gguf")})


def test_a_gguf_file_needs_no_experts_in_the_checkpoint(with_gguf, tmp_path):
    dense = tiny_models.rewritten(
        with_gguf.folder, tmp_path / "dense", lambda all: {k: t for k, t in all.items() if ".experts." not in k}
    )
    assert_agrees(
        tiny_models.TinyModel(dense, with_gguf.logprobs), moe={"gguf": str(with_gguf.folder / "experts.gguf")}
    )


@pytest.mark.parametrize("expert_parallel", [False, True])
def test_a_gguf_file_over_two_ranks(with_gguf, expert_parallel):
    moe = {"gguf": str(with_gguf.folder / "experts.gguf")}
    assert_agrees(with_gguf, moe=moe, tensor_parallel_size=2, enable_expert_parallel=expert_parallel)


def test_another_models_gguf_file_is_refused(with_gguf, tiny, tmp_path):
    moe = {"gguf": str(with_gguf.folder / "experts.gguf")}
    with pytest.raises(EngineError, match=r"another model's file.* it has 2 layers, and the model 3"):
        prompt_logprobs(tiny("deepseek", "fp8").folder, PROMPT, moe)
    other = tiny_models.rewritten(
        with_gguf.folder, tmp_path / "other", lambda all: {k: t.flip(0) for k, t in all.items()}
    )
    with pytest.raises(EngineError, match=r"another model's file.* router"):
        prompt_logprobs(other, PROMPT, moe)


def test_a_missing_scale_is_named(tiny, tmp_path):
    name = "model.layers.1.mlp.experts.0.up_proj.weight_scale"
    folder = tiny_models.rewritten(
        tiny("qwen3", "ct-int4").folder, tmp_path / "m", lambda all: {k: all[k] for k in all.keys() - {name}}
    )
    with pytest.raises(
        EngineError, match=r"lacks the up projection's weight_scale .* expert 0 of model.layers.1.mlp.experts"
    ):
        prompt_logprobs(folder, PROMPT)


def test_a_model_with_no_moe_layer_is_refused(tiny):
    with pytest.raises(EngineError, match=r"has no MoE layer .* drop --moe-placement"):
        prompt_logprobs(tiny("dense").folder, PROMPT)


def test_experts_larger_than_the_ram_are_refused_before_loading(tiny):
    with pytest.raises(
        EngineError, match=r"the experts of 2 layers need .* GiB of RAM, but .* add --moe-quantize int4"
    ):
        prompt_logprobs(tiny("qwen3").folder, PROMPT, hf_overrides={"moe_intermediate_size": 2**23})


def test_an_unsupported_format_is_refused(tiny):
    with pytest.raises(EngineError, match=r"the format of model.layers.0.mlp.experts, .* is not supported"):
        prompt_logprobs(tiny("qwen3").folder, PROMPT, quantization="experts_int8")


def test_activation_ordered_gptq_is_refused_by_name(tiny):
    folder = tiny("qwen3", "gptq").folder
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    with pytest.raises(EngineError, match="desc_act"):
        prompt_logprobs(folder, PROMPT, hf_overrides={"quantization_config": config | {"desc_act": True}})


def test_the_test_checkpoints_are_packed_as_the_real_tools_pack():
    codes = torch.randint(16, (64, 32), generator=torch.Generator().manual_seed(0))
    assert torch.equal(checkpoints.pack(codes), pack_to_int32((codes - 8).to(torch.int8), 4))
    assert torch.equal(checkpoints.pack(codes.T).T, pack_to_int32((codes - 8).to(torch.int8), 4, packed_dim=0))
    assert torch.equal(checkpoints.pack(codes).T, quant_utils.gptq_pack(codes.T, 4, 32, 64))
    assert torch.equal(checkpoints.pack(codes.T, order=checkpoints.AWQ_ORDER), quant_utils.awq_pack(codes.T, 4, 32, 64))
