"""From a checkpoint's tensors to packed experts, with a few lines standing in for the engine's loader."""

import copy
import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.host import memory as host_memory
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading import parameters
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.util.errors import PluginError
from support import memory
from support.models.checkpoints import DIALECTS
from support.oracle import TOLERANCE, same_bits
from support.serving.loading import EXPERTS, Checkpoint


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_every_dialect_gated_and_ungated(dialect, activation):
    checkpoint = Checkpoint(dialect, activation=activation)
    experts = checkpoint.serve(precision="precise")
    assert experts.kernel.split("/")[0] == DIALECTS[dialect][0]
    assert checkpoint.layer.error(experts, *checkpoint.layer.batch(9)) <= 2e-4  # tight enough to see a rounded scale
    assert experts.nbytes <= 1.05 * sum(tensor.nbytes for tensor in checkpoint.tensors.values())


def test_a_layer_keeps_nothing_of_the_one_whose_staging_it_reuses():
    first, second, loader = Checkpoint("ct-int4"), Checkpoint("ct-int4"), Loader(Settings(placement="cpu"))
    first.tensors = {key: tensor.flip(0) for key, tensor in first.tensors.items()}
    for checkpoint in (first, second):
        checkpoint.load(loader.declare(checkpoint.shard, checkpoint.declare()))
    batch = first.layer.batch(5)
    for checkpoint, served in zip((first, second), loader.layers, strict=True):
        assert same_bits(served.experts(*batch), checkpoint.serve()(*batch))


def test_layers_written_from_many_threads_at_once():
    checkpoint, loader = Checkpoint("ct-int4"), Loader(Settings(placement="cpu"))
    layers = [loader.declare(checkpoint.shard, checkpoint.declare()) for _ in range(30)]
    with ThreadPoolExecutor(16) as executor:
        writes = [executor.submit(checkpoint.load, served, [key]) for served in layers for key in checkpoint.tensors]
    assert not any(write.exception() for write in writes)
    batch = checkpoint.layer.batch(5)
    expected = checkpoint.serve()(*batch)
    assert all(same_bits(served.experts(*batch), expected) for served in layers)


@pytest.mark.parametrize(
    ("dialect", "suffix", "dtype"),
    [
        ("bf16", "weight", torch.float8_e4m3fn),
        ("fp8", "weight", torch.bfloat16),
        ("fp8", "weight", torch.float8_e5m2),
        ("fp8", "weight_scale_inv", torch.uint8),
    ],
)
def test_codes_are_never_taken_for_floats_nor_floats_for_codes(dialect, suffix, dtype):
    checkpoint = Checkpoint(dialect)
    checkpoint.tensors = {key: t.to(dtype) if key[2] == suffix else t for key, t in checkpoint.tensors.items()}
    with pytest.raises(PluginError, match=f"w13_{suffix} .* of {dtype} in place of .* does not match its config.json"):
        checkpoint.serve()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dummy_weights_have_the_formats_size_and_give_finite_outputs(dialect):
    checkpoint, loader = Checkpoint(dialect), Loader(Settings(placement="cpu"))
    served = loader.declare(dataclasses.replace(checkpoint.shard, is_dummy=True), checkpoint.declare())
    loader.complete()
    output, real = served.experts(*checkpoint.layer.batch(5)), checkpoint.serve()
    assert (served.experts.kernel, served.experts.nbytes) == (real.kernel, real.nbytes)
    assert output.half().isfinite().all() and output.any()


def test_both_nvfp4_dialects_give_the_same_bits():
    modelopt, compressed = Checkpoint("nvfp4"), Checkpoint("ct-nvfp4")
    gate, up = ([float(modelopt.tensors[name, e, "weight_scale_2"]) for e in range(EXPERTS)] for name in ("gate", "up"))
    assert gate != up
    batch = modelopt.layer.batch(5)
    assert same_bits(modelopt.serve()(*batch), compressed.serve()(*batch))


