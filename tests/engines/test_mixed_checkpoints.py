"""Checkpoints whose matrices are not all stored alike, against transformers."""

import pytest
import torch
from safetensors.torch import load_file

from support import checkpoints, engine, rehearsals, tiny_models
from support.engine import ENGINE
from support.processes import EngineError
from support.tiny_models import AGREEMENT, PROMPT, disagreement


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
    engine.in_turns(("gptq", {"tp": 2}), ("compressed-tensors", {"ep": 2}), ("compressed-tensors", {}), ("gptq", {})),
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
        *engine.in_turns(("gptq-zero", {"tp": 2}), ("quark-mxfp4", {})),
        *(
            pytest.param(each, {}, marks=pytest.mark.exhaustive)
            for each in ("awq-int8", "gptq-g16", "quark-int8", "auto-round-zero")
        ),
    ],
    ids=str,
)
def test_dense_weights_that_the_engine_has_no_kernel_for_are_expanded(dialect, ranks, tmp_path):
    model = quantized_throughout(tmp_path, dialect)
    assert formats_if_it_agrees(model, **ranks) == checkpoints.DIALECTS[dialect][0]
    assert rehearsals.packed_on_cuda(model.folder, "bfloat16")


@engine.by_default_on("vllm")
def test_a_dense_weight_that_lacks_a_tensor_is_named(tmp_path):
    name = "model.layers.1.self_attn.o_proj.qzeros"
    (tmp_path / "whole").mkdir()
    whole = quantized_throughout(tmp_path / "whole", "gptq-zero").folder
    folder = tiny_models.rewritten(whole, tmp_path / "m", lambda all: {k: all[k] for k in all.keys() - {name}})
    with pytest.raises(EngineError, match=r"has only qweight, scales for model.layers.1.self_attn.o_proj"):
        engine.run(folder, PROMPT)


DRAFT_FLAGS = {
    "vllm": """--speculative-config '{"method":"mtp","num_speculative_tokens":1}'""",
    "sglang": "--speculative-algorithm EAGLE",
}[ENGINE]


def as_a_draft(source, folder, family):
    """Turns a model's last layer into one that predicts a further token, under the names of its family."""
    layers = {"glm": 2, "qwen3-next": 2, "qwen3.5": 2}[family]
    last = f"model.layers.{layers}."

    def change(tensors):
        norm, table = tensors["model.norm.weight"], tensors["lm_head.weight"]
        if family == "glm":
            added = {
                "enorm": norm,
                "hnorm": norm,
                "eh_proj": table.T,
                "shared_head.norm": norm,
                "shared_head.head": table,
                "embed_tokens": table,
            }
            return tensors | {f"{last}{name}.weight": each for name, each in added.items()}
        added = {"fc": table.T, "norm": norm, "pre_fc_norm_embedding": norm, "pre_fc_norm_hidden": norm}
        renamed = {name.replace(last, "mtp.layers.0."): each for name, each in tensors.items()}
        return renamed | {f"mtp.{name}.weight": each for name, each in added.items()}

    sizes = {"num_hidden_layers": layers, "num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    sizes |= {} if family == "glm" else {"layer_types": ["linear_attention", "full_attention"]}
    return tiny_models.reconfigured(
        tiny_models.rewritten(source, folder / "renamed", change), folder / "draft", **sizes
    )


@pytest.mark.parametrize(
    ("family", "draft"),
    [
        ("glm", "fp8"),
        ("qwen3-next", "bf16"),
        pytest.param("qwen3-next", "fp8", marks=pytest.mark.exhaustive),
        *(pytest.param("qwen3.5", each, marks=pytest.mark.exhaustive) for each in ("bf16", "fp8")),
    ],
)
def test_a_layer_that_predicts_further_tokens_packs_what_it_would_as_the_models_last(family, draft, tmp_path):
    """Neither engine runs a draft on a CPU, so its CUDA mode loads it."""
    (whole := tmp_path / "whole").mkdir()
    dialects = {r"layers\.2\..*\.experts\.": draft, r"\.experts\.": "fp8"}
    changes = (
        {}
        if family == "glm"
        else {"num_hidden_layers": 3, "layer_types": ["linear_attention"] + 2 * ["full_attention"]}
    )
    tiny_models.build_mixed(whole, family, dialects, None, **changes)
    tensors = load_file(whole / "model.safetensors")
    plain = [name.removesuffix(".weight") for name, each in tensors.items() if each.dtype == torch.bfloat16]
    plain += [f"model.layers.0.linear_attn.in_proj_{name}" for name in ("qkv", "z", "b", "a")]
    plain += ["model.layers.2.mlp.experts"] * (draft == "bf16")
    whole = tiny_models.reconfigured(
        whole, tmp_path / "m", quantization_config=config_of("fp8", modules_to_not_convert=plain)
    )
    if family != "glm":
        plain = [name.replace("model.layers.2.", "mtp.layers.0.") for name in plain] + ["mtp.fc"]
    folder = tiny_models.reconfigured(
        as_a_draft(whole, tmp_path, family),
        tmp_path / "last",
        quantization_config=config_of("fp8", modules_to_not_convert=plain),
    )
    expected = rehearsals.packed_on_cuda(whole, "bfloat16")
    assert rehearsals.packed_on_cuda(folder, "bfloat16", DRAFT_FLAGS) == expected and len(set(expected)) >= 2
