"""Which modules a config's rules name."""

import random
import re
from types import SimpleNamespace

import pytest
import torch

from moe_plugin.checkpoint.rules import module_names
from moe_plugin.checkpoint.rules.module_names import ModuleNames
from moe_plugin.checkpoint.rules.quantization import Quantization
from support.models.checkpoints import DIALECTS, _auto_round, _quark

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
        (r"re:model\.layers\.0\..*|model\.layers\.1\..*", EXPERT, True),
        (r"re:(model\.language_model\.layers\.[01])\..*", EXPERT, True),
        ("re:model.*experts", EXPERT, True),
        (r"re:.*\.language_model\.layers\.1\.", EXPERT, True),
        ("model.layers.[12].mlp.experts.?.gate_proj", EXPERT, True),
        ("name:model.layers.1.mlp.experts", EXPERT, True),
        ("name:model.layers.1.mlp", EXPERT, False),
        ("name:gate_proj", EXPERT, False),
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


@pytest.mark.parametrize("pattern", [r".*experts\.5\.", r".*\.1\d\.", r".*experts\..\."])
def test_a_layer_whose_experts_differ_is_served_in_16_bits(pattern):
    assert {dialect.format for dialect in of_experts({f"+:{pattern}": {"sym": False}}).values()} == {"bf16"}


@pytest.mark.parametrize(
    ("names", "format", "is_expanded"),
    [
        (["0.up_proj.qweight", "0.up_proj.scales", "5.up_proj.weight", "5.up_proj.bias"], "bf16", True),
        (["0.up_proj.weight", "0.up_proj.weight_scale"], "int4", False),
        (["gate_up_proj", "down_proj", "down_proj_bias"], "bf16", False),
        (["gate_up_proj", "gate_up_proj_scale_inv"], "int4", False),
    ],
)
def test_tensors_show_the_experts_that_a_quantizer_left_out_without_saying(names, format, is_expanded):
    stated = Quantization(GPTQ, torch.bfloat16)
    quantization = stated.given(f"model.language_model.layers.1.mlp.experts.{name}" for name in names)
    layers = [(f"model.layers.{layer}.mlp.experts", 8, ["up"]) for layer in (1, 11)]
    assert [quantization.of_experts(*layer)["up"].format for layer in layers] == [format, "int4"]
    assert quantization.expands_experts(*layers[0]) == is_expanded


PIECES = [
    "1",
    "12",
    "0",
    "3",
    r"\.",
    ".",
    ".*",
    r"\d",
    "1?",
    "2*",
    "1+",
    "[12]",
    "(1|3)",
    "(?:12)?",
    "1{0,2}",
    "|",
    "[a-z_.]+",
]


def test_filing_expressions_under_their_numbers_changes_no_match():
    rng = random.Random(0)
    names = [f"layers.{layer}.mlp.experts.{expert}.up_proj" for layer in (0, 1, 12, 21) for expert in (1, 3, 112, 130)]
    matches = 0
    for _ in range(300):
        texts = [".*" + "".join(rng.choices(PIECES, k=rng.randint(2, 5))).rstrip("|") for _ in range(4)]
        texts = [text.replace("|", "|.*") for text in texts]
        listed = ModuleNames(f"re:{text}" for text in texts)
        for name in names:
            first = next((place for place, text in enumerate(texts) if re.match(text, f"model.{name}")), None)
            assert listed.first_match(name) == first, (texts, name)
            matches += first is not None
    assert 1000 < matches < 4500


def test_a_module_is_tried_against_no_more_rules_when_there_are_more(monkeypatch):
    tried = []

    class Counting:
        def __init__(self, text):
            self._compiled = re.compile(text)

        def match(self, name):
            tried.append(name)
            return self._compiled.match(name)

    monkeypatch.setattr(module_names, "re", SimpleNamespace(**vars(re) | {"compile": Counting}))
    counts = []
    for layers in (4, 32):
        rules = [
            rf"re:model\.layers\.{layer}\.mlp\.experts\.{n}\.gate_proj" for layer in range(layers) for n in range(16)
        ]
        tried.clear()
        assert ModuleNames(rules).first_match(EXPERT) == 19
        counts.append(len(tried))
    assert counts[0] == counts[1] < 4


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


