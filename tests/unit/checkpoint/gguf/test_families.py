"""Each family's dense tensors come back from llama.cpp's converter with the bits that they had."""

import json

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from moe_plugin.checkpoint import names
from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix
from moe_plugin.checkpoint.gguf.families import FAMILIES
from moe_plugin.checkpoint.gguf.file import GgufError, GgufFile
from moe_plugin.model.gguf_original import Original
from support.models import converted, tiny_models

# The architecture, changes to its config, and the converter's options.
CASES = {
    **{name: (name, {}) for name in ("qwen3", "qwen3-next", "qwen3.5", "deepseek", "glm", "glm-flash", "glm5")},
    **{
        name: (name, {})
        for name in ("qwen3.8", "gpt-oss", "minimax-m2", "gemma4", "mixtral", "granite", "granite-hybrid")
    },
    "nemotron": ("nemotron", {"n_groups": 2, "moe_latent_size": 128}),
    "granite fused": ("granite", {"attention_bias": True}, "--fuse-qkv"),
    "gemma4 fused": ("gemma4", {"attention_k_eq_v": False}, "--fuse-qkv"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    jobs = {}
    for case, (architecture, changes, *options) in CASES.items():
        made[case] = converted.original(tmp_path_factory.mktemp("original"), architecture, **changes)
        jobs[made[case] / "bf16.gguf"] = (made[case], *options)
    converted.convert(jobs)
    return made


def weights_of(folder, path=None):
    return Original.fetch(str(folder)).dense_weights_in(GgufFile(path or folder / "bf16.gguf"))


def dense_tensors(folder):
    tensors = load_file(folder / "model.safetensors")
    return {name: tensor for name, tensor in tensors.items() if not names.experts_module(name)}


@pytest.mark.parametrize("case", CASES)
def test_every_tensor_comes_back_bit_for_bit(case, folders):
    expected = dense_tensors(folders[case])
    weights = weights_of(folders[case])
    actual = dict(weights)
    assert actual.keys() == expected.keys()
    assert {name: tensor.shape for name, tensor in weights.outline().items()} == {n: t.shape for n, t in actual.items()}
    for name, tensor in expected.items():
        wanted = torch.ones_like(tensor) if name.endswith("per_expert_scale") else tensor  # the experts have it
        assert actual[name].shape == wanted.shape and actual[name].double().equal(wanted.double()), name


def test_every_family_has_a_case(folders):
    assert {type(weights_of(folder)._family) for folder in folders.values()} == set(FAMILIES)


@pytest.mark.parametrize("case", CASES)
def test_quantized_matrices_stay_quantized_and_decode_as_the_gguf_package_has_them(case, folders, tmp_path):
    def decoded(tensors):
        mixed = converted.in_mixed_types(tensors)
        return {name: gguf.quants.dequantize(*t) if isinstance(t, tuple) else t for name, t in mixed.items()}

    source = folders[case] / "bf16.gguf"
    actual = weights_of(folders[case], converted.rewritten(source, tmp_path / "q.gguf", converted.in_mixed_types))
    expected = dict(weights_of(folders[case], converted.rewritten(source, tmp_path / "d.gguf", decoded)))
    for name, tensor in actual:
        if tensor.dim() == 2 and names.may_be_quantized(name) and "kv_b_proj" not in name:
            assert isinstance(tensor, FileMatrix), name
        assert torch.empty(tensor.shape).copy_(tensor).equal(expected[name].float()), name


@pytest.mark.parametrize(
    ("case", "model_type", "body", "head"),
    [
        ("qwen3.5", "qwen3_5_moe", "model.language_model.", "lm_head."),
        ("qwen3.8", "qwen4_exp", "model.language_model.", "lm_head."),
        ("gemma4", "gemma4", "model.language_model.", "lm_head."),
        ("deepseek", "kimi_k25", "language_model.model.", "language_model.lm_head."),
    ],
)
def test_a_language_model_beside_a_vision_encoder_has_other_names(case, model_type, body, head, folders):
    text = json.loads((folders[case] / "config.json").read_text())
    wrapper = Original("", folders[case], {"model_type": model_type, "text_config": text})
    actual = wrapper.dense_weights_in(GgufFile(folders[case] / "bf16.gguf")).outline()
    expected = [name.replace("model.", body).replace("lm_head.", head) for name in dense_tensors(folders[case])]
    assert sorted(actual) == sorted(expected)


def test_a_scale_multiplies_its_matrix_whatever_the_type(folders, tmp_path):
    def scaled(tensors):
        scales = {f"blk.0.attn_{name}.scale": np.array([3], np.float32) for name in "qk"}
        data = gguf.quants.quantize(tensors["blk.0.attn_k.weight"], gguf.GGMLQuantizationType.Q8_0)
        return tensors | scales | {"blk.0.attn_k.weight": (data, gguf.GGMLQuantizationType.Q8_0)}

    path = converted.rewritten(folders["qwen3"] / "bf16.gguf", tmp_path / "scaled.gguf", scaled)
    actual = dict(weights_of(folders["qwen3"], path))
    for name in ("model.layers.0.self_attn.q_proj.weight", "model.layers.0.self_attn.k_proj.weight"):
        expected = 3 * dense_tensors(folders["qwen3"])[name].float()
        assert (torch.empty(expected.shape).copy_(actual[name]) - expected).norm() < 0.01 * expected.norm()


def test_gemmas_dropped_tokens_are_zeros(folders, tmp_path):
    def cut(tensors):
        return converted.in_mixed_types(tensors | {"token_embd.weight": tensors["token_embd.weight"][:500]})

    path = converted.rewritten(folders["gemma4"] / "bf16.gguf", tmp_path / "cut.gguf", cut)
    embedding = dict(weights_of(folders["gemma4"], path))["model.embed_tokens.weight"]
    assert len(embedding.packable()[0]) == 1
    assert embedding.decoded(torch.float32).any(dim=1).tolist()[1:] == [True] * 499 + [False] * 12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {"blk.1.attn_sinks.weight": np.ones(4, np.float32)}, "has blk.1.attn_sinks.weight, for which"),
        (lambda t: {name: t[name] for name in t if name != "blk.1.attn_k_norm.weight"}, "lacks blk.1.attn_k_norm"),
        (lambda t: t | {"output.weight": (np.zeros((512, 54), np.uint8), gguf.GGMLQuantizationType.TQ1_0)}, "as TQ1_0"),
        (lambda t: t | {"token_embd.weight": t["token_embd.weight"][:500]}, "has 500 for vocab_size"),
    ],
)
def test_a_tensor_that_is_left_over_or_lacking_is_named(change, message, folders, tmp_path):
    path = converted.rewritten(folders["qwen3"] / "bf16.gguf", tmp_path / "changed.gguf", change)
    with pytest.raises(GgufError, match=message):
        weights_of(folders["qwen3"], path)