def test_the_engines_dtype_does_not_round_the_checkpoint():
    checkpoint = Checkpoint("fp16")
    checkpoint.shard = dataclasses.replace(checkpoint.shard, quantization=Quantization({}, torch.bfloat16))
    experts = checkpoint.serve(precision="precise")
    assert experts.kernel.startswith("fp16/") and checkpoint.layer.error(experts, *checkpoint.layer.batch(5)) <= 2e-4


@pytest.mark.parametrize(("target", "format", "bound"), [("int8", "int8", 0.015), ("int4", "iq4_nl", 0.16)])
def test_quantizing_while_loading(target, format, bound, log):
    checkpoint = Checkpoint("bf16")
    experts = checkpoint.serve(quantize=target, precision="precise", threads=3)
    assert TOLERANCE["precise"] < checkpoint.layer.error(experts, *checkpoint.layer.batch(9)) <= bound
    (line,) = (message for message in log.messages if "took over" in message)
    assert line.startswith(
        f"moe-plugin: took over 1 MoE layers of 3 experts: format {format}, kernel {experts.kernel}, 3 threads"
    )
    assert line.endswith("MiB of RAM")


@pytest.mark.parametrize("projection", ["gate", "up", "down"])
@pytest.mark.parametrize(
    ("dialect", "suffix"), [("ct-int4", "weight_scale"), ("awq", "qzeros"), ("nvfp4", "weight_scale_2")]
)
def test_a_missing_tensor_is_named(projection, dialect, suffix):
    checkpoint = Checkpoint(dialect)
    checkpoint.shard = dataclasses.replace(checkpoint.shard, expert_ids=(10, 12, 14))
    del checkpoint.tensors[projection, 1, suffix]
    with pytest.raises(
        PluginError, match=f"lacks the {projection} projection's {suffix} .* expert 12 of model.layers.7"
    ):
        checkpoint.serve()


def test_a_tensor_that_is_too_small_is_named():
    checkpoint = Checkpoint("bf16")
    checkpoint.tensors["up", 2, "weight"] = checkpoint.tensors["up", 2, "weight"][:-1]
    with pytest.raises(PluginError, match=r"only a part of the up projection's weight .* expert 2"):
        checkpoint.serve()


def test_scales_of_two_types_in_one_layer_are_not_rounded_to_one():
    checkpoint = Checkpoint("ct-int4")
    checkpoint.tensors["down", 1, "weight_scale"] = checkpoint.tensors["down", 1, "weight_scale"].float()
    with pytest.raises(PluginError, match=r"w2_weight_scale both as torch.bfloat16 and as torch.float32"):
        checkpoint.serve()


def test_a_tensor_given_twice_does_not_make_up_for_a_missing_one():
    checkpoint = Checkpoint("bf16")
    loader = Loader(Settings(placement="cpu"))
    served = loader.declare(checkpoint.shard, checkpoint.declare())
    del checkpoint.tensors["down", 0, "weight"]
    checkpoint.load(served)
    checkpoint.load(served)
    with pytest.raises(PluginError, match="lacks the down projection's weight"):
        loader.complete()


@pytest.mark.parametrize("region", [(1,), (slice(1, 3),), (1, slice(0, 8))], ids=str)
def test_other_values_for_what_has_been_written_are_refused(region):
    checkpoint = Checkpoint("bf16")
    served = Loader(Settings(placement="cpu")).declare(checkpoint.shard, checkpoint.declare())
    checkpoint.load(served, [("down", 1, "weight")])
    target = served.parameters["w2_weight"][region]
    with pytest.raises(PluginError, match=r"got w2_weight twice for expert 1 .* Remove the stale tensor"):
        target.copy_(torch.ones(target.shape))