@pytest.mark.parametrize(
    ("first", "second", "format"),
    [
        (["Linear"], [r"re:.*experts.*"], "int4"),
        ([r"re:.*mlp\.experts\..*"], [r"re:.*layers\.1\.mlp\..*"], "int4"),
        ([r"re:.*experts.*"], [r"re:.*layers\.1\.mlp\..*"], "int8"),
        ([r"re:.*"], [EXPERT], "int4"),
        ([r"re:.*experts.*"], [r"re:.*experts.*"], "int4"),
        (["Linear", EXPERT], [r"re:.*"], "int8"),
        (["Linear"], ["gate_proj", "model.layers.1"], "int8"),
    ],
)
def test_overlapping_groups_are_read_as_compressed_tensors_reads_them(first, second, format):
    (eight,), (four,) = (DIALECTS[name][2]["config_groups"].values() for name in ("ct-int8", "ct-int4"))
    groups = {"a": eight | {"targets": first}, "b": four | {"targets": second}}
    groups["c"] = {"targets": ["re:.*self_attn$"], "weights": None}
    assert formats(DIALECTS["ct-int4"][2] | {"config_groups": groups}, EXPERT) == [format]


def test_auto_round_takes_a_name_first_and_then_searches_for_each_other_key_in_turn():
    extra = {"model.layers.1": {"bits": 8}, "up_proj|gate_proj": {"bits": 16}, EXPERT: {"bits": 4}}
    modules = [EXPERT, EXPERT.replace(".1.", ".12."), EXPERT.replace(".1.", ".2.")]
    assert formats(DIALECTS["auto-round"][2] | {"extra_config": extra}, *modules) == ["int4", "int8", "bf16"]


def test_quark_takes_a_name_before_a_glob():
    entries = {"*experts*": "quark-fp8", EXPERT: "quark-int8"}
    entries = {key: DIALECTS[name][2]["global_quant_config"] for key, name in entries.items()}
    assert formats(DIALECTS["quark-mxfp4"][2] | {"layer_quant_config": entries}, EXPERT) == ["int8"]


@pytest.mark.parametrize(
    ("dialect", "change"),
    [
        ("gptq", {"pack_dtype": "int16"}),
        ("awq", {"version": None, "format": "gemv"}),
        ("nvfp4", {"group_size": 32}),
        ("gptqmodel-fp8", {"format": "float8_e5m2"}),
    ],
)
def test_another_layout_under_a_known_name_is_refused(dialect, change):
    with pytest.raises(ValueError, match=f"{list(change)[-1]}=.* is none of those"):
        formats(DIALECTS[dialect][2] | change, EXPERT)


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
        ("gptq", {"rotation": "hadamard"}),
        ("ct-nvfp4", rotating("re:.*down_proj$")),
        ("ct-nvfp4", rotating(r"re:.*layers\.5\..*experts\.7\.down_proj$")),
        ("ct-nvfp4", rotating("Linear") | {"ignore": ["re:.*experts.*"]}),
    ],
)
def test_rotations_at_run_time_are_refused_by_name(dialect, change):
    with pytest.raises(ValueError, match="rotates each layer's inputs"):
        Quantization(DIALECTS[dialect][2] | change, torch.bfloat16).of_experts("layers.5.mlp.experts", 8, ["down"])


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
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, ("fp8", "weight_scale", 1, 0)),
        ({"quant_algo": "W8A16"}, ("int8", "weight_scale", 1, 0)),
        ({"quant_algo": "W4A16_MXFP4"}, ("mxfp4", "weight_scale", 1, 32)),
        ({"quant_algo": "fp8_pb_wo"}, ("fp8", "weight_scale_inv", 128, 128)),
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
