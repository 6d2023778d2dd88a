"""`--moe-gpu-experts auto`, and the plan that foresees it."""

import dataclasses
import re

import pytest

from moe_plugin.backends.base import Split
from moe_plugin.backends.cuda import pinning
from moe_plugin.engines.workload import MARGIN_BYTES
from moe_plugin.model.architecture import Architecture
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.util.errors import OutOfMemoryError, PluginError
from support.garbage import collect_garbage
from support.oracle import TOLERANCE
from support.serving.loading import Checkpoint

KV_BYTES = 3 << 30
ON_CUDA = EngineDevice(is_cuda=True, needs=lambda: {"KV cache": KV_BYTES}, flags_for_room="--max-model-len")


@pytest.fixture(scope="module")
def checkpoint():
    return Checkpoint("ct-int4", 64, 64)


def declared(checkpoint, engine, drafts=0, **settings):
    loader = Loader(Settings.resolve({"placement": "hybrid", **settings}), engine=engine)
    for is_draft, layers in ((False, 2), (True, drafts)):
        for _ in range(layers):
            loader.declare(dataclasses.replace(checkpoint.shard, is_draft=is_draft), checkpoint.declare())
        loader.prepare()
    return loader


def buffers_and_expert(checkpoint, gpu, emulator, **settings):
    """The bytes of each, from a start that is then let go."""
    before = emulator.device_bytes
    layer = declared(checkpoint, ON_CUDA, gpu_experts=1, **settings).placed[0]
    sizes = emulator.device_bytes - before, layer.config.expert_bytes
    del layer
    collect_garbage()
    return sizes


@pytest.mark.parametrize(
    ("engine", "room", "counts"),
    [
        (ON_CUDA, 3.5, [2, 1]),
        (ON_CUDA, 0.9, [0, 0]),
        (ON_CUDA, 99, [3, 3]),
        (dataclasses.replace(ON_CUDA, is_cuda=False), 2.5, [1, 1]),
    ],
)
def test_auto_leaves_the_engine_what_it_needs(engine, room, counts, checkpoint, gpu, emulator, log):
    before, (ours, expert) = emulator.device_bytes, buffers_and_expert(checkpoint, gpu, emulator)
    reserved = KV_BYTES * engine.is_cuda + MARGIN_BYTES
    emulator.capacity = before + ours + reserved + int(room * expert)
    loader = declared(checkpoint, engine)
    for served in loader.layers:
        checkpoint.load(served)
    assert [layer.gpu_experts for layer in loader.placed.values()] == counts and gpu.free_bytes() >= reserved
    assert checkpoint.layer.error(loader.layers[0].experts, *checkpoint.layer.batch(5)) <= TOLERANCE["fast"]
    (sums,) = re.findall(r"room for experts on an emulated GPU: .* margin = .*", log.text)
    assert ("- 3.00 GiB KV cache" in sums) == engine.is_cuda
    assert ("Lower --max-model-len" in log.text) == (counts == [0, 0])


def test_a_cache_too_large_for_the_gpu_is_left_for_the_engine_to_judge(checkpoint, emulator, log):
    emulator.capacity = emulator.device_bytes + (1 << 30)
    assert [layer.gpu_experts for layer in declared(checkpoint, ON_CUDA).placed.values()] == [0, 0]
    assert "= 2.50 GiB too little" in log.text and "Lower --max-model-len" in log.text


def test_a_server_that_cannot_start_is_refused_before_the_weights(checkpoint, emulator):
    emulator.capacity = emulator.device_bytes + KV_BYTES - 1
    for placement in ("cpu", "gpu", "hybrid"):
        with pytest.raises(OutOfMemoryError, match=r"would not start .* 3.00 GiB KV cache = .* Lower --max-model-len"):
            declared(checkpoint, dataclasses.replace(ON_CUDA, needs_whole_cache=True), placement=placement)


@pytest.mark.parametrize(("room", "counts"), [(99, [3, 3, 3]), (6.5, [2, 2, 2]), (2.5, [1, 1, 0])])
def test_a_draft_has_its_share(room, counts, checkpoint, gpu, emulator):
    before, (ours, expert) = emulator.device_bytes, buffers_and_expert(checkpoint, gpu, emulator)
    emulator.capacity = before + ours + KV_BYTES + MARGIN_BYTES + int(room * expert)
    engine = dataclasses.replace(ON_CUDA, draft_layers=lambda: 1)
    assert [layer.gpu_experts for layer in declared(checkpoint, engine, drafts=1).placed.values()] == counts


def test_auto_leaves_room_for_the_page_tables_of_what_is_pinned(checkpoint, gpu, emulator, monkeypatch):
    before, (ours, expert) = emulator.device_bytes, buffers_and_expert(checkpoint, gpu, emulator)
    emulator.capacity = before + ours + KV_BYTES + MARGIN_BYTES + int(5.5 * expert)
    monkeypatch.setattr(pinning, "PAGE_TABLE_BYTES_PER_GIB", 1 << 29)  # so three experts' worth, for these six
    assert [layer.gpu_experts for layer in declared(checkpoint, ON_CUDA).placed.values()] == [1, 1]


def test_a_config_that_is_not_understood_stops_only_auto(checkpoint, gpu):
    engine = dataclasses.replace(ON_CUDA, needs=lambda: Architecture.parse({}))
    with pytest.raises(PluginError, match=r"^moe-plugin: .* hidden_size is missing.* Give a count"):
        declared(checkpoint, engine)
    assert declared(checkpoint, engine, gpu_experts=1).placed[0].gpu_experts == 1


@pytest.mark.parametrize(("adapt", "split"), [("on", Split.ADAPTING), ("off", Split.FIXED)])
def test_the_plan_counts_the_buffers_that_are_allocated(adapt, split, checkpoint, gpu, emulator):
    allocated, expert = buffers_and_expert(checkpoint, gpu, emulator, adapt=adapt)
    assert gpu.planned_bytes((64, 64), expert, 200, split)[0] == pytest.approx(allocated, rel=0.01)