@pytest.mark.parametrize(
    ("stated", "written", "suffix", "message"),
    [
        ("gptq", "gptq-zero", "qzeros", "qzeros holds zero points, though its config says that it is symmetric"),
        ("ct-int4", "ct-int4-zero", "weight_zero_point", "weight_zero_point holds zero points"),
        ("quark-int4", "quark-int4-zero", "weight_zero_point", "weight_zero_point holds zero points"),
        ("gptq", "gptq", "g_idx", "g_idx shows activation ordering"),
        ("gptq", "gptq-g16", "scales", r"scales has the shape \[32, 256\], and its config gives \[4, 256\]"),
    ],
)
def test_a_tensor_that_contradicts_the_config_is_refused(stated, written, suffix, message):
    shard = Checkpoint(stated).shard
    _, declared = parameters.declare(Loader(Settings(placement="cpu")), shard, lambda *_: True)
    parameter = declared[f"w2_{suffix}"]
    matrix = torch.randn(256, 512, generator=torch.Generator().manual_seed(0))
    if (sound := DIALECTS[stated][1](matrix)[0].get(suffix)) is not None:
        assert parameter.weight_loader(parameter, sound)
    with pytest.raises(PluginError, match=message):
        parameter.weight_loader(parameter, DIALECTS[written][1](matrix)[0][suffix].flip(0))


def test_weights_can_be_neither_read_back_nor_loaded_again():
    checkpoint = Checkpoint("bf16")
    served = Loader(Settings(placement="cpu")).declare(checkpoint.shard, checkpoint.declare())
    with pytest.raises(PluginError, match="may only fill"):
        served.parameters["w2_weight"].clone()
    with pytest.raises(PluginError, match=r"expected a piece of w2_weight of shape \[256, 512\], got \[512\]"):
        served.parameters["w2_weight"][0].copy_(torch.ones(512))
    checkpoint.load(served)
    with pytest.raises(PluginError, match="cannot be reloaded"):
        checkpoint.load(served)


@pytest.mark.parametrize(
    ("dialect", "config"),
    [("gptq", {"desc_act": True}), ("ct-int4", {"actorder": "group"})],
)
def test_activation_order_is_refused_by_name(dialect, config):
    format, write, usual = copy.deepcopy(DIALECTS[dialect])
    (usual["config_groups"]["group_0"]["weights"] if "config_groups" in usual else usual).update(config)
    checkpoint = Checkpoint((format, write, usual))
    with pytest.raises(PluginError, match="activation-ordered GPTQ"):
        checkpoint.serve()


def test_an_unknown_width_is_refused_by_name():
    format, write, config = DIALECTS["gptq"]
    with pytest.raises(PluginError, match=r"gptq with bits=2.* is none of those"):
        Checkpoint((format, write, config | {"bits": 2})).serve()


@pytest.mark.parametrize("dialect", ["gptq", "gptq-zero", "gptq-int8", "awq"])
@pytest.mark.parametrize("intermediate", [192, 704])
def test_a_short_last_group_is_served(dialect, intermediate):
    checkpoint = Checkpoint(dialect, intermediate=intermediate)
    assert checkpoint.layer.error(checkpoint.serve(precision="precise"), *checkpoint.layer.batch(9)) <= 2e-4


def test_a_rule_that_gives_the_experts_zero_points_is_honoured():
    _, write, _ = DIALECTS["gptq-zero"]
    for rules, is_right in (({r"+:.*\.experts.*": {"sym": False}}, True), ({}, False)):
        checkpoint = Checkpoint(("int4", write, DIALECTS["gptq"][2] | {"dynamic": rules}))
        error = checkpoint.layer.error(checkpoint.serve(precision="precise"), *checkpoint.layer.batch(9))
        assert (error <= 2e-4) == is_right


def test_biases_that_the_model_lacks_must_be_zeros():
    _, declared = parameters.declare(Loader(Settings(placement="cpu")), Checkpoint("gptq").shard, None)
    bias = declared["w2_bias"]
    bias.weight_loader(bias, torch.zeros(256))
    with pytest.raises(PluginError, match=r"has biases for model.layers.7"):
        bias.weight_loader(bias, torch.ones(256))


