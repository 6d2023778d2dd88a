"""What is particular to loading on vLLM: its hooks beside the user's own, and what its loaders expect of parameters."""

import json

import pytest
import torch

from support.engines import engine
from support.models import tiny_models
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.processes import EngineError


def assert_agrees(folder, model, moe=None, **options):
    result = engine.run(folder, PROMPT, moe, **options)
    assert disagreement(result.logprobs, model.logprobs) <= AGREEMENT
    return result


def test_a_users_own_worker_class_and_load_format_work_with_the_plugin(tiny):
    model = tiny("qwen3")
    result = assert_agrees(
        model.folder, model, worker_cls="support.engines.vllm_extensions.UsersWorker", load_format="users"
    )
    assert result.reports and "the user's worker has loaded" in result.log
    assert "the user's loader has read" in result.log and "will be overwritten" not in result.log


@pytest.mark.exhaustive
def test_a_gguf_file_replaces_experts_of_a_format_that_no_dialect_knows(tmp_path):
    model = tiny_models.build_with_gguf(tmp_path / "built", "qwen3", dict.fromkeys(("gate", "up", "down"), "Q8_0"))
    weights = {"num_bits": 2, "type": "int", "strategy": "group", "group_size": 32, "symmetric": True}
    group = {"targets": [r"re:.*\.experts\..*"], "weights": weights}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"group_0": group}}
    folder = tiny_models.reconfigured(model.folder, tmp_path / "m", quantization_config=config)
    assert_agrees(folder, model, {"gguf": folder / "experts.gguf"})


@pytest.mark.exhaustive
def test_awq_experts_that_only_the_headers_show_to_be_in_16_bits(tmp_path):
    config = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
    model = tiny_models.build_mixed(tmp_path, "qwen3", {r"layers\.1\..*\.experts\.": "awq"}, config)
    assert "format bf16, int4," in assert_agrees(model.folder, model).reports[0]


@pytest.mark.exhaustive
def test_ranks_divide_fp8_blocks_that_their_shares_would_cut(tiny):
    model = tiny("qwen3", "fp8", moe_intermediate_size=704)
    assert_agrees(model.folder, model, tp=2)


def as_qwen3_vl(tensors):
    """Its checkpoints stack a layer's experts, with gate and up joined, and transpose both weights and scales."""
    result = {
        name.replace("model.", "model.language_model."): t for name, t in tensors.items() if ".experts." not in name
    }
    for layer in range(2):
        for suffix, ending in (("weight", ""), ("weight_scale_inv", "_scale_inv")):
            gate, up, down = (
                torch.stack(
                    [tensors[f"model.layers.{layer}.mlp.experts.{index}.{name}.{suffix}"] for index in range(8)]
                )
                for name in ("gate_proj", "up_proj", "down_proj")
            )
            experts = f"model.language_model.layers.{layer}.mlp.experts"
            result[f"{experts}.gate_up_proj{ending}"] = torch.cat([gate, up], dim=1).mT
            result[f"{experts}.down_proj{ending}"] = down.mT
    return result


@pytest.mark.exhaustive
def test_fp8_experts_that_are_stacked_and_transposed(tiny, tmp_path):
    model = tiny("qwen3", "fp8")
    folder = tiny_models.rewritten(model.folder, tmp_path / "m", as_qwen3_vl)
    text = json.loads((folder / "config.json").read_text())
    quantization = text.pop("quantization_config")
    excluded = quantization["modules_to_not_convert"]
    quantization["modules_to_not_convert"] = [name.replace("model.", "model.language_model.") for name in excluded]
    quantization["modules_to_not_convert"] += ["model.visual.merger.linear_fc1", "model.visual.merger.linear_fc2"]
    text["model_type"] = "qwen3_vl_moe_text"
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [12, 10, 10]}
    config = {"architectures": ["Qwen3VLMoeForConditionalGeneration"], "model_type": "qwen3_vl_moe"}
    config["vision_config"] = {"depth": 0, "deepstack_visual_indexes": []}
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(config | {"text_config": text, "quantization_config": quantization}))
    assert_agrees(folder, model, language_model_only=True)


@pytest.mark.exhaustive
def test_quantizing_a_quantized_checkpoints_experts_again_is_refused(tiny):
    with pytest.raises(EngineError, match=r"the format of model.layers.0.mlp.experts, .* is not supported"):
        engine.run(tiny("qwen3", "fp8").folder, PROMPT, quantization_config={"moe": "mxfp4"})


def test_an_activation_that_the_transformers_back_end_would_take_for_silu_is_refused(tiny, tmp_path):
    folder = tiny_models.reconfigured(tiny("hunyuan").folder, tmp_path / "m", hidden_act="gelu")
    with pytest.raises(EngineError, match=r"plain silu, through transformers, but the config has .*gelu"):
        engine.run(folder, tiny_models.PROMPT)
