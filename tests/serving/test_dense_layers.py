"""Packed dense layers, with a few lines standing in for an engine's layers and its loader."""

import functools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moe_plugin.backends.base import Options
from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix, StoredRows
from moe_plugin.core.formats import FORMATS
from moe_plugin.serving.dense.layers import DenseLayers, EngineMethods
from moe_plugin.serving.dense.method import follow_shared_weights
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.util.errors import PluginError
from support import formats
from support.oracle import TOLERANCE, relative_error


class Base:
    def create_weights(self, layer, columns, rows, input_size, output_size, params_dtype):
        layer.weight = torch.nn.Parameter(torch.zeros(sum(rows), columns, dtype=params_dtype), requires_grad=False)


class Plain(Base):
    pass


class Embedding(Base):
    pass


class Layer(torch.nn.Module):
    weight_loader = None

    def __call__(self, x, bias=None):
        return self.quant_method.apply(self, x, bias)


class VocabParallelEmbedding(Layer):
    def __call__(self, ids):
        return self.quant_method.embedding(self, ids)


class ParallelLMHead(Layer):
    pass


class Engine:
    def __init__(self, choice=None, dtype=torch.bfloat16, reads_vocabulary=False, is_dummy=False, width=None):
        methods = EngineMethods(Base, Plain, Embedding, lambda layer: layer.prefix, reads_vocabulary, width)
        self.dense = DenseLayers(choice, None, Options("precise"), EngineDevice(), methods, is_dummy)
        self.model = torch.nn.Module()
        self.dtype = dtype

    def add(self, name, shape=(48, 64), kind=Layer, method=None):
        layer = kind()
        layer.prefix = name
        layer.quant_method = (method or (Plain if kind is Layer else Embedding))()
        sizes = (shape[1], [shape[0]], shape[1], shape[0], self.dtype)
        self.dense.create_weights(Base.create_weights, layer.quant_method, layer, *sizes)
        self.model.add_module(name, layer)
        return layer

    def built(self):
        self.dense.note_model(self.model)


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@functools.cache
def stored(case, rows, columns=512):
    """Returns a matrix of a file, and its values by the tests' own decoder."""
    sample = formats.sample(case, (1, rows, columns), seed=rows)
    data = sample.weight()._expert(0).data
    return FileMatrix.of(StoredRows(FORMATS[sample.format], data), columns), torch.from_numpy(sample.values[0])


def error(layer, values):
    x = random(5, values.shape[1], dtype=torch.float32)
    return relative_error(layer(x), (x.double() @ values.double().T).numpy())


