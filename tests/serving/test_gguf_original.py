"""What comes from the original of a whole GGUF file, with a mock of the hub in place of Hugging Face."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from moe_plugin.checkpoint.gguf.file import GgufFile
from moe_plugin.checkpoint.hub.without_experts import WithoutExperts
from moe_plugin.checkpoint.location import Location
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.gguf_model import sizes_in_file
from moe_plugin.model.gguf_original import Original
from moe_plugin.serving.dense import config as dense_config
from moe_plugin.serving.dense import from_gguf
from moe_plugin.serving.frontend import gguf_model
from moe_plugin.util.errors import PluginError
from support.models import converted, tiny_models
from support.models.mock_hub import mock_hub
from support.planning import plan

NAMED_BY_ITS_PARENT = {
    "general.name": "Tiny Chat",
    "general.base_model.0.repo_url": "https://huggingface.co/org/Tiny-Base",
    "tokenizer.chat_template": "the file's {{ messages[0].content }}",
    "tokenizer.ggml.eot_token_id": 511,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = converted.original(tmp_path_factory.mktemp("original"), "qwen3")
    converted.convert({folder.parent / "original.gguf": (folder,)})
    return folder


@pytest.fixture
def write(original, tmp_path):
    def file(fields=NAMED_BY_ITS_PARENT, change=lambda tensors: tensors):
        source = original.parent / "original.gguf"
        return converted.rewritten(source, tmp_path / "m.gguf", lambda t: change(converted.in_mixed_types(t)), fields)

    return file


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path) as hub:
        yield hub


def with_an_extra_tensor(tensors):
    return tensors | {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}


def test_the_original_gives_a_tokenizer_with_the_files_template_and_no_weights(hub, original, write):
    hub.publish("org/Tiny-Chat", original)
    model = gguf_model.resolve(str(write()))
    assert (model.original, model.stop_tokens, hub.sent) == ("org/Tiny-Chat", [2, 511], [])
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.tokenizer)
    assert tokenizer.apply_chat_template([{"role": "user", "content": "own"}], tokenize=False) == "the file's own"
    assert json.loads((model.tokenizer / "generation_config.json").read_text())["eos_token_id"] == [2, 511]
    assert gguf_model.resolve(str(write())) == model


def test_a_parent_is_taken_only_if_it_fits(hub, original, write, tmp_path):
    hub.publish("org/Tiny-Base", original)
    assert gguf_model.resolve(str(write())).original == "org/Tiny-Base"
    hub.publish("org/Tiny-Base", tiny_models.reconfigured(original, tmp_path / "base", rms_norm_eps=1e-3))
    with pytest.raises(PluginError, match=r"names org/Tiny-Base, but has 1e-06 for rms_norm_eps.*with --moe-gguf"):
        gguf_model.resolve(str(write()))


def test_a_file_that_names_no_original_says_what_to_pass(write):
    with pytest.raises(PluginError, match=r"^moe-plugin: \S+m\.gguf needs the config.*does not name that model"):
        gguf_model.resolve(str(write({})))


def test_a_tensor_that_nothing_claims_stops_a_file_alone(hub, original, write):
    hub.publish("org/Tiny-Chat", original)
    with pytest.raises(PluginError, match=r"has blk\.0\.attn_sinks\.weight, for which the model has no place"):
        gguf_model.resolve(str(write(change=with_an_extra_tensor)))


def test_beside_a_model_such_a_file_gives_only_its_experts(original, write, caplog):
    config = transformers.AutoConfig.from_pretrained(original)
    assert dense_config.overrides(config, str(write(change=with_an_extra_tensor)), str(original), None) == {}
    assert "the dense weights come from" in caplog.text


def test_the_config_follows_the_file(original, write):
    config = transformers.AutoConfig.from_pretrained(original)
    config.quantization_config = {"quant_method": "fp8"}
    tied = write(change=lambda tensors: {name: tensors[name] for name in tensors if name != "output.weight"})
    config.update(dense_config.overrides(config, str(tied), str(original), None))
    assert from_gguf.is_marked(config) and config.tie_word_embeddings and config.quantization_config is None


@pytest.mark.parametrize("has_encoder", [False, True])
def test_only_an_encoder_is_read_from_the_original(has_encoder, original, write):
    def checkpoint():
        assert has_encoder
        yield from {"model.visual.weight": torch.ones(1), "model.norm.weight": torch.zeros(256)}.items()

    model = torch.nn.ModuleDict({"visual" if has_encoder else "language": torch.nn.Linear(1, 1)})
    model.load_weights = list
    from_gguf.feed_while_loading(model, Original.fetch(str(original)).dense_weights_in(GgufFile(write())))
    loaded = model.load_weights(checkpoint())
    assert ("model.visual.weight" in dict(loaded)) == has_encoder
    assert [tensor.all() for name, tensor in loaded if name == "model.norm.weight"] == [True]


def test_only_an_encoder_is_downloaded(hub, original, tmp_path):
    encoder = {"model.visual.pos_embed.weight": torch.ones(100, 8)}
    save_file(load_file(original / "model.safetensors") | encoder, tmp_path / "model.safetensors")
    commit = hub.publish("org/Tiny-Chat", {"model.safetensors": (tmp_path / "model.safetensors").read_bytes()})
    view = WithoutExperts(Location("org/Tiny-Chat"), commit, is_encoder_only=True).provide()
    (part,) = view.glob("*.safetensors")
    assert load_file(part).keys() == encoder.keys() and sum(hub.sent) < 200_000


def test_a_plan_counts_the_dense_weights_as_the_file_has_them(hub, original, write):
    hub.publish("org/Tiny-Chat", original)
    path = write(
        change=lambda tensors: tensors | {"output_norm.weight": tensors["output_norm.weight"] * 2}
    )  # a fine-tune
    in_file = sum(tensor.nbytes for name, tensor in GgufFile(path).tensors.items() if "_exps" not in name)
    report = plan(path, "--vram 0 --ram 64GiB")
    assert 0.97 * in_file <= report["ram"]["parts"]["dense weights"] <= in_file
    assert str(path) in report["command"] and "--moe-gguf" not in report["command"]
    architecture = Architecture.parse(json.loads((original / "config.json").read_text()))
    for_a_server = sizes_in_file(architecture, GgufFile(path))
    assert sum(for_a_server.dense.values()) == report["ram"]["parts"]["dense weights"]
    assert sum(layer.packed_bytes for layer in for_a_server.routed) == report["expert_bytes"]
