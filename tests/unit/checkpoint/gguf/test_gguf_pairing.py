"""A GGUF file goes only with the model that it was made from, and always with that."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from safetensors.torch import save_file

from moe_plugin.checkpoint.gguf.file import GgufError, GgufFile
from moe_plugin.checkpoint.gguf.pairing import Pairing
from moe_plugin.checkpoint.hub.without_experts import WithoutExperts
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.model.gguf_model import read_gguf_model, with_gguf
from moe_plugin.model.model import read_model
from support.models.checkpoints import DIALECTS
from support.models.gguf_files import write_gguf
from support.models.mock_hub import mock_hub
from support.models.published_configs import write_config

WIDTH, EXPERTS, LAYERS, NAME = 256, 8, 2, "made-up/model"
SQUARE = (WIDTH, WIDTH)
IN_LAYER = {
    "input_layernorm": ("attn_norm", (WIDTH,)),
    "post_attention_layernorm": ("ffn_norm", (WIDTH,)),
    "mlp.gate": ("ffn_gate_inp", (EXPERTS, WIDTH)),
    "self_attn.q_proj": ("attn_q", SQUARE),
    "self_attn.o_proj": ("attn_output", SQUARE),
}
NAMES = {"model.embed_tokens": ("token_embd", (512, WIDTH)), "model.norm": ("output_norm", (WIDTH,))}
NAMES |= {
    f"model.layers.{layer}.{module}": (f"blk.{layer}.{kind}", shape)
    for layer in range(LAYERS)
    for module, (kind, shape) in IN_LAYER.items()
}
NORM, ROUTER, Q, OUT = (f"model.layers.1.{module}.weight" for module in list(IN_LAYER)[1:])


def random(*shape, seed=0):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (1 + 0.2 * values if len(shape) == 1 else 0.04 * values).bfloat16()


def quantized(values, kind):
    return gguf.quants.quantize(values.float().numpy(), gguf.GGMLQuantizationType[kind]), kind


def nudged(tensor, share):
    return (tensor + share * tensor.std() * torch.randn(tensor.shape, generator=torch.manual_seed(99))).bfloat16()


class Pair:
    """A checkpoint and its GGUF file, which a test may change before it checks them."""

    def __init__(self, folder, kind="Q8_0", router_kind="F32"):
        self.folder, self.path, self.quantization, self.options = folder / "model", folder / "model.gguf", {}, {}
        self.tensors, self.in_file = {}, {}
        for seed, (module, (name, shape)) in enumerate(NAMES.items()):
            values = self.tensors[f"{module}.weight"] = random(*shape, seed=seed)
            own_kind = "F32" if len(shape) == 1 else router_kind if module.endswith(".gate") else kind
            self.in_file[f"{name}.weight"] = quantized(values, own_kind)
        for layer in range(LAYERS):
            for projection in ("gate", "up", "down"):
                bank = np.zeros((EXPERTS, WIDTH, 144), np.uint8), "Q4_K"
                self.in_file[f"blk.{layer}.ffn_{projection}_exps.weight"] = bank

    def quantize_attention(self, dialect):
        _, write, config = DIALECTS[dialect]
        self.quantization = json.loads(re.sub(r'"re:[^"]*"', '"re:.*self_attn.*"', json.dumps(config)))
        for name in [name for name in self.tensors if "self_attn" in name]:
            parts, _ = write(self.tensors.pop(name).float())
            self.tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}

    def rescale(self):
        factors = (0.3 * torch.randn(WIDTH, generator=torch.manual_seed(1))).exp()
        self.tensors[NORM] = (self.tensors[NORM] / factors).bfloat16()
        self.tensors[ROUTER] = (self.tensors[ROUTER] * factors).bfloat16()

    def write(self):
        sizes = {"hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "vocab_size": 512}
        config = {"quantization_config": self.quantization} if self.quantization else {}
        if not self.folder.exists():
            write_config(self.folder, "qwen3", **sizes, num_experts_per_tok=2, num_hidden_layers=LAYERS, **config)
        save_file({name: t.contiguous() for name, t in self.tensors.items()}, self.folder / "model.safetensors")
        write_gguf(self.path, self.in_file, sizes={"expert_used_count": 2, "attention.head_count": 4}, **self.options)
        return self

    def serve(self, location=None, router=None):
        """Does what a worker does once the engine has read the checkpoint."""
        pairing = Pairing(GgufFile(self.path), location or Location(str(self.folder)))
        for layer in range(LAYERS):
            pairing.check(layer, router if layer else None, Quantization(self.quantization, torch.bfloat16))

    def plan(self):
        return with_gguf(read_model(str(self.folder)), str(self.path))

    def assert_refused(self, cause):
        self.write()
        for check in (self.serve, self.plan):
            with pytest.raises(GgufError, match=cause):
                check()


@pytest.fixture
def pair(tmp_path):
    return Pair(tmp_path)


def compared(log):
    return int(re.findall(r"in all (\d+) tensors", log.text)[-1])


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q5_1", "Q4_0", "MXFP4"])
def test_a_true_pair_passes_and_an_unrelated_router_does_not_whatever_its_type(tmp_path, kind, log):
    pair = Pair(tmp_path, kind, router_kind=kind).write()
    pair.serve()
    assert compared(log) == len(NAMES)
    pair.tensors[ROUTER] = random(EXPERTS, WIDTH, seed=50)
    pair.assert_refused(r"another model's file.* the router of blk.1 is unrelated")


@pytest.mark.parametrize("router_kind", ["F32", "Q8_0", "Q4_0"])
def test_a_checkpoint_that_awq_has_rescaled_is_named(tmp_path, router_kind):
    pair = Pair(tmp_path, router_kind=router_kind)
    pair.rescale()
    pair.assert_refused("AWQ" if router_kind == "Q4_0" else "a quantizer has rescaled its channels")


@pytest.mark.parametrize("name", [NORM, ROUTER, Q, OUT, "model.norm.weight", "model.embed_tokens.weight"])
def test_a_fine_tune_of_any_one_tensor_is_refused(pair, name):
    pair.tensors[name] = nudged(pair.tensors[name], 0.03)
    pair.assert_refused(rf"differs from {name} by .*another fine-tune")


def test_one_channel_of_a_norm_and_the_order_of_experts_count(pair):
    norm = pair.tensors[NORM].clone()
    pair.tensors[NORM][200] *= 1.03
    pair.assert_refused("blk.1.ffn_norm.weight differs")
    pair.tensors[NORM] = norm
    pair.tensors[ROUTER] = pair.tensors[ROUTER][[0, 1, 2, 3, 4, 5, 7, 6]]
    pair.assert_refused("the router of blk.1 differs")


@pytest.mark.parametrize("dialect", [name for name in DIALECTS if name not in ("bf16", "fp16", "mxfp4")])
def test_dense_weights_in_any_dialect_are_compared_to_within_their_rounding(tmp_path, dialect, log):
    pair = Pair(tmp_path)
    pair.quantize_attention(dialect)
    pair.write().serve()
    assert compared(log) == len(NAMES)
    pair.in_file["blk.1.attn_output.weight"] = quantized(random(*SQUARE, seed=50), "Q8_0")
    with pytest.raises(GgufError, match=r"blk\.1\.attn_output\.weight is unrelated"):
        pair.write().serve()


def test_a_checkpoint_in_fp16_and_one_in_pickles(pair, log):
    pair.tensors = {name: tensor.half() for name, tensor in pair.tensors.items()}
    pair.write().serve()
    (pair.folder / "model.safetensors").unlink()
    torch.save(pair.tensors, pair.folder / "pytorch_model.bin")
    pair.serve()
    assert log.text.count(f"in all {len(NAMES)} tensors") == 2


def _rotary(matrix):
    return matrix.view(4, 2, 32, -1).transpose(1, 2).reshape(matrix.shape)


def _tiled(matrix):
    return matrix.view(WIDTH, 2, 2, 64).transpose(1, 2).reshape(SQUARE)


@pytest.mark.parametrize(
    ("module", "shape", "kind", "convert", "beside"),
    [
        ("self_attn.k_proj", SQUARE, "attn_k", _rotary, {}),
        ("self_attn.q_norm", (64,), "attn_q_norm", lambda norm: norm.float() + 1, {}),
        ("self_attn.kv_b_proj", (4 * 96, 64), "attn_v_b", lambda both: both.view(4, 96, 64)[:, 64:], {}),
        (
            "linear_attn.in_proj_qkvz",
            (768, WIDTH),
            "attn_qkv",
            lambda rows: rows.view(2, 384, -1)[:, :256].flatten(0, 1),
            {},
        ),
        ("linear_attn.out_proj", SQUARE, "ssm_out", _tiled, {"ssm_norm.weight": np.ones(64, np.float32)}),
        ("self_attn.v_proj", SQUARE, "attn_v", lambda rows: 4 * rows, {"attn_v.scale": np.float32([0.25])}),
        ("mixer.norm", (WIDTH,), "ssm_norm", lambda norm: norm.view(2, -1), {}),
    ],
    ids=["rotary rows", "norm plus one", "kv_b", "qkvz", "value heads", "scale", "reshaped"],
)
def test_what_the_converter_changes_is_allowed_for(pair, log, module, shape, kind, convert, beside):
    name = f"model.layers.0.{module}.weight"
    pair.tensors[name] = random(*shape, seed=40)
    pair.in_file[f"blk.0.{kind}.weight"] = convert(pair.tensors[name]).float().numpy()
    pair.in_file |= {f"blk.0.{other}": values for other, values in beside.items()}
    pair.write().serve()
    assert compared(log) == len(NAMES) + 1
    pair.tensors[name] = nudged(pair.tensors[name], 0.1)
    with pytest.raises(GgufError, match=rf"blk\.0\.{kind}\.weight differs"):
        pair.write().serve()


def test_a_norm_is_not_taken_for_another_of_the_same_values(pair):
    """In Gemma, ffn_norm is not post_attention_layernorm, as it is elsewhere."""
    before_experts = "model.layers.1.pre_feedforward_layernorm.weight"
    pair.tensors[before_experts] = pair.tensors[NORM].clone()
    pair.in_file["blk.1.post_attention_norm.weight"] = pair.in_file["blk.1.ffn_norm.weight"]
    pair.write().serve()
    pair.tensors[before_experts] *= 2
    pair.assert_refused(f"ffn_norm.weight differs from {before_experts}")


def test_wrappers_towers_drafts_and_a_padded_vocabulary_change_nothing(pair, log):
    pair.tensors["model.embed_tokens.weight"] = torch.cat([pair.tensors["model.embed_tokens.weight"], random(8, WIDTH)])
    pair.tensors = {name.replace("model.", "model.language_model."): t for name, t in pair.tensors.items()}
    others = ("model.visual.blocks.0.input_layernorm", "mtp.layers.0.input_layernorm", "model.layers.2.input_layernorm")
    pair.tensors |= {f"{module}.weight": random(WIDTH, seed=60) for module in others}
    pair.in_file["blk.2.attn_norm.weight"] = np.ones(WIDTH, np.float32)
    pair.write().serve()
    assert compared(log) == len(NAMES)


def test_without_a_checkpoint_to_read_the_engines_router_is_compared(pair, log, tmp_path):
    pair.write().serve(elsewhere := Location(str(tmp_path / "nothing")), pair.tensors[ROUTER])
    assert "only the routers of the GGUF file" in log.text
    pair.rescale()
    with pytest.raises(GgufError, match="rescaled its channels"):
        pair.serve(elsewhere, pair.tensors[ROUTER])


def test_a_file_with_nothing_dense_is_told_by_an_expert(pair, log):
    pair.in_file = {name: tensor for name, tensor in pair.in_file.items() if "_exps" in name}
    pair.write().serve()
    assert "has no tensor that can be compared" in log.text and "has not been compared" in pair.plan().notes[-1]
    bank = random(EXPERTS, WIDTH, WIDTH)
    pair.in_file["blk.1.ffn_up_exps.weight"] = quantized(bank, "Q8_0")
    pair.tensors["model.layers.1.mlp.experts.0.up_proj.weight"] = bank[0]
    pair.write().serve()
    assert compared(log) == 1
    pair.tensors["model.layers.1.mlp.experts.0.up_proj.weight"] = bank[1]
    with pytest.raises(GgufError, match="is unrelated"):
        pair.write().serve()


def test_a_router_that_cannot_be_read_needs_something_else_to_vouch_for_the_file(pair):
    pair.in_file |= {f"blk.{n}.ffn_gate_inp.weight": (np.zeros((EXPERTS, 68), np.uint8), 135, WIDTH) for n in (0, 1)}
    pair.write().serve()
    pair.in_file = {name: tensor for name, tensor in pair.in_file.items() if "_exps" in name or "gate_inp" in name}
    pair.assert_refused("as IQ2_BN, which cannot be read")


def test_a_plan_from_a_config_alone_says_so_and_refuses_awq(pair, tmp_path):
    (pair.write().folder / "model.safetensors").unlink()
    assert "has not been compared" in pair.plan().notes[-1]
    (tmp_path / "other").mkdir()
    other = Pair(tmp_path / "other")
    other.quantize_attention("awq")
    (other.write().folder / "model.safetensors").unlink()
    with pytest.raises(GgufError, match="by its name or config, a quantizer has rescaled"):
        other.plan()


def publish(hub, pair, name=NAME):
    """The checkpoint has two shards, and experts."""
    pair.tensors["model.layers.0.mlp.experts.0.up_proj.weight"] = random(*SQUARE)
    (pair.write().folder / "model.safetensors").unlink()
    files = {tensor: f"model-0000{1 + ('.1.' in tensor)}-of-00002.safetensors" for tensor in pair.tensors}
    for file in set(files.values()):
        save_file({tensor: pair.tensors[tensor] for tensor in files if files[tensor] == file}, pair.folder / file)
    (pair.folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    hub.publish(f"{NAME}-GGUF", {"model-Q8_0.gguf": pair.path.read_bytes()})
    return hub.publish(name, pair.folder)


def test_a_plan_compares_on_the_hub_by_ranges(pair, tmp_path):
    pair.options = {"texts": {"general.name": "model", "general.base_model.0.repo_url": NAME}}
    with mock_hub(tmp_path) as hub:
        publish(hub, pair)
        model = read_gguf_model(f"{NAME}-GGUF:Q8_0")
        assert model.name == NAME and "compared" not in " ".join(model.notes)
        header_read = 1 << 20
        assert sum(size for size in hub.sent if size < 50_000) < 150_000 and sum(hub.sent) < header_read + 700_000
        pair.tensors[OUT] = nudged(pair.tensors[OUT], 0.05)
        publish(hub, pair)
        with pytest.raises(GgufError, match="another fine-tune"):
            with_gguf(read_model(NAME), f"{NAME}-GGUF:Q8_0")
        model = read_gguf_model(f"{NAME}-GGUF:Q8_0")
        assert model.name == "HF_MODEL" and "another fine-tune" in model.notes[-1]


def test_a_model_whose_experts_were_not_downloaded_is_compared_with_no_request(pair, tmp_path, monkeypatch):
    pair.rescale()
    with mock_hub(tmp_path) as hub:
        commit = publish(hub, pair)
        hf_hub_download(NAME, "config.json")
        assert WithoutExperts(Location(NAME), commit).provide()
        hub.requests.clear()
        with pytest.raises(GgufError, match="rescaled its channels"):
            pair.serve(Location(NAME))
        assert not hub.requests
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(GgufError, match="rescaled its channels"):
            with_gguf(read_model(NAME), str(pair.path))
