"""--moe-dense, with a few lines standing in for an engine's layers."""

import pytest
import torch

from moe_plugin.backends.base import Options
from moe_plugin.serving.dense.packed_layers import EngineMethods, PackedLayers
from moe_plugin.util.errors import PluginError
from support.oracle import relative_error


class Base:
    pass


class Plain(Base):
    pass


class Embedding(Base):
    def embedding(self, layer, ids):
        return layer.weight[ids]


METHODS = EngineMethods(Base, Plain, Embedding)


def layer(method=Plain, shape=(48, 64), dtype=torch.bfloat16):
    module = torch.nn.Module()
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    module.weight = torch.nn.Parameter(values.to(dtype), requires_grad=False)
    module.quant_method = method()
    return module


def loaded(layers, format="int8", methods=METHODS):
    """Returns the names of the layers that were packed."""
    model = torch.nn.Module()
    model.attn = torch.nn.ModuleDict(layers)
    PackedLayers(format, Options()).take_over(model, methods)
    packed = [name for name, module in layers.items() if hasattr(module.quant_method, "apply")]
    for name in packed:
        layers[name].quant_method.process_weights_after_loading(layers[name])
    return packed


@pytest.mark.parametrize(
    ("format", "least", "most"), [("int8", 0.003, 0.012), ("int6", 0.015, 0.025), ("int4", 0.05, 0.1)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_layer_is_rounded_and_its_weight_is_freed(format, least, most, dtype):
    module = layer(dtype=dtype)
    x = torch.randn(2, 3, 64, generator=torch.Generator().manual_seed(1)).to(dtype)
    bias = torch.arange(48, dtype=dtype) / 8
    expected = (x.double() @ module.weight.double().T + bias.double()).numpy()
    loaded({"qkv_proj": module}, format)
    out = module.quant_method.apply(module, x, bias)
    assert out.dtype == dtype and least <= relative_error(out, expected) <= most
    assert module.weight.numel() == 0 and module.weight.dtype == dtype


def test_what_an_engine_reads_itself_stays_as_it_is():
    layers = {name: layer() for name in ("o_proj", "gate_up_proj", "gate", "router", "kv_b_proj", "indexer", "visual")}
    layers |= {"embed_tokens": layer(Embedding), "lm_head": layer(Embedding)}
    layers |= {"in_fp8": layer(Base), "ragged": layer(shape=(48, 40)), "stacked": layer(shape=(2, 48, 64))}
    assert loaded(layers) == ["o_proj", "gate_up_proj", "lm_head"]


def test_a_head_keeps_its_weight_for_an_embedding_or_a_draft():
    both = layer(Embedding)
    expected = both.weight[3].clone()
    loaded({"embed_tokens": both, "lm_head": both})
    assert both.quant_method.embedding(both, 3).equal(expected)
    head = layer(Embedding)
    loaded({"lm_head": head}, methods=EngineMethods(Base, Plain, Embedding, draft_takes_the_heads_weight=True))
    assert head.weight[3].equal(expected)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_is_named(value):
    module = layer()
    module.weight[5, 7] = value
    with pytest.raises(PluginError, match=r"attn\.o_proj has a weight that is NaN or infinite"):
        loaded({"o_proj": module})


def test_a_model_with_nothing_to_pack_is_refused():
    with pytest.raises(PluginError, match=r"already quantized\. Drop the flag"):
        loaded({"o_proj": layer(Base)})