def test_an_engine_may_note_the_layout_of_a_stand_in_as_of_a_meta_tensor():
    _, declared = parameters.declare(Loader(Settings(placement="cpu")), Checkpoint("bf16").shard, None)
    parameter = declared["w2_weight"]
    assert parameter.untyped_storage().data_ptr() == 0
    assert parameter.data.to("meta").shape == (EXPERTS, 256, 512)
    with pytest.raises(PluginError, match="may only fill"):
        parameter.data.to(torch.float32)


@pytest.mark.parametrize(("dialect", "intermediate"), [*((each, 512) for each in DIALECTS), ("gptq", 192)])
def test_a_dialect_knows_the_ram_that_it_will_take(dialect, intermediate):
    shard = (checkpoint := Checkpoint(dialect, intermediate=intermediate)).shard
    dialects = shard.quantization.of_experts(shard.name, EXPERTS, shard.projections)
    planned = EXPERTS * sum(each.packed_bytes(*shard.shape(name)) for name, each in dialects.items())
    assert planned == pytest.approx(checkpoint.serve().nbytes, rel=0.005)


def test_what_stops_the_server_does_so_before_any_weight_is_read(monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("the checkpoint was read"))
    with pytest.raises(PluginError, match="already quantized"):
        Checkpoint("ct-int4").serve(quantize="int8")
    with pytest.raises(PluginError, match=r"multiples of 32, but .* is 256 x 48"):
        Checkpoint("bf16", intermediate=48).serve(quantize="int4")
    with pytest.raises(PluginError, match="gpt2 has no MoE layer"):
        Loader(Settings(placement="cpu")).require_layers("gpt2")
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 2**20)
    with pytest.raises(MemoryError, match=r"need 4.5 MiB of RAM, but 1.0 MiB .* add --moe-quantize int4"):
        Checkpoint("bf16").serve()


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_loading_peaks_below_the_packed_size_plus_two_layers(quantize):
    checkpoint = Checkpoint("bf16", 2048, 3072)
    layer_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    loader = Loader(Settings(placement="cpu", quantize=quantize))
    gc.collect()
    gc.disable()  # nothing may wait for the collector
    try:
        memory.reset_peak()
        before = memory.resident_bytes()
        for served in [loader.declare(checkpoint.shard, checkpoint.declare()) for _ in range(8)]:
            checkpoint.load(served)
        packed = sum(layer.experts.nbytes for layer in loader.layers)
        assert packed <= memory.peak_resident_bytes() - before <= packed + 2 * layer_bytes
        loader.complete()
        assert memory.resident_bytes() - before <= packed + layer_bytes / 2
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("dialect", "suffix", "value", "settings"),
    [
        ("ct-int4", "weight_scale", torch.nan, {}),
        ("bf16", "weight", -torch.inf, {}),
        ("bf16", "weight", torch.inf, {"quantize": "int4"}),
        ("bf16", "weight", torch.nan, {"quantize": "int8"}),
    ],
)
def test_a_number_that_is_not_finite_is_named(dialect, suffix, value, settings):
    checkpoint = Checkpoint(dialect)
    checkpoint.tensors["down", 1, suffix][7, 1] = value
    with pytest.raises(PluginError, match=r"down projection of expert 1 of model.layers.7.* is NaN or infinite"):
        checkpoint.serve(**settings)


@pytest.mark.parametrize(("dialect", "format"), [("ct-int4", "iq4_nl"), ("fp8", "bf16")])
def test_a_drafts_16_bit_experts_are_rounded_beside_smaller_ones(dialect, format):
    loader = Loader(Settings(placement="cpu"))
    for checkpoint, is_draft in ((Checkpoint(dialect), False), (Checkpoint("bf16"), True)):
        served = loader.declare(dataclasses.replace(checkpoint.shard, is_draft=is_draft), checkpoint.declare())
        loader.prepare()
        checkpoint.load(served)
    loader.report()
    assert served.experts.kernel.startswith(f"{format}/")
    assert checkpoint.layer.error(served.experts, *checkpoint.layer.batch(5)) <= 0.25
