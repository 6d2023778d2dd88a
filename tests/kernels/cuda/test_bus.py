"""What kernels read from host memory and write to it, held to the bytes that must cross the bus."""

import dataclasses
import shlex

import pytest
import torch

from moe_plugin.jit import cache
from support.devices import emulated_gpu
from support.oracle import TOLERANCE, random_layer
from support.splits import Graph, padded_batch, split

EXPERTS, WIDTH, TOP_K, HELD = 40, 288, 2, range(20)
REQUEST_BYTES = 32


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4", EXPERTS, WIDTH, 32)


@pytest.fixture
def counted(gpu, emulator, monkeypatch):
    """The codec's kernels report their accesses too."""
    stock, counting = gpu.libraries, emulated_gpu.COUNTING

    def libraries(codecs):
        runtime, *others = stock(codecs)
        return [runtime, *(dataclasses.replace(each, flags=(*counting, *each.flags, "-O1")) for each in others)]

    monkeypatch.setattr(gpu, "libraries", libraries)
    return emulator


def traffic(emulator, call):
    """Bytes read, bytes written, and reads of a word that the same kernel had read."""

    def counters():
        return emulator.host_bytes_read, emulator.host_bytes_written, emulator.shared_host_reads

    before, _ = counters(), call()
    return tuple(now - then for now, then in zip(counters(), before, strict=True))


def must_cross(held, x, ids):
    """A row each way for a token that needs the CPU, every route, and the counts that change."""
    active = ids[ids >= 0]
    counts = 8 * (2 + (len(active.unique()) if ids.numel() <= 256 else EXPERTS))
    if held is None:
        return 0, counts, 0
    rows = int(((ids >= 0) & ~torch.isin(ids, torch.tensor(list(held), dtype=ids.dtype))).any(dim=1).sum())
    request = REQUEST_BYTES + 4 * (len(x) <= 16)  # a few tokens ring the bell, or answer it, themselves
    return rows * WIDTH * 4, rows * WIDTH * x.element_size() + 8 * ids.numel() + request + counts, 0


@pytest.mark.parametrize("held", [None, HELD, []], ids=["gpu", "hybrid", "cpu"])
@pytest.mark.parametrize(("tokens", "dtype"), [(1, torch.bfloat16), (16, torch.float32), (130, torch.float16)])
def test_only_what_must_cross_does(layer, held, tokens, dtype, gpu, counted):
    x, ids, weights = padded_batch(layer, tokens, TOP_K)
    experts, batch = split(layer, held), (x.to(dtype), ids, weights)
    graph, expected = Graph(gpu, experts, batch), must_cross(held, *batch[:2])
    assert traffic(counted, lambda: experts(*batch)) == expected == traffic(counted, lambda: graph(*batch))
    assert layer.error(experts, *batch) <= TOLERANCE["fast"]


@pytest.mark.parametrize(("dtype", "back"), [(torch.float32, 4), (torch.float16, 4), (torch.bfloat16, 2)])
def test_streamed_experts_are_copied_and_only_the_tokens_that_the_cpu_keeps_cross(layer, dtype, back, counted):
    experts, (x, _, weights) = split(layer, HELD, 4), layer.batch(24, TOP_K, dtype=dtype)
    ids = torch.tensor([[30, 1]] * 21 + [[30, 31], [32, 1], [33, 34]])
    routes, counts = 8 * ids.numel() + REQUEST_BYTES, 8 * (2 + 6)
    written = 3 * WIDTH * x.element_size() + 2 * routes + counts
    assert traffic(counted, lambda: experts(x, ids, weights)) == (3 * WIDTH * back, written, 0)
    assert experts._layer.route_counts().streamed == 22


@pytest.mark.exhaustive
def test_a_word_that_every_warp_reads_is_noticed(layer, emulator, monkeypatch, tmp_path):
    """A plain load, and a copy whose size the compiler cannot know."""
    name, old = "cuda/kernels/layer_kernels.cu", "  float total = sum.earlier"
    fault = """
      if (has_host_share && threadIdx.x % kWarp == 0 && *sum.host.done == 7) return;
      uint32_t copy[2] = {};
      if (has_host_share && column == 0) memcpy(copy, sum.host.x + row * sum.width, sum.width / 36);
      if (copy[0] == 7) return;
    """
    source = (cache.SOURCE_ROOT / name).read_text()
    assert source.count(old) == 1
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).write_text(source.replace(old, fault + old))

    class Faulty(emulated_gpu.EmulatedGpu):
        def libraries(self, codecs):
            runtime, *others = super().libraries(codecs)
            flags = (shlex.quote(f"-iquote{tmp_path}"), *runtime.flags, "-O1")
            return [dataclasses.replace(runtime, flags=flags), *others]

    split(layer, [])  # loads all that is not to be broken
    faulty = Faulty()
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr("moe_plugin.backends.cuda.backend.BACKEND.open", staticmethod(lambda _: faulty))
    monkeypatch.setattr(faulty, "_check_kernels", lambda *_, **__: None)
    experts, (x, ids, weights) = split(layer, []), layer.batch(3, TOP_K)
    read, written, shared = traffic(emulator, lambda: experts(x, ids, weights))
    emulator.shared_host_reads, warps = 0, 3 * WIDTH // 32
    assert (read - 4 * warps - 3 * 8, written) == must_cross([], x, ids)[:2] and shared == warps - 1


@pytest.mark.parametrize(("held", "nodes"), [(None, 4), (HELD, 5), ([], 3)], ids=["gpu", "hybrid", "cpu"])
def test_the_nodes_of_a_decoding_layer(layer, held, nodes, gpu, emulator, monkeypatch):
    monkeypatch.setattr("moe_plugin.backends.base.Layer.always_poisons", False)
    Graph(gpu, split(layer, held), layer.batch(1))
    assert emulator.graph_nodes == nodes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_inputs_of_an_odd_width_and_any_stride_reach_the_cpu(dtype, gpu):
    layer = random_layer("fp8", 3, 203, 32)
    x, ids, weights = layer.batch(5, dtype=dtype)
    columns_apart = x.to(gpu.device).T.contiguous().T
    actual = split(layer, [])(columns_apart, ids.to(gpu.device), weights.to(gpu.device)).cpu()
    assert torch.equal(actual, layer.experts()(x, ids, weights))