@pytest.mark.parametrize(
    ("choice", "least", "most"), [("int8", 0.003, 0.012), ("int6", 0.015, 0.03), ("int4", 0.05, 0.1)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_layer_is_rounded_as_its_pieces_arrive(choice, least, most, dtype):
    engine = Engine(choice, dtype)
    layer = engine.add("qkv_proj")
    engine.built()
    expected_bytes = engine.dense.expected_bytes
    values = random(48, 64, dtype=dtype)
    buffer = torch.empty(16, 64, dtype=dtype)  # some loaders reuse theirs
    for first in (32, 0, 16):
        layer.weight.data.narrow(0, first, 16).copy_(buffer.copy_(values[first : first + 16]))
    engine.dense.finish()
    x = random(2, 3, 64, dtype=dtype)
    bias = torch.arange(48, dtype=dtype) / 8
    out = layer(x, bias)
    expected = (x.double() @ values.double().T + bias.double()).numpy()
    assert out.dtype == dtype and least <= relative_error(out, expected) <= most
    assert layer.weight.shape == (0, 64) and not layer.weight.is_floating_point()
    assert expected_bytes == 48 * 2 * {"int8": 34, "int6": 26, "int4": 18}[choice]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_fused_layer_keeps_the_types_of_its_parts(mode):
    with mode():
        engine = Engine()
        layer = engine.add("qkv_proj", (75, 512))
        engine.built()
        (q, q_values), (k, k_values), (v, v_values) = map(stored.__wrapped__, ("q4_k", "q4_k", "q6_k"), (80, 40, 30))
        order = torch.randperm(40, generator=torch.Generator().manual_seed(0))
        joined = torch.cat([q.chunk(2)[1].clone(), k.index_select(0, order).narrow(0, 20, 20).contiguous()])
        layer.weight.data[:60].copy_(joined.to(torch.float16))
        layer.weight.data[60:].copy_(v.split([15, 15])[0])
        engine.dense.finish()
    assert layer.packed_product.linear.kernel.startswith("q4_k+q6_k/")
    assert error(layer, torch.cat([q_values[40:], k_values[order[20:]], v_values[:15]])) <= TOLERANCE["precise"]
    assert error(layer, torch.cat([q_values[40:], k_values[20:], v_values[:15]])) > 0.1


@given(case=st.sampled_from(["q4_k", "q8_0", "iq4_ks"]), choice=st.sampled_from([None, "expand"]), data=st.data())
def test_any_share_of_reordered_columns(case, choice, data):
    """As Qwen3.5's `out_proj` has over several ranks. Heads are narrower than some blocks."""
    matrix, values = stored(case, 24)
    heads = data.draw(st.permutations(range(8)) | st.just(list(range(8))))
    order = torch.arange(512).view(8, 64)[heads].flatten()
    first = 32 * data.draw(st.integers(0, 15))
    width = 32 * data.draw(st.integers(1, 16 - first // 32))
    engine = Engine(choice, torch.float32)
    layer = engine.add("out_proj", (24, width))
    engine.built()
    layer.weight.data.copy_(matrix.index_select(1, order).narrow(1, first, width))
    engine.dense.finish()
    assert error(layer, values[:, order[first : first + width]]) <= TOLERANCE["precise"]


def test_whole_blocks_are_reordered_without_touching_the_inputs():
    weights, inputs = stored("q8_0", 24)[0].index_select(1, torch.arange(512).view(8, 64).flip(0).flatten()).packable()
    assert inputs is None and weights[0]._shape == (1, 24, 512)


def test_padding_gives_zeros():
    """SGLang pads sizes on a CPU."""
    engine = Engine()
    wide = engine.add("down_proj", (24, 544))
    tall = engine.add("gate_up_proj", (64, 512))
    engine.built()
    matrix, values = stored("q4_k", 24)
    wide.weight.data[:, 512:].zero_()
    wide.weight.data[:, :512].copy_(matrix)
    for first in (0, 32):
        tall.weight.data[first : first + 24].copy_(matrix)
        tall.weight.data[first + 24 : first + 32].fill_(0)
    engine.dense.finish()
    assert error(wide, torch.nn.functional.pad(values, (0, 32))) <= TOLERANCE["precise"]
    assert error(tall, torch.nn.functional.pad(values, (0, 0, 0, 8)).repeat(2, 1)) <= TOLERANCE["precise"]


def test_an_operation_that_needs_values_gets_them():
    matrix, values = stored("q6_k", 30)
    assert (matrix.float() * 2).equal(values.float() * 2)
    assert matrix.T.contiguous().equal(values.bfloat16().T)
    with pytest.raises(PluginError, match=r"as torch\.int32"):
        torch.empty(30, 512, dtype=torch.int32).copy_(matrix)
    with pytest.raises(PluginError, match="in place"):
        matrix.mul_(2)


@pytest.mark.parametrize("is_one_layer", [False, True])
def test_a_tied_head_shares_the_embeddings_bytes(is_one_layer):
    engine = Engine(dtype=torch.float32)
    embedding = engine.add("embed_tokens", (64, 512), VocabParallelEmbedding)
    head = engine.model.lm_head = embedding if is_one_layer else engine.add("lm_head", (64, 512), ParallelLMHead)
    head.quant_method.tie_weights(head, embedding)
    engine.built()
    matrix, values = stored("q6_k", 30)
    embedding.weight[:30].data.copy_(matrix)
    embedding.weight[30:].data.fill_(0)
    engine.dense.finish()
    ids = torch.tensor([[29, 0], [3, 3]])
    assert relative_error(embedding(ids), values[ids].numpy()) <= 1e-6
    assert error(functools.partial(Layer.__call__, head), torch.nn.functional.pad(values, (0, 0, 0, 34))) <= 1e-3
    assert embedding.packed_table is head.packed_product.linear and head.weight is embedding.weight


@pytest.mark.parametrize("embedding_method", [Embedding, Base])
def test_a_quantized_head_leaves_its_embedding_exact(embedding_method):
    engine = Engine("int4")
    embedding = engine.add("embed_tokens", kind=VocabParallelEmbedding, method=embedding_method)
    head = engine.add("lm_head", kind=ParallelLMHead)
    head.weight = embedding.weight
    engine.built()
    values = random(48, 64)
    embedding.weight.data.copy_(values)
    engine.dense.finish()
    assert 0.05 <= error(head, values) <= 0.11
    ids = torch.tensor([7, 47])
    assert (embedding(ids) if embedding_method is Embedding else embedding.weight[ids]).equal(values[ids])


def test_what_an_engine_reads_itself_stays_as_it_is():
    engine = Engine("int8", reads_vocabulary=True)
    layers = [
        engine.add(name) for name in ("o_proj", "gate_up_proj", "gate", "router", "kv_b_proj", "indexer", "visual")
    ]
    layers += [engine.add("lm_head", kind=ParallelLMHead), engine.add("fp8", method=Base), engine.add("odd", (48, 40))]
    assert [layer.prefix for layer in layers if hasattr(layer.quant_method, "apply")] == ["o_proj", "gate_up_proj"]


def test_a_dummy_load_makes_weights_up():
    engine = Engine("int8", is_dummy=True)
    layer = engine.add("o_proj")
    engine.built()
    engine.dense.finish()
    assert 0 < layer(random(3, 64)).abs().max() < 1


@pytest.mark.parametrize(
    ("load", "message"),
    [
        (lambda weight: None, r"nothing fills o_proj\.weight from its row 0 on"),
        (lambda weight: weight[:32].copy_(random(32, 64)), "from its row 32 on"),
        (lambda weight: weight[:, :32].copy_(random(48, 32)), "from its row 0 on"),
        (lambda weight: [part.copy_(random(48, 32)) for part in weight.chunk(2, 1)], "cannot be packed"),
        (lambda weight: weight.copy_(random(48, 64))[16:].copy_(random(32, 64)), "cannot be packed"),
        (lambda weight: weight.copy_(random(1, 64)), r"expected a piece of \[48, 64\] floats"),
        (lambda weight: weight.copy_(random(48, 64, dtype=torch.float8_e4m3fn)), "float8"),
        (lambda weight: weight.copy_(random(48, 64).fill_diagonal_(torch.nan)), "o_proj has a weight that is NaN"),
        (lambda weight: weight.copy_(random(48, 64).fill_diagonal_(-torch.inf)), "NaN or infinite"),
    ],
)
def test_a_weight_that_is_not_whole_or_not_finite_is_named(load, message):
    engine = Engine("int8")
    layer = engine.add("o_proj")
    engine.built()
    with pytest.raises(PluginError, match=message):
        load(layer.weight.data)
        engine.dense.finish()


def test_a_model_with_nothing_to_quantize_is_refused():
    engine = Engine("int8")
    engine.add("o_proj", method=Base)
    engine.add("embed_tokens", kind=VocabParallelEmbedding)
    with pytest.raises(PluginError, match=r"already quantized\. Drop the flag"):
        engine.built()


def test_a_table_with_no_name_is_left_to_the_engine_unless_it_has_the_models_width():
    engine = Engine(width=64)
    embedding = engine.add("embed_tokens", kind=VocabParallelEmbedding)
    ngrams = engine.add("table", (480, 32), VocabParallelEmbedding)
    assert type(ngrams.quant_method) is Embedding and type(embedding.quant_method) is not Embedding


def test_a_draft_that_takes_only_the_weights_of_the_embedding_and_the_head_computes_as_the_model_does():
    engine = Engine("int8")
    embedding = engine.add("embed_tokens", kind=VocabParallelEmbedding)
    head = engine.add("lm_head", kind=ParallelLMHead)
    engine.built()
    for layer in (embedding, head):
        layer.weight.data.copy_(random(48, 64))
    engine.dense.finish()
    draft = torch.nn.ModuleList([VocabParallelEmbedding(), ParallelLMHead(), Layer()])
    draft[0].weight = embedding.weight
    draft[1].weight = head.weight
    follow_shared_weights(draft, engine.model)
    assert draft[0](torch.tensor([3, 1])).equal(random(48, 64)[[3, 1]])
    assert draft[1](random(2, 64)).equal(head(random(2, 64))) and not hasattr(draft[2], "quant_method")
