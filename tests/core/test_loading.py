"""From a checkpoint's tensors to packed experts, with a few lines standing in for the engine's loader."""

import dataclasses
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_plugin.errors import PluginError
from moe_plugin.machine import memory as host_memory
from moe_plugin.serving.takeover import Takeover
from moe_plugin.settings import Settings
from support import memory
from support.checkpoints import DIALECTS
from support.loading import EXPERTS, Checkpoint
from support.oracle import TOLERANCE, same_bits


@pytest.mark.parametrize("dialect", DIALECTS)
@pytest.mark.parametrize("activation", ["silu", "relu2"])
def test_every_dialect_gated_and_ungated(dialect, activation):
    checkpoint = Checkpoint(dialect, activation=activation)
    experts = checkpoint.serve(precision="precise")
    assert experts.kernel.split("/")[0] == DIALECTS[dialect][0]
    assert checkpoint.layer.error(experts, *checkpoint.layer.batch(9)) <= 2e-4  # tight enough to see a rounded scale
    assert experts.nbytes <= 1.05 * sum(tensor.nbytes for tensor in checkpoint.tensors.values())


def test_a_layer_keeps_nothing_of_the_one_whose_staging_it_reuses():
    first, second, takeover = Checkpoint("ct-int4"), Checkpoint("ct-int4"), Takeover(Settings(placement="cpu"))
    first.tensors = {key: tensor.flip(0) for key, tensor in first.tensors.items()}
    for checkpoint in (first, second):
        checkpoint.load(takeover.add(checkpoint.spec, checkpoint.declare()))
    batch = first.layer.batch(5)
    for checkpoint, served in zip((first, second), takeover.layers, strict=True):
        assert same_bits(served.experts(*batch), checkpoint.serve()(*batch))


def test_layers_written_from_many_threads_at_once():
    checkpoint, takeover = Checkpoint("ct-int4"), Takeover(Settings(placement="cpu"))
    layers = [takeover.add(checkpoint.spec, checkpoint.declare()) for _ in range(30)]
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
        ("fp8", "weight_scale_inv", torch.uint8),
    ],
)
def test_codes_are_never_taken_for_floats_nor_floats_for_codes(dialect, suffix, dtype):
    checkpoint = Checkpoint(dialect)
    declared = checkpoint.declare()
    checkpoint.tensors = {key: t.to(dtype) if key[2] == suffix else t for key, t in checkpoint.tensors.items()}
    with pytest.raises(PluginError, match=f"w13_{suffix} .* of {dtype} in place of .* does not match its config.json"):
        checkpoint.serve(declared)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dummy_weights_have_the_formats_size_and_give_finite_outputs(dialect):
    checkpoint, takeover = Checkpoint(dialect), Takeover(Settings(placement="cpu"))
    served = takeover.add(dataclasses.replace(checkpoint.spec, is_dummy=True), checkpoint.declare())
    takeover.complete()
    output, real = served.experts(*checkpoint.layer.batch(5)), checkpoint.serve()
    assert (served.experts.kernel, served.experts.nbytes) == (real.kernel, real.nbytes)
    assert output.half().isfinite().all() and output.any()


def test_both_nvfp4_dialects_give_the_same_bits():
    modelopt, compressed = Checkpoint("nvfp4"), Checkpoint("ct-nvfp4")
    gate, up = ([float(modelopt.tensors[name, e, "weight_scale_2"]) for e in range(EXPERTS)] for name in ("gate", "up"))
    assert gate != up
    batch = modelopt.layer.batch(5)
    assert same_bits(modelopt.serve()(*batch), compressed.serve()(*batch))


@pytest.mark.parametrize("dialect", ["fp16", "awq"])
def test_the_engines_dtype_does_not_round_the_checkpoint(dialect):
    checkpoint = Checkpoint(dialect)
    declared = {
        name: tensor.bfloat16() if tensor.is_floating_point() else tensor
        for name, tensor in checkpoint.declare().items()
    }
    batch = checkpoint.layer.batch(5)
    assert same_bits(checkpoint.serve(declared)(*batch), checkpoint.serve()(*batch))


@pytest.mark.parametrize(("format", "bound"), [("int8", 0.015), ("int4", 0.2)])
def test_quantizing_while_loading(format, bound, log):
    checkpoint = Checkpoint("bf16")
    experts = checkpoint.serve(quantize=format, precision="precise", threads=3)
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
    checkpoint.spec = dataclasses.replace(checkpoint.spec, expert_ids=(10, 12, 14))
    del checkpoint.tensors[projection, 1, suffix]
    with pytest.raises(
        PluginError, match=f"lacks the {projection} projection's {suffix} .* expert 12 of model.layers.7"
    ):
        checkpoint.serve()


