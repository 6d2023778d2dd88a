"""A model's MTP layer comes back from llama.cpp's converter with the bits that it had."""

import json

import pytest
from safetensors.torch import load_file

from moe_plugin.checkpoint import names
from moe_plugin.checkpoint.gguf.file import GgufFile
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.gguf_model import sizes_in_file
from moe_plugin.model.gguf_original import Original
from support.models import converted, drafts

QWEN = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "full_attention"]}
LATENT = {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"]}
CASES = {"glm": {}, "glm-flash": LATENT, "glm5": LATENT, "qwen3-next": QWEN, "qwen3.5": QWEN, "qwen3.8": QWEN}
LAYERS = 2


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {}
    for family, changes in CASES.items():
        root = tmp_path_factory.mktemp("draft")
        whole = converted.original(root / "whole", family, **changes)
        made[family] = drafts.with_the_last_layer_as_a_draft(whole, root / "model", family)
    converted.convert({folder / "bf16.gguf": (folder,) for folder in made.values()})
    return made


def weights_of(folder, path=None):
    return Original.fetch(str(folder)).dense_weights_in(GgufFile(path or folder / "bf16.gguf"))


@pytest.mark.parametrize("family", CASES)
def test_the_draft_and_the_model_each_get_their_own_tensors_bit_for_bit(family, folders):
    tensors = load_file(folders[family] / "model.safetensors")
    dense = {name for name in tensors if not names.experts_module(name)}
    of_the_draft = {name for name in dense if names.is_mtp(name, LAYERS)}
    weights = weights_of(folders[family])
    assert dict(weights).keys() == dense - of_the_draft
    assert weights.why_no_draft() is None
    actual = dict(weights.of_the_draft())
    assert actual.keys() == of_the_draft | {"model.embed_tokens.weight", "lm_head.weight"}
    for name, tensor in actual.items():
        assert tensor.double().equal(tensors[name].double()), name


def test_a_file_whose_mtp_layer_lacks_a_tensor_still_serves_the_model(folders, tmp_path):
    def without_a_norm(tensors):
        return {name: tensor for name, tensor in tensors.items() if "nextn.enorm" not in name}

    path = converted.rewritten(folders["glm"] / "bf16.gguf", tmp_path / "cut.gguf", without_a_norm)
    assert "lacks blk.2.nextn.enorm.weight" in weights_of(folders["glm"], path).why_no_draft()


def test_so_does_a_file_whose_mtp_layer_does_not_fit_the_config(folders, tmp_path):
    def without_a_head(tensors):
        return tensors | {"blk.2.attn_k_b.weight": tensors["blk.2.attn_k_b.weight"][1:]}

    folder = folders["glm-flash"]
    weights = weights_of(folder, converted.rewritten(folder / "bf16.gguf", tmp_path / "cut.gguf", without_a_head))
    assert dict(weights).keys() == dict(weights_of(folder)).keys()
    assert "does not fit the model's config" in weights.why_no_draft()


def test_a_drafts_experts_are_counted_as_the_file_has_them(folders, tmp_path):
    folder = folders["qwen3.5"]
    file = GgufFile(converted.rewritten(folder / "bf16.gguf", tmp_path / "q8_0.gguf", converted.in_mixed_types))
    (draft,) = sizes_in_file(Architecture.parse(json.loads((folder / "config.json").read_text())), file).draft
    assert (draft.format, draft.packed_bytes) == ("q8_0", 3 * 8 * 256 * 256 * 34 // 32)
