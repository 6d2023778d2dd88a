"""--moe-gguf, on files written by the gguf package."""

import dataclasses
import functools
from pathlib import Path

import numpy as np
import pytest
import torch

from moe_plugin import Activation
from moe_plugin.checkpoint.gguf.file import GgufFile
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.core.routes import localize
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.util.errors import PluginError
from support import formats, interleaved
from support.models.gguf_files import TYPE_IDS, write_gguf
from support.oracle import TOLERANCE, Layer, random_layer, relative_error, same_bits

EXPERTS, WIDTH, INTERMEDIATE = 4, 256, 768
SPEC = LayerShard(
    "model.layers.1.mlp.experts",
    WIDTH,
    INTERMEDIATE,
    (0, 1, 2, 3),
    EXPERTS,
    Activation("silu"),
    Quantization({}, torch.bfloat16),
    model_layers=2,
)
TYPES = [case for case, (_, make) in formats.TABLE.items() if "kind" in make.keywords or case.upper() in TYPE_IDS]
TYPES += ["bf16", "fp16"]


def gguf_layer(cases, block=1, scaled=(), **options):
    layer, tensors = random_layer(cases, EXPERTS, WIDTH, INTERMEDIATE, **options), {}
    for projection, sample in layer.samples.items():
        name, kind = (
            f"blk.{block}.ffn_{projection}_exps",
            sample.format.removeprefix("gguf_").upper().replace("FP16", "F16"),
        )
        data, columns = sample.arguments["data"].view(torch.uint8).numpy(), sample.values.shape[-1]
        tensors[f"{name}.weight"] = (data, TYPE_IDS[kind], columns) if kind in TYPE_IDS else (data, kind)
        if kind == "NVFP4" or projection in scaled:
            tensors[f"{name}.scale"] = sample.extras["global_scale"].numpy()
        else:
            del sample.extras["global_scale"]
        if "bias" in sample.extras:
            sample.extras["bias"] *= 100  # to matter beside these unscaled weights
            tensors[f"{name}.bias"] = sample.extras["bias"].float().numpy()
    return layer, tensors


def serve(path, spec=SPEC, router=None, scale=None, **settings):
    loader = Loader(Settings(placement="cpu", gguf=path, precision="precise", **settings), location=Location("a"))
    served = loader.declare(spec, {"w2_weight": torch.empty(EXPERTS, WIDTH, INTERMEDIATE, device="meta")})
    block = torch.nn.ModuleDict({"gate": router} if router else {})
    block.per_expert_scale = scale
    served.find_router(block)
    loader.prepare()
    served.parameters["w2_weight"][0].copy_(
        torch.full((WIDTH, INTERMEDIATE), torch.nan)
    )  # the engine's own are ignored
    loader.report()
    return served.experts


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("case", TYPES)
def test_every_type(case, path):
    layer, tensors = gguf_layer(case)
    experts = serve(write_gguf(path, tensors))
    assert experts.kernel.split("/")[0] == case
    assert layer.error(experts, *layer.batch(7)) <= TOLERANCE["precise"]


def test_types_may_differ_by_projection_and_by_layer(path, log, monkeypatch):
    monkeypatch.setattr("moe_plugin.serving.telemetry.progress._SECONDS_BETWEEN_LINES", 0)
    (first, first_tensors), (second, second_tensors) = gguf_layer(("q4_k", "q4_k", "q6_k"), 0), gguf_layer("iq4_nl")
    loader = Loader(Settings(placement="cpu", gguf=write_gguf(path, first_tensors | second_tensors)))
    served = [
        loader.declare(dataclasses.replace(SPEC, name=f"model.layers.{index}.mlp.experts"), {}) for index in (0, 1)
    ]
    loader.prepare()
    loader.report()
    for layer, own in zip((first, second), served, strict=True):
        assert layer.error(own.experts, *layer.batch(7)) <= TOLERANCE["fast"]
    assert "format q4_k, q6_k, iq4_nl, kernel q4_k+q6_k/" in log.text
    assert "loaded 1 of 2 layers at" in log.text
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_split_files_and_fused_tensors_give_the_same_bits(path):
    layer, tensors = gguf_layer("q4_k", bias=True)
    batch = layer.batch(7)
    expected = serve(write_gguf(path, tensors))(*batch)
    write_gguf(path.with_name("split.gguf"), tensors, split_max_tensors=2)
    for part in (1, 3):
        assert same_bits(serve(path.with_name(f"split-0000{part}-of-00003.gguf"))(*batch), expected)
    gate, up = (tensors.pop(f"blk.1.ffn_{name}_exps.weight")[0] for name in ("gate", "up"))
    biases = [tensors.pop(f"blk.1.ffn_{name}_exps.bias") for name in ("gate", "up")]
    tensors["blk.1.ffn_gate_up_exps.weight"] = (np.concatenate([gate, up], axis=1), "Q4_K")
    tensors["blk.1.ffn_gate_up_exps.bias"] = np.concatenate(biases, axis=1)
    assert same_bits(serve(write_gguf(path.with_name("fused.gguf"), tensors))(*batch), expected)


