"""Which modules a config's rules name."""

import pytest
import torch

from moe_plugin.checkpoint.module_names import ModuleNames
from moe_plugin.checkpoint.quantization import Quantization

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
EXPERT = "model.layers.1.mlp.experts.3.gate_proj"


@pytest.mark.parametrize(
    ("pattern", "module", "matches"),
    [
        ("experts", EXPERT, True),
        ("model.layers.1.", EXPERT, True),
        ("model.language_model.layers.1.mlp*", f"language_model.{EXPERT}", True),
        ("model.layers.1.block_sparse_moe.experts.3.w1", EXPERT, True),
        ("model.layers.1.mlp.experts.gate_up_proj", EXPERT, True),
        ("model.layers.*.mlp.experts", EXPERT, True),
        (r"re:model\.language_model\.layers\.1\..*", EXPERT, True),
        (r"re:.*\.layers\.1\..*", EXPERT.removeprefix("model."), True),
        ("mtp*", "mtp.layers.1.mlp.experts.3.gate_proj", True),
        ("gate", EXPERT, False),
        ("*.gate", EXPERT, False),
        ("model.layers.1.mlp.gate", EXPERT, False),
        ("model.layers.1.", "model.layers.11.mlp.experts.3.gate_proj", False),
        ("model.layers.1.", "mtp.layers.1.mlp.experts.3.gate_proj", False),
        ("model.language_model.layers.1.mlp*", "model.layers.1.moe.experts.3.gate_proj", False),
        (r"re:.*mlp\.(gate|up|down)_proj.*", EXPERT, False),
        ("re:.*mlp.*", "model.layers.1.block_sparse_moe.experts.3.w1", False),
    ],
)
def test_a_pattern_names_the_modules_that_its_writer_meant(pattern, module, matches):
    assert (module in ModuleNames([pattern])) == matches


def of_experts(rules, layer=1):
    quantization = Quantization(GPTQ | {"dynamic": rules}, torch.bfloat16)
    return quantization.of_experts(f"model.layers.{layer}.mlp.experts", 16, ("gate", "up", "down"))


def test_rules_may_differ_by_layer_and_for_the_down_projection():
    rules = {r"+:model\.layers\.1\..*down_proj": {"bits": 8}, r"-:model\.layers\.2\..*": {}}
    formats = [[each.format for each in of_experts(rules, layer).values()] for layer in range(3)]
    assert formats == [["int4"] * 3, ["int4", "int4", "int8"], ["bf16"] * 3]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        (r".*experts\.5\.", "one layer's experts unalike"),
        (r".*\.1\d\.", "experts unalike"),
        (".*up_proj", "gate and up"),
    ],
)
def test_a_rule_for_a_part_of_what_is_loaded_as_one_is_refused(pattern, message):
    with pytest.raises(ValueError, match=message):
        of_experts({f"+:{pattern}": {"sym": False}})


def test_modelopt_may_have_redone_only_the_experts_of_an_fp8_checkpoint():
    config = {"quant_method": "fp8", "moe_quant_algo": "NVFP4", "ignore": ["*.ffn.shared_experts.*"]}
    quantization = Quantization(config, torch.bfloat16, "deepseek_v4")
    assert [quantization.of(name).format for name in (EXPERT, "layers.1.mlp.shared_experts.w1")] == ["nvfp4", "fp8"]


def test_an_unknown_scheme_matters_only_to_the_modules_that_have_it():
    layers = {"model.layers.1.mlp.experts": {"quant_algo": "NVFP4"}, "lm_head": {"quant_algo": "MXFP8"}}
    quantization = Quantization(
        {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}, torch.half
    )
    assert (quantization.of(EXPERT).format, quantization.of("model.norm").format) == ("nvfp4", "fp16")
    with pytest.raises(ValueError, match="modelopt with quant_algo=MXFP8, is none of those"):
        quantization.of("lm_head")
