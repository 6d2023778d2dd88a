"""Which modules a config's rules name."""

import pytest
import torch

from moe_plugin.checkpoint.module_names import ModuleNames
from moe_plugin.checkpoint.quantization import Quantization
from support.checkpoints import DIALECTS, _auto_round, _quark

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
        ("model.layers.1.moe", EXPERT, True),
        ("model.layers.1.moe*", "model.layers.1.moe.experts.3.gate_proj", True),
        ("model.layers.1.moe.gate_proj", EXPERT, True),
        ("model.language_model.layers.1.experts", "model.layers.1.moe.experts.3.gate_proj", True),
        ("model.layers.1.moe.down_proj", EXPERT, False),
        ("model.layers.1.moe.gate", EXPERT, False),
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
    layers = {"model.layers.1.mlp.experts": {"quant_algo": "NVFP4"}, "lm_head": {"quant_algo": "IQ2_XS"}}
    quantization = Quantization(
        {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}, torch.half
    )
    assert (quantization.of(EXPERT).format, quantization.of("model.norm").format) == ("nvfp4", "fp16")
    with pytest.raises(ValueError, match="modelopt with quant_algo=IQ2_XS, is none of those"):
        quantization.of("lm_head")


def formats(config, *modules):
    return [Quantization(config, torch.bfloat16).of(module).format for module in modules]


def test_auto_round_quantizes_only_its_blocks_and_has_names_and_expressions_for_exceptions():
    extra = {
        "model.layers.1.mlp.experts.3.down_proj": {"bits": 8},
        r".*\.2\.mlp.*": {"bits": 16},
        "q_proj$": {"bits": 8},
    }
    config = DIALECTS["auto-round"][2] | {"block_name_to_quantize": "model.layers", "extra_config": extra}
    modules = (EXPERT, EXPERT.replace("gate", "down"), EXPERT.replace(".1.", ".2."), "model.layers.0.self_attn.q_proj")
    assert formats(config, *modules, f"mtp.{EXPERT[6:]}") == ["int4", "int8", "bf16", "int8", "bf16"]


def test_quark_has_exclusions_and_rules_for_single_modules():
    attention = {"*self_attn*": DIALECTS["quark-fp8"][2]["global_quant_config"]}
    config = DIALECTS["quark-mxfp4"][2] | {"layer_quant_config": attention, "exclude": ["model.layers.0.*"]}
    assert formats(config, EXPERT, "model.layers.1.self_attn.o_proj", "model.layers.0.mlp.up_proj") == [
        "mxfp4",
        "fp8",
        "bf16",
    ]


def test_a_group_that_names_its_modules_wins_over_one_for_every_linear():
    (general,), (own,) = (DIALECTS[name][2]["config_groups"].values() for name in ("ct-int8", "ct-int4"))
    config = DIALECTS["ct-int4"][2] | {"config_groups": {"a": general | {"targets": ["Linear"]}, "b": own}}
    assert formats(config, EXPERT, "model.layers.1.self_attn.o_proj") == ["int4", "int8"]


@pytest.mark.parametrize(
    ("dialect", "change", "expands"),
    [
        *(
            (name, {}, False)
            for name in ("bf16", "gptq", "awq", "fp8", "mxfp8", "auto-round", "quark-fp8", "ct-int4-g16")
        ),
        *((name, {}, True) for name in ("gptq-zero", "gptq-g256", "awq-int8", "auto-round-zero", "quark-mxfp4")),
        ("gptq", {"dynamic": {r"+:.*\.experts\..*": {"sym": False}}}, False),
        ("auto-round-zero", {"block_name_to_quantize": ["model.language_model.layers"]}, True),
    ],
)
def test_dense_weights_are_expanded_only_for_schemes_that_an_engine_lacks(dialect, change, expands):
    assert Quantization(DIALECTS[dialect][2] | change, torch.bfloat16).expands_dense_weights == expands


def rotating(target):
    steps = [{"targets": [target], "location": "input"}, {"targets": ["Linear"], "location": "weight_input"}]
    return {"transform_config": {"config_groups": {"R4": {"apply": steps}}}}


@pytest.mark.parametrize(
    ("dialect", "change"),
    [
        ("quark-mxfp4", {"algo_config": [{"name": "rotation", "online_r1_rotation": True}]}),
        ("auto-round-mxfp4", {"rotation_config": {"block_size": 32}}),
        ("ct-nvfp4", rotating("re:.*down_proj$")),
    ],
)
def test_rotations_at_run_time_are_refused_by_name(dialect, change):
    with pytest.raises(ValueError, match="rotates each layer's inputs"):
        formats(DIALECTS[dialect][2] | change, EXPERT)


def test_a_rotation_of_other_modules_is_the_engines_business():
    assert formats(DIALECTS["ct-nvfp4"][2] | rotating("re:.*o_proj$"), EXPERT) == ["nvfp4"]


@pytest.mark.parametrize(
    ("config", "like"),
    [
        (_auto_round("auto_round:fp8", 8, [128, 128], kind="fp"), ("fp8", "weight_scale_inv", 128, 128)),
        (_auto_round("auto_round:llm_compressor", 8, 32, kind="mx_fp"), ("mxfp8", "weight_scale", 1, 32)),
        (_auto_round("auto_round:llm_compressor", 4, 16, kind="nv_fp"), ("nvfp4", "weight_scale", 1, 16)),
        (_quark(("fp8_e4m3", "per_block", {"block_size": [128, 128]})), ("fp8", "weight_scale", 128, 128)),
        (_quark(("fp8_e4m3", "per_tensor", {})), ("fp8", "weight_scale", 0, 0)),
        ({"quant_algo": "FP8_PB_WO"}, ("fp8", "weight_scale_inv", 128, 128)),
        ({"quant_algo": "FP8_BLOCK_SCALES"}, ("fp8", "weight_scale_inv", 128, 128)),
        (
            {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4", "moe_quant_format": "nvfp4-pack-quantized"},
            ("nvfp4", "weight_global_scale", 0, 0),
        ),
    ],
)
def test_a_config_that_describes_another_quantizers_tensors_gets_their_dialect(config, like):
    dialect, suffix = Quantization(config, torch.bfloat16).of(EXPERT), like[1]
    assert (dialect.format, suffix, dialect.tensors[suffix].rows, dialect.tensors[suffix].columns) == like
