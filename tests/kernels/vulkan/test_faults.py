"""Negative controls: shaders with a fault put in, and a runtime with no barriers."""

import pytest

from moe_plugin.backends.registry import open_backend
from moe_plugin.util.errors import PluginError
from support.devices.vulkan import FAULTS, complaints, with_fault
from support.oracle import TOLERANCE, random_layer


@pytest.mark.parametrize("fault", FAULTS)
def test_the_parity_check_goes_red(fault, unchecked, monkeypatch, tmp_path):
    layer = random_layer(FAULTS[fault][0])
    with_fault(fault, monkeypatch, tmp_path)
    assert layer.error(layer.experts(device="vulkan"), *layer.batch(1)) > 5 * TOLERANCE["fast"]


def test_a_shader_that_fails_its_check_is_not_used(monkeypatch, tmp_path):
    with_fault("wrong high-bit index", monkeypatch, tmp_path)
    monkeypatch.setattr(open_backend("device", "vulkan"), "_checked", set())
    with pytest.raises(PluginError, match=r"q5_0/vulkan/fast failed its start-up check.* update the driver"):
        random_layer("q5_0").experts(device="vulkan")


def test_the_validation_layers_are_listening(loader, capfd):
    loader.answers["CmdPipelineBarrier"] = lambda: 1
    random_layer("int4").experts(device="vulkan")
    assert "SYNC-HAZARD" in "".join(complaints(capfd.readouterr().out))
