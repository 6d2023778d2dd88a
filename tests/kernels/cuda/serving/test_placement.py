"""What a worker puts on its GPU, and when."""

import dataclasses

import pytest

from moe_plugin.backends.cuda import backend as gpu_module
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from support.oracle import TOLERANCE
from support.serving.loading import Checkpoint
from support.splits import Graph

ON_CUDA = EngineDevice(is_cuda=True, uses_graphs=True)
EXPERT_BYTES = 3 * (64 * 64 * 9 // 16 + 64)


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint("ct-int4", 64, 64)


def declared(checkpoint, layers=2, engine=ON_CUDA, spec=None, **settings):
    loader = Loader(Settings(**settings), engine=engine)
    for _ in range(layers):
        loader.declare(spec or checkpoint.shard, checkpoint.declare())
    loader.prepare()
    return loader


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({"placement": "cpu"}, [0, 0]),
        ({"placement": "gpu"}, [3, 3]),
        *(
            ({"placement": "hybrid", "gpu_experts": amount, "adapt": "off"}, counts)
            for amount, counts in {
                0: [0, 0],
                2: [2, 2],
                "50%": [1, 1],
                "100%": [3, 3],
                f"{3.5 * EXPERT_BYTES / 2**20:f}MiB": [2, 1],
                "1GiB": [3, 3],
            }.items()
        ),
    ],
)
def test_every_placement_serves_under_a_graph(checkpoint, settings, counts, gpu, log):
    loader, batch = declared(checkpoint, **settings), checkpoint.layer.batch(5)
    for served in loader.layers:
        checkpoint.load(served)
    loader.report()
    assert [served.experts.device_bytes / EXPERT_BYTES for served in loader.layers] == counts
    assert all(served.experts.nbytes == 3 * EXPERT_BYTES for served in loader.layers)
    assert checkpoint.layer.error(Graph(gpu, loader.layers[1].experts, batch), *batch) <= TOLERANCE["fast"]
    assert f"{gpu.name} holds {sum(counts)} of 6 experts" in log.text


@pytest.mark.parametrize(("amount", "count"), [(6, 3), (4, 2), ("34%", 1)])
def test_under_expert_parallelism_a_rank_takes_its_part_of_the_amount(checkpoint, amount, count, gpu):
    spec = dataclasses.replace(checkpoint.shard, expert_ids=(3, 4, 5), total_experts=6)
    (served,) = declared(checkpoint, 1, spec=spec, placement="hybrid", gpu_experts=amount).layers
    checkpoint.load(served)
    assert served.experts.device_bytes == count * EXPERT_BYTES
    assert checkpoint.layer.error(served.experts, *checkpoint.layer.batch(5)) <= TOLERANCE["fast"]


def test_every_buffer_exists_before_the_weights_and_the_cpus_experts_stay_off_the_gpu(checkpoint, emulator):
    loader = declared(checkpoint, placement="hybrid", gpu_experts=1)
    before = emulator.device_bytes, emulator.copied_bytes
    for served in loader.layers:
        checkpoint.load(served)
    for now, then in zip((emulator.device_bytes, emulator.copied_bytes), before, strict=True):
        assert 2 * EXPERT_BYTES <= now - then < 2.1 * EXPERT_BYTES
    allocations = emulator.allocations
    for tokens in (1, 500):
        loader.layers[0].experts(*checkpoint.layer.batch(tokens))
    assert emulator.allocations == allocations


def test_too_many_experts_are_refused_before_the_weights(checkpoint, emulator):
    with pytest.raises(PluginError, match="--moe-gpu-experts is 4, but a layer has 3 experts"):
        declared(checkpoint, placement="hybrid", gpu_experts=4)
    first = declared(checkpoint, placement="hybrid", gpu_experts=1)
    emulator.capacity = emulator.device_bytes + 3 * EXPERT_BYTES
    with pytest.raises(OutOfMemoryError, match=r"At most 1 a layer fit.* smaller --moe-gpu-experts"):
        declared(checkpoint, placement="hybrid", gpu_experts=2)
    assert not first._built


def test_an_engine_on_the_cpu_with_cpu_placement_needs_no_gpu(checkpoint, monkeypatch):
    monkeypatch.setattr(gpu_module.BACKEND, "open", None)
    assert not declared(checkpoint, 1, EngineDevice(), placement="cpu").placed[0].builder.backend.is_gpu