def test_a_tensor_that_is_too_small_is_named():
    checkpoint = Checkpoint("bf16")
    declared = checkpoint.declare()
    checkpoint.tensors["up", 2, "weight"] = checkpoint.tensors["up", 2, "weight"][:-1]
    with pytest.raises(PluginError, match=r"only a part of the up projection's weight .* expert 2"):
        checkpoint.serve(declared)


def test_scales_of_two_types_in_one_layer_are_not_rounded_to_one():
    checkpoint = Checkpoint("ct-int4")
    checkpoint.tensors["down", 1, "weight_scale"] = checkpoint.tensors["down", 1, "weight_scale"].float()
    with pytest.raises(PluginError, match=r"w2_weight_scale both as torch.bfloat16 and as torch.float32"):
        checkpoint.serve()


def test_a_tensor_given_twice_does_not_make_up_for_a_missing_one():
    checkpoint = Checkpoint("bf16")
    takeover = Takeover(Settings(placement="cpu"))
    served = takeover.add(checkpoint.spec, checkpoint.declare())
    del checkpoint.tensors["down", 0, "weight"]
    checkpoint.load(served)
    checkpoint.load(served)
    with pytest.raises(PluginError, match="lacks the down projection's weight"):
        takeover.complete()


def test_weights_can_be_neither_read_back_nor_loaded_again():
    checkpoint = Checkpoint("bf16")
    served = Takeover(Settings(placement="cpu")).add(checkpoint.spec, checkpoint.declare())
    with pytest.raises(PluginError, match="may only fill"):
        served.parameters["w2_weight"].clone()
    with pytest.raises(PluginError, match=r"expected a piece of w2_weight of shape \[256, 512\], got \[512\]"):
        served.parameters["w2_weight"][0].copy_(torch.ones(512))
    checkpoint.load(served)
    with pytest.raises(PluginError, match="cannot be reloaded"):
        checkpoint.load(served)


@pytest.mark.parametrize(
    ("dialect", "config"),
    [("gptq", {"desc_act": True}), ("ct-int4", {"config_groups": {"group_0": {"weights": {"actorder": "group"}}}})],
)
def test_activation_order_is_refused_by_name(dialect, config):
    checkpoint = Checkpoint(dialect)
    checkpoint.spec = dataclasses.replace(checkpoint.spec, quantization=checkpoint.spec.quantization | config)
    with pytest.raises(PluginError, match="activation-ordered GPTQ"):
        checkpoint.serve()


def test_an_unknown_tensor_or_width_is_refused_by_name():
    checkpoint = Checkpoint("ct-int4")
    declared = checkpoint.declare()
    with pytest.raises(PluginError, match=r"weight_rotation \(bfloat16\), which is not a supported format"):
        checkpoint.serve(declared | {"w2_weight_rotation": declared["w2_weight_scale"]})
    two_bits = {name: tensor.chunk(2, dim=2)[0] for name, tensor in declared.items() if "packed" in name}
    with pytest.raises(PluginError, match="no 2-bit integer format"):
        checkpoint.serve(declared | two_bits)


def test_what_stops_the_server_does_so_before_any_weight_is_read(monkeypatch):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("the checkpoint was read"))
    with pytest.raises(PluginError, match="already quantized"):
        Checkpoint("ct-int4").serve(quantize="int8")
    with pytest.raises(PluginError, match=r"multiples of 32, but .* is 256 x 48"):
        Checkpoint("bf16", intermediate=48).serve(quantize="int4")
    with pytest.raises(PluginError, match="gpt2 has no MoE layer"):
        Takeover(Settings(placement="cpu")).require_layers("gpt2")
    monkeypatch.setattr(host_memory, "available_bytes", lambda: 2**20)
    with pytest.raises(MemoryError, match=r"need 4.5 MiB of RAM, but 1.0 MiB .* add --moe-quantize int4"):
        Checkpoint("bf16").serve()


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_loading_peaks_below_the_packed_size_plus_two_layers(quantize):
    checkpoint = Checkpoint("bf16", 2048, 3072)
    layer_bytes = sum(tensor.nbytes for tensor in checkpoint.tensors.values())
    takeover = Takeover(Settings(placement="cpu", quantize=quantize))
    gc.collect()
    gc.disable()  # nothing may wait for the collector
    try:
        memory.reset_peak()
        before = memory.resident_bytes()
        for served in [takeover.add(checkpoint.spec, checkpoint.declare()) for _ in range(8)]:
            checkpoint.load(served)
        packed = sum(layer.experts.nbytes for layer in takeover.layers)
        assert packed <= memory.peak_resident_bytes() - before <= packed + 2 * layer_bytes
        takeover.complete()
        assert memory.resident_bytes() - before <= packed + layer_bytes / 2
    finally:
        gc.enable()
