"""Which way the hand-off goes, on drivers that misbehave; and the contexts of a machine with several GPUs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from moe_plugin.backends.base import Options
from moe_plugin.backends.cuda import workspace
from moe_plugin.util.errors import PluginError
from support.devices.emulated_gpu import TROUBLES
from support.oracle import TOLERANCE, random_layer
from support.splits import Graph, split

SIZES = workspace.Sizes(experts=2, width=32, intermediate=32, pass_routes=1024, hand_off_tokens=1)


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4", 6, 96, 64)


@pytest.fixture
def impatient(layer, emulator, monkeypatch):
    split(layer, [1])  # whose start-up check meets a sound driver
    monkeypatch.setattr(workspace, "PROBE_SECONDS", 0.5)
    workspace._warn_of_host_functions.cache_clear()


@pytest.mark.parametrize(
    ("trouble", "launches_block"),
    [("writes are lost", False), ("writes are lost", True), ("waits miss the CPU", False), ("waits fail", False)],
)
def test_memory_operations_that_go_wrong_give_way_to_host_functions(
    trouble, launches_block, layer, gpu, emulator, impatient, log
):
    emulator.waits_go_wrong, emulator.launches_block = TROUBLES[trouble], launches_block
    experts, batch = split(layer, [1]), layer.batch(3)
    assert layer.error(Graph(gpu, experts, batch), *batch) <= TOLERANCE["fast"]
    assert experts._layer.uses_host_functions and log.text.count("through host functions") == 1


def test_a_wait_that_nothing_ends_is_an_error_that_names_the_setting(gpu, emulator, monkeypatch):
    monkeypatch.setattr(workspace, "PROBE_SECONDS", 0.1)
    emulator.waits_go_wrong = TROUBLES["waits never end"]
    with pytest.raises(PluginError, match=r"nothing ends that wait.*--moe-hand-off host-functions"):
        workspace.Workspace(gpu, SIZES, workspace.hand_off_method(Options()))


def test_forced_host_functions_never_try_a_wait(layer, emulator, impatient, log, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_HAND_OFF", "host-functions")
    emulator.waits_go_wrong, before = TROUBLES["waits never end"], emulator.waits_for_memory
    assert layer.error(split(layer, [1]), *layer.batch(3)) <= TOLERANCE["fast"]
    assert emulator.waits_for_memory == before and "through host functions" not in log.text


def test_forced_memory_operations_do_not_fall_back(gpu, emulator, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_HAND_OFF", "memory")
    assert not workspace.Workspace(gpu, SIZES, workspace.hand_off_method(Options())).uses_host_functions
    emulator.lacks_memory_operations = True
    with pytest.raises(PluginError, match=r"cannot replay stream memory operations.*--moe-hand-off auto"):
        workspace.Workspace(gpu, SIZES, workspace.hand_off_method(Options()))


def test_outside_a_server_the_variable_chooses(layer, gpu, monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_HAND_OFF", "host-functions")
    experts, batch = split(layer, [1]), layer.batch(3)
    assert experts._layer.uses_host_functions
    assert layer.error(Graph(gpu, experts, batch), *batch) <= TOLERANCE["fast"]
    monkeypatch.setenv("MOE_PLUGIN_HAND_OFF", "flags")
    with pytest.raises(ValueError, match=r"MOE_PLUGIN_HAND_OFF: expected .*host-functions"):
        workspace.Workspace(gpu, SIZES, workspace.hand_off_method(Options()))


@pytest.mark.parametrize("bound", [-1, 2, 3], ids=["to none", "to another", "to the same"])
def test_a_thread_is_left_bound_as_it_was_and_device_0_gets_no_context(bound, gpu, emulator, monkeypatch):
    def on_a_fresh_thread():
        if bound >= 0:
            gpu._cuda.emulated_set_device(bound)
        workspace.Workspace(gpu, SIZES, workspace.hand_off_method(Options()))  # which is freed here too
        return gpu._cuda.emulated_bound_device()

    monkeypatch.setattr(gpu, "index", 3)
    emulator.contexts = 0
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(on_a_fresh_thread).result() == bound
    assert emulator.contexts == 1 << 3 | (1 << bound if bound >= 0 else 0)
