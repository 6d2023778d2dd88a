import gc

import pytest
from torch.nn.functional import pad

from moe_plugin.backends.cuda import backend as gpu_module
from moe_plugin.backends.cuda import pinning, workspace
from moe_plugin.serving.telemetry import monitor
from support.devices.emulated_gpu import KNOBS
from support.garbage import collect_garbage


@pytest.fixture
def gpu(monkeypatch):
    """Buffers are small, so that small batches need several passes, parts and loads."""
    for name, value in {
        "SCRATCH_BYTES": 0,
        "LOAD_BYTES": 250_000,
        "RING_BYTES": 100_000,
        "PIECE_BYTES": 50_000,
        "_MAX_HAND_OFF_TOKENS": 200,
    }.items():
        monkeypatch.setattr(workspace, name, value)
    monkeypatch.setattr(pinning, "pinned", pinning.PinnedLayers())
    # A monitor's thread may be the last to hold its layers, and would free them while a test counts bytes.
    monkeypatch.setattr(monitor, "_report", lambda *_: None)
    monkeypatch.setenv("MOE_PLUGIN_PIN", "1TiB")
    monkeypatch.setenv("MOE_PLUGIN_DENSE_KERNEL", "packed")  # so that no timing decides what is tested
    monkeypatch.setattr(opened := gpu_module.BACKEND.open(), "_workspaces", type(opened._workspaces)())
    return opened


@pytest.fixture
def emulator(gpu):
    """The emulated runtime's knobs and counters. The collector is off, or it would change them at random times."""
    collect_garbage()
    gc.disable()
    before = {name: getattr(gpu.controls, name) for name in KNOBS}
    yield gpu.controls
    gc.enable()
    for name, value in before.items():
        setattr(gpu.controls, name, value)
    assert gpu.controls.forbidden_calls == 0 == gpu.controls.shared_host_reads


@pytest.fixture(params=["memory operations", "host functions"])
def doorbell(request, emulator):
    emulator.lacks_memory_operations = request.param == "host functions"
    return request.param


@pytest.fixture
def lengthened(gpu, monkeypatch):
    """Adds rows of padding to a batch, until its attention would hide the copies of that many experts."""
    monkeypatch.setattr(workspace, "_MAX_HAND_OFF_TOKENS", 1024)

    def lengthen(x, ids, weights, head_start=4):
        rows = (0, 0, 0, 256 * head_start - len(x))
        return pad(x, rows), pad(ids, rows, value=-1), pad(weights, rows)

    return lengthen