def test_a_store_keeps_a_files_experts_until_any_part_of_it_changes(path, tmp_path):
    def serve_stored():
        experts = serve(first, store=tmp_path / "store", ram="75%")
        return experts(*batch), experts.on_host.file.description

    layer, tensors = gguf_layer(("q4_k", "q4_k", "q5_0"))
    first, batch = write_gguf(path, tensors, split_max_tensors=1), layer.batch(7)
    (output, written), (again, found) = serve_stored(), serve_stored()
    assert same_bits(output, serve(first)(*batch)) and same_bits(again, output) and found == written
    down, kind = tensors["blk.1.ffn_down_exps.weight"]
    tensors["blk.1.ffn_down_exps.weight"] = (down[::-1].copy(), kind)
    write_gguf(tmp_path / "other.gguf", tensors, split_max_tensors=1)
    (tmp_path / "other-00003-of-00003.gguf").replace(tmp_path / "model-00003-of-00003.gguf")
    assert same_bits(changed := serve_stored()[0], serve(first)(*batch)) and not same_bits(changed, output)


@pytest.mark.parametrize(
    ("down", "ranks"), [("q4_k", 2), ("q4_k", 3), ("q5_0", 8), ("bf16", 4), ("iq4_ks", 3), ("iq2_kl", 2)]
)
def test_tensor_parallel_ranks_hold_whole_blocks_and_add_the_bias_once(down, ranks, path):
    layer, tensors = gguf_layer(("q4_0", "iq3_s", down), bias=True)
    layer.samples["down"].extras["bias"] *= 100
    tensors["blk.1.ffn_down_exps.bias"] = layer.samples["down"].extras["bias"].float().numpy()
    spec = dataclasses.replace(SPEC, intermediate=INTERMEDIATE // ranks, tp_size=ranks, has_bias=True)
    shards = [serve(write_gguf(path, tensors), dataclasses.replace(spec, tp_rank=rank)) for rank in range(ranks)]
    batch = layer.batch(7)
    assert relative_error(sum(shard(*batch) for shard in shards), layer.expected(*batch)) <= 2e-4
    assert sum(shard.nbytes for shard in shards) <= 1.01 * serve(path).nbytes


@pytest.fixture
def interleaved_cases(monkeypatch):
    """Lets `gguf_layer` take the interleaved types."""
    for name, (type_id, *_) in interleaved.TYPES.items():
        monkeypatch.setitem(formats.TABLE, name, (1, functools.partial(interleaved.sample, name=name)))
        monkeypatch.setitem(TYPE_IDS, name.upper(), type_id)


@pytest.mark.usefixtures("interleaved_cases")
@pytest.mark.parametrize(
    ("cases", "ranks", "is_fused"),
    [
        (("q4_k_r4", "iq5_ks_r4", "iq4_ks_r4"), 3, False),
        (("iq1_s_r4", "iq1_s_r4", "iq1_m_r4"), 4, True),
        (("bf16_r16", "q8_k_r8", "q8_0_r8"), 2, False),
        (("mxfp4_r8", "q4_0", "bf16_r16"), 2, False),
        (("iq2_xxs_r4", "iq2_xxs_r4", "iq4_k_r4"), 1, True),
    ],
)
def test_interleaved_rows_are_undone_in_each_ranks_share(cases, ranks, is_fused, path):
    layer, tensors = gguf_layer(cases, scaled=() if is_fused else ("gate", "up", "down"))
    if is_fused:
        (gate, *kind), (up, *_) = (tensors.pop(f"blk.1.ffn_{name}_exps.weight") for name in ("gate", "up"))
        tensors["blk.1.ffn_gate_up_exps.weight"] = (np.concatenate([gate, up], axis=1), *kind)
    write_gguf(path, tensors)
    spec = dataclasses.replace(SPEC, intermediate=INTERMEDIATE // ranks, tp_size=ranks)
    shards = [serve(path, dataclasses.replace(spec, tp_rank=rank)) for rank in range(ranks)]
    batch = layer.batch(7)
    assert relative_error(sum(shard(*batch) for shard in shards), layer.expected(*batch)) <= 2e-4


def test_a_share_that_would_cut_a_group_of_interleaved_rows_is_refused(path):
    up = (np.zeros((EXPERTS, 48, 2 * WIDTH), np.uint8), interleaved.TYPES["bf16_r16"][0], WIDTH)
    down = np.zeros((EXPERTS, WIDTH, 24), np.float16)
    write_gguf(path, {"blk.1.ffn_gate_up_exps.weight": up, "blk.1.ffn_down_exps.weight": down})
    with pytest.raises(PluginError, match="BF16_R16, whose groups of rows cannot be cut into runs of 8"):
        serve(path, dataclasses.replace(SPEC, intermediate=24))


def test_expert_parallel_ranks_hold_only_their_experts(path):
    layer, tensors = gguf_layer("gguf_nvfp4", bias=True, activation="relu2")
    x, ids, weights = layer.batch(7)
    total = 0
    for own, expert_map in (((0, 3), [0, -1, -1, 1]), ((2, 1), [-1, 1, 0, -1])):
        shard = serve(
            write_gguf(path, tensors), dataclasses.replace(SPEC, expert_ids=own, activation=Activation("relu2"))
        )
        total += shard(x, localize(ids, torch.tensor(expert_map)), weights)
    assert relative_error(total, layer.expected(x, ids, weights)) <= TOLERANCE["precise"]


@pytest.mark.parametrize("case", ["q4_0", "gguf_nvfp4"])
def test_gemmas_scale_for_each_expert_is_applied_once(case, path, tmp_path):
    layer, tensors = gguf_layer(case, scaled=["down"])
    write_gguf(path, tensors, architecture="gemma4")
    x, ids, weights = layer.batch(7)
    for settings in ({}, {"store": tmp_path / "store"}, {"store": tmp_path / "store"}):
        scale = torch.nn.Parameter(torch.linspace(0.5, 2, EXPERTS))
        experts = serve(path, scale=scale, **settings)
        routed = experts(x, ids, weights * scale.detach()[ids])  # as the engine's router does
        assert relative_error(routed, layer.expected(x, ids, weights)) <= TOLERANCE["precise"]
    with pytest.raises(PluginError, match=r"its router scales each expert, and that of model\.layers\.1.* does not"):
        serve(path)


def test_the_routers_scale_stays_if_the_file_has_none(path):
    scale = torch.nn.Parameter(torch.full((EXPERTS,), 2.0))
    serve(write_gguf(path, gguf_layer("q4_0")[1], architecture="gemma4"), scale=scale)
    assert scale.tolist() == [2] * EXPERTS


def test_a_scale_applies_beside_any_type_and_leaves_the_engines_alone(path):
    layer, tensors = gguf_layer("q8_0", scaled=["gate", "up", "down"])
    scale = torch.nn.Parameter(torch.full((EXPERTS,), 2.0))
    assert layer.error(serve(write_gguf(path, tensors), scale=scale), *layer.batch(7)) <= TOLERANCE["precise"]
    assert scale.tolist() == [2] * EXPERTS


@pytest.mark.parametrize("ranks", [1, 3])
def test_f8_e4m3_has_a_scale_for_each_expert(path, ranks):
    samples, tensors, generator = {}, {}, torch.Generator().manual_seed(0)
    for projection in SPEC.projections:
        codes = (64 * torch.randn(EXPERTS, *SPEC.shape(projection), generator=generator)).to(torch.float8_e4m3fn)
        scale = torch.linspace(0.5, 2, EXPERTS) / 1024
        samples[projection] = formats.Sample("", {}, (codes.double() * scale[:, None, None]).numpy())
        tensors[f"blk.1.ffn_{projection}_exps.weight"] = (codes.view(torch.uint8).numpy(), 43, codes.shape[-1])
        tensors[f"blk.1.ffn_{projection}_exps.scale"] = scale.numpy()
    write_gguf(path, tensors)
    layer = Layer(samples, "silu")
    spec = dataclasses.replace(SPEC, intermediate=INTERMEDIATE // ranks, tp_size=ranks)
    batch = layer.batch(7)
    total = sum(serve(path, dataclasses.replace(spec, tp_rank=rank))(*batch) for rank in range(ranks))
    assert relative_error(total, layer.expected(*batch)) <= 2e-4


def test_experts_with_no_gate_do_not_take_half_of_a_fused_tensor(path):
    tensors = gguf_layer("q4_0")[1]
    gate, up = (tensors.pop(f"blk.1.ffn_{name}_exps.weight")[0] for name in ("gate", "up"))
    tensors["blk.1.ffn_gate_up_exps.weight"] = (np.concatenate([gate, up], axis=1), "Q4_0")
    with pytest.raises(PluginError, match="its experts have a gate"):
        serve(write_gguf(path, tensors), dataclasses.replace(SPEC, activation=Activation("relu2")))


def test_fused_weights_may_have_scales_of_their_own(path):
    layer, tensors = gguf_layer("gguf_nvfp4")
    gate, up = (tensors.pop(f"blk.1.ffn_{name}_exps.weight")[0] for name in ("gate", "up"))
    tensors["blk.1.ffn_gate_up_exps.weight"] = (np.concatenate([gate, up], axis=1), "NVFP4")
    assert layer.error(serve(write_gguf(path, tensors)), *layer.batch(7)) <= TOLERANCE["precise"]


def test_too_many_ranks_for_the_blocks(path):
    spec = dataclasses.replace(SPEC, intermediate=INTERMEDIATE // 4, tp_size=4)
    with pytest.raises(
        PluginError, match=r"3 Q4_K blocks .* too few for 4 ranks. Use a tensor parallel size of at most 3"
    ):
        serve(write_gguf(path, gguf_layer("q4_k")[1]), spec)


def test_a_file_cut_anywhere_is_named_as_truncated(path):
    whole = write_gguf(path, gguf_layer("q4_0")[1]).read_bytes()
    for size in (*range(0, 500, 7), len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(PluginError, match=r"model.gguf is truncated"):
            GgufFile(path)


def test_missing_and_foreign_parts(path):
    tensors = gguf_layer("q4_0")[1]
    first = write_gguf(path, tensors, split_max_tensors=1)
    second = first.with_name("model-00002-of-00003.gguf")
    second.write_bytes(first.read_bytes())
    with pytest.raises(PluginError, match="parts that do not belong together"):
        GgufFile(first)
    second.unlink()
    with pytest.raises(PluginError, match=r"missing part: model-00002-of-00003.gguf"):
        GgufFile(first)
    with pytest.raises(PluginError, match="is one of 3 parts"):
        GgufFile(first.rename(path))


def test_what_is_not_a_file_of_experts(path):
    with pytest.raises(PluginError, match="does not exist"):
        GgufFile(path)
    with pytest.raises(PluginError, match="is a folder"):
        GgufFile(path.parent)
    path.write_text("version 1\noid sha256:00\n")
    with pytest.raises(PluginError, match="is not a GGUF file"):
        GgufFile(path)
    with pytest.raises(PluginError, match="has no routed experts"):
        GgufFile(write_gguf(path, {"output.weight": np.ones((4, 4), np.float32)}))


@pytest.mark.parametrize(
    ("name", "tensor", "kind"),
    [
        ("weight", (np.zeros((EXPERTS, WIDTH, 3 * 66), np.uint8), "TQ2_0"), "TQ2_0"),
        ("weight", np.zeros((EXPERTS, WIDTH, 8), np.float32), "F32"),
        ("offset", np.ones(EXPERTS, np.float32), "F32"),
    ],
)
def test_an_unsupported_type_is_named(name, tensor, kind, path):
    with pytest.raises(PluginError, match=f"holds blk.1.ffn_down_exps.{name} as {kind}, which is an unsupported type"):
        GgufFile(write_gguf(path, gguf_layer("q4_0")[1] | {f"blk.1.ffn_down_exps.{name}": tensor}))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"width": 512}, r"is \[4, 256, 768\], and the model needs \[4, 512, 768\]"),
        ({"total_experts": 8}, r"the model needs \[8, "),
        ({"model_layers": 24}, "it has 2 layers, and the model 24"),
        ({"name": "model.layers.0.mlp.experts"}, "it lacks blk.0.ffn_down_exps.weight"),
        ({"has_bias": True}, "it lacks blk.1.ffn_gate_exps.bias"),
        ({"activation": Activation("relu2")}, "its experts have a gate"),
    ],
)
def test_another_models_file_is_named_when_the_layer_is_declared(change, reason, path):
    loader = Loader(Settings(placement="cpu", gguf=write_gguf(path, gguf_layer("q4_0")[1])))
    with pytest.raises(PluginError, match=rf"another model's file, made-up model \(qwen3moe\): .*{reason}"):
        loader.declare(dataclasses.replace(SPEC, **change), {})


def test_another_model_of_the_same_shape_is_told_by_its_router_even_if_a_store_has_the_layer(path, tmp_path):
    own, other = (torch.nn.Linear(WIDTH, EXPERTS) for _ in range(2))
    write_gguf(path, gguf_layer("q4_0")[1] | {"blk.1.ffn_gate_inp.weight": own.weight.detach().numpy()})
    for settings in ({}, {"store": tmp_path / "store"}):
        assert serve(path, router=own, **settings).nbytes
        with pytest.raises(PluginError, match=r"another model's file.* the router of blk.1 is unrelated"):
            serve(path, router=other, **settings)
