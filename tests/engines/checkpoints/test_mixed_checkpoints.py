"""Checkpoints whose matrices are not all stored alike, against transformers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from support.engines import engine, rehearsals
from support.engines.engine import ENGINE
from support.engines.rehearsals import MTP_FLAGS
from support.models import checkpoints, tiny_models
from support.models.drafts import as_a_draft
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.processes import EngineError
from support.selection.marks import exhaustive_row


def config_of(dialect, **changes):
    return checkpoints.DIALECTS[dialect][2] | changes


def group_of(dialect, *targets):
    config = config_of(dialect)
    return config["config_groups"]["group_0"] | {"targets": list(targets), "format": config["format"]}


def formats_if_it_agrees(model, **options):
    result = engine.run(model.folder, PROMPT, **options)
    assert disagreement(result.logprobs, model.logprobs) <= AGREEMENT
    return result.reports[0].partition("format ")[2].partition(", kernel")[0]


GPTQ_RULES = {"-:.*(self_attn|lm_head|mlp.gate$)": {}, r"-:model\.layers\.0\..*": {}}
GPTQ_RULES |= {r"+:.*\.gate_proj": {"bits": 8}, r"+:.*\.down_proj": {"group_size": 16}}
BY_PROJECTION = {
    "gptq": (
        {r"layers\.1.*gate_proj": "gptq-int8", r"layers\.1.*up_proj": "gptq", r"layers\.1.*down_proj": "gptq-g16"},
        config_of("gptq", dynamic=GPTQ_RULES),
        "bf16, int8, int4",
    ),
    "compressed-tensors": (
        {"gate_proj": "ct-nvfp4", "up_proj": "ct-fp8-channel", "down_proj": "ct-int4"},
        config_of(
            "ct-int4",
            format="mixed-precision",
            ignore=["lm_head", "re:.*self_attn.*", "re:.*mlp.gate$"],
            config_groups={
                "a": group_of("ct-nvfp4", "re:.*gate_proj"),
                "b": group_of("ct-fp8-channel", "re:.*up_proj"),
                "c": group_of("ct-int4", "re:.*down_proj"),
            },
        ),
        "nvfp4, fp8, int4",
    ),
}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        exhaustive_row("gptq", {"tp": 2}),
        exhaustive_row("compressed-tensors", {"ep": 2}, except_on="sglang"),
        *(pytest.param(name, {}, marks=pytest.mark.exhaustive) for name in BY_PROJECTION),
    ],
    ids=str,
)
def test_precision_and_groups_may_differ_by_layer_and_by_projection(name, ranks, tmp_path):
    dialects, config, formats = BY_PROJECTION[name]
    assert formats_if_it_agrees(tiny_models.build_mixed(tmp_path, "qwen3", dialects, config), **ranks) == formats


def quantized_throughout(folder, dialect):
    ignored = {"gptq": "ignore", "awq": "modules_to_not_convert", "quark": "exclude"}
    config = config_of(dialect)
    config[ignored.get(config["quant_method"], "ignore")] = ["lm_head"]
    return tiny_models.build_mixed(folder, "qwen3", {r"_proj\.weight": dialect}, config)


@pytest.mark.parametrize(
    ("dialect", "ranks"),
    [
        exhaustive_row("gptq-zero", {"tp": 2}),
        exhaustive_row("quark-mxfp4", {}, except_on="sglang"),
        *(
            pytest.param(each, {}, marks=pytest.mark.exhaustive)
            for each in (
                "awq-int8",
                "gptq-g16",
                "quark-int8",
                "auto-round-zero",
                "modelopt-fp8-blocks",
                "gptqmodel-fp8",
            )
        ),
    ],
    ids=str,
)
def test_dense_weights_that_the_engine_has_no_kernel_for_are_expanded(dialect, ranks, tmp_path):
    model = quantized_throughout(tmp_path, dialect)
    assert formats_if_it_agrees(model, **ranks) == checkpoints.DIALECTS[dialect][0]
    assert rehearsals.packed_on_cuda(model.folder, "bfloat16")


@pytest.mark.exhaustive
def test_a_dense_weight_that_lacks_a_tensor_is_named(tmp_path):
    name = "model.layers.1.self_attn.o_proj.qzeros"
    whole = quantized_throughout(tmp_path / "whole", "gptq-zero").folder
    folder = tiny_models.rewritten(whole, tmp_path / "m", lambda all: {k: all[k] for k in all.keys() - {name}})
    with pytest.raises(EngineError, match=r"has only qweight, scales for model.layers.1.self_attn.o_proj"):
        engine.run(folder, PROMPT)


def with_a_stale_shard(folder):
    """Splits a checkpoint. The shard that is read last also has zeros for some tensors of the first."""
    tensors = load_file(folder / "model.safetensors")
    last = {name: tensors.pop(name) for name in list(tensors) if ".experts.7." in name}
    stale = {
        name: torch.zeros_like(tensor) for name, tensor in tensors.items() if re.search(r"experts\.2\.|o_proj", name)
    }
    files = dict.fromkeys(tensors, "a.safetensors") | dict.fromkeys(last, "b.safetensors")
    save_file(tensors, folder / "a.safetensors")
    save_file(last | stale, folder / "b.safetensors")
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


@pytest.mark.parametrize(
    ("dialect", "ranks"),
    [
        ("gptq", {}),
        *(
            pytest.param(*row, marks=pytest.mark.exhaustive)
            for row in [("fp8", {"tp": 2}), ("awq", {}), ("nvfp4", {"ep": 2})]
        ),
    ],
    ids=str,
)
def test_an_expert_left_in_16_bits_is_served_and_stale_copies_are_passed_over(dialect, ranks, tmp_path):
    """The config says nothing of expert 5 of layer 1."""
    config = json.loads((tiny_models.build(tmp_path / "alike", "qwen3", dialect).folder / "config.json").read_text())
    dialects = {r"layers\.1\.mlp\.experts\.5\.": "bf16", r"\.experts\.": dialect}
    model = tiny_models.build_mixed(tmp_path / "m", "qwen3", dialects, config["quantization_config"])
    with_a_stale_shard(model.folder)
    dtype, plain = ("float16", "fp16") if (ENGINE, dialect) == ("sglang", "awq") else ("bfloat16", "bf16")
    assert formats_if_it_agrees(model, dtype=dtype, **ranks) == f"{checkpoints.DIALECTS[dialect][0]}, {plain}"


LAST, QWEN_LAYERS = 3, ["linear_attention", "full_attention"] * 2


def in_fp8(source, folder, others=()):
    """Its config excludes whatever is in bf16."""
    tensors = load_file(source / "model.safetensors")
    plain = [name.removesuffix(".weight") for name, each in tensors.items() if each.dtype == torch.bfloat16]
    plain += [name.partition(".0.up_proj")[0] for name in plain if name.endswith(".experts.0.up_proj")]
    plain += [f"model.layers.{index}.linear_attn.in_proj_{name}" for index in (0, 2) for name in ("qkv", "z", "b", "a")]
    plain += ["in_proj_ba", "in_proj_qkvz", "out_proj", "self_attn", "shared_expert"] * (ENGINE == "sglang")
    config = config_of("fp8", modules_to_not_convert=plain)
    return tiny_models.reconfigured(source, folder, quantization_config=config, **dict(others))


@pytest.mark.parametrize(
    ("family", "draft"),
    [
        exhaustive_row("glm", "fp8"),
        exhaustive_row("qwen3-next", "bf16"),
        *(pytest.param(*row, marks=pytest.mark.exhaustive) for row in [("qwen3-next", "fp8"), ("qwen3.5", "bf16")]),
    ],
)
def test_a_layer_that_predicts_further_tokens_packs_what_it_would_as_the_models_last(family, draft, tmp_path):
    """The engine's CUDA mode loads it."""

    def layers(count):
        return {"num_hidden_layers": count} | ({} if family == "glm" else {"layer_types": QWEN_LAYERS[:count]})

    dialects = {rf"layers\.{LAST}\..*\.experts\.": draft, r"\.experts\.": "fp8"}
    whole = tiny_models.build_mixed(tmp_path / "built", family, dialects, None, **layers(LAST + 1)).folder
    renamed = tiny_models.rewritten(whole, tmp_path / "renamed", lambda tensors: as_a_draft(tensors, family, LAST))
    sizes = layers(LAST) | {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    expected = rehearsals.packed_on_cuda(in_fp8(whole, tmp_path / "whole"), "bfloat16")
    assert rehearsals.packed_on_cuda(in_fp8(renamed, tmp_path / "draft", sizes), "bfloat16", MTP_FLAGS) == expected
    assert len(set(expected)) == len(expected) >= LAST
