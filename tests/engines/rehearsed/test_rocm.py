"""Each engine's ROCm-mode Python on a made-up AMD card. The rehearsal fails if the plugin asks for CUDA or nvcc."""

import re

import pytest

from support.engines.engine import ENGINE
from support.engines.rehearsals import CONTEXT, rehearse
from support.processes import EngineError
from support.tools import require

pytestmark = pytest.mark.exhaustive  # starting for another architecture is slow


@pytest.fixture
def on_rocm(tiny):
    attention = "--attention-backend triton" * (ENGINE == "sglang")  # its default is AITER's, which is absent
    flags = f"{attention} {CONTEXT} 64 --moe-placement "
    return lambda placement: rehearse(tiny("qwen3", "ct-int4").folder, flags + placement, "gfx1100", vram_gib=8)


def test_cpu_placement_serves_without_graphs(on_rocm):
    report = on_rocm("cpu")
    assert report.events["layers run outside graphs"] and "graphs captured" not in report.events
    assert re.fullmatch(r"\w+/fast", *report.kernels) and "nvcc" not in "".join(re.findall("moe-plugin.*", report.log))


def test_auto_on_vulkan_leaves_room_for_the_engine(on_rocm):
    require("glslc")
    report = on_rocm("hybrid --moe-device vulkan")
    assert report.events["layers run outside graphs"] and all(report.gpu_experts[0]) and "vulkan" in report.kernels[0]
    assert re.search("room for experts on vulkan:.* KV cache", report.log)


def test_cudas_placements_are_refused_with_those_that_work(on_rocm):
    with pytest.raises(EngineError, match="use --moe-placement cpu or --moe-device vulkan"):
        on_rocm("hybrid")