@pytest.mark.parametrize(
    ("case", "change", "message"),
    [
        ("qwen3", {"rope_parameters": {"rope_theta": 1e7}}, "has 10000 for rope_theta, and the model's config has 1e"),
        ("qwen3", {"num_experts_per_tok": 2}, "has 4 for num_experts_per_tok"),
        ("qwen3", {"num_hidden_layers": 3}, "has 2 for the number of layers"),
        ("qwen3", {"attention_bias": True}, "lacks blk.0.attn_output.bias"),
        ("qwen3", {"model_type": "mixtral"}, "and the model is a mixtral"),
        ("qwen3-next", {"linear_num_value_heads": 8}, "does not fit the model's config"),
        ("qwen3.8", {"indexer_budget": 1024}, "has 2048 for indexer_budget"),
        ("qwen3.8", {"ple_embedding_dtype": "float8_e4m3fn"}, "one table of n-grams, which is served in 16 bits"),
        ("granite", {"logits_scaling": 6}, "has 1 for logits_scaling"),
    ],
)
def test_another_models_config_is_refused(case, change, message, folders, tmp_path):
    with pytest.raises(GgufError, match=message):
        weights_of(tiny_models.reconfigured(folders[case], tmp_path / "other", **change))


def test_another_models_tokenizer_is_refused(folders, tmp_path):
    other = tiny_models.reconfigured(folders["qwen3"], tmp_path / "other")
    converted.write_tokenizer(other, 512, last="<think>")
    with pytest.raises(GgufError, match=r"has '<\|end\|>' for token 511, and the model's tokenizer has '<think>'"):
        weights_of(other)
