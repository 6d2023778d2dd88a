"""What a server does when its check at start fails. The faults are planted in the kernels' source."""

import dataclasses
import shlex

import pytest
import torch

from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.checks.tolerance import FailedCheckError
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.core.formats import FORMATS
from moe_plugin.jit import cache
from moe_plugin.serving.engine_device import EngineDevice
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.loader import Loader
from moe_plugin.tools import selftest
from moe_plugin.util.errors import BuildError, LostDeviceError
from support.devices.emulated_gpu import EmulatedGpu
from support.oracle import TOLERANCE, random_layer
from support.selection.marks import exhaustive_except, exhaustive_row
from support.serving.loading import Checkpoint
from support.splits import Graph

# Each is a file, a text in it, and its replacement. All are compiled in at once, and ON holds for those that
# PLANTED names.
_LAYER_KERNELS = "cuda/kernels/layer_kernels.cu"
FAULTS = {
    "bf16's sign": (
        "cuda/kernels/outputs.h",
        "round_to_bf16(value) >> 16;",
        "round_to_bf16(ON ? -value : value) >> 16;",
    ),
    "a kernel's ring": (_LAYER_KERNELS, "tally >> 32 ? also.ready", "tally >> 32 && !ON ? also.ready"),
    "the decode loop": ("cuda/kernels/product/few_tokens.h", "cursor.advance()", "ON ? void() : cursor.advance()"),
    "the pipelined launch": (
        "cuda/kernels/product/pipelined.h",
        "sizeof(typename Shape::Shared), stream",
        "ON ? 1 << 20 : sizeof(typename Shape::Shared), stream",
    ),
    "every launch": (
        "cuda/kernels/launch.h",
        "  cudaLaunchConfig_t config{};",
        "if (ON) threads = 33; cudaLaunchConfig_t config{};",
    ),
    "graphs": (
        "cuda/runtime/forward.cpp",
        "if (is_capturing(stream)) return",
        "if (ON && is_capturing(stream)) return; if (is_capturing(stream)) return",
    ),
}
SWITCH = """#pragma once
#include <cstdlib>
#include <cstring>
inline bool is_planted(const char* name) { return std::getenv("PLANTED") && std::strstr(std::getenv("PLANTED"), name); }
"""
WARNINGS = {
    "plain": "will take the plain kernel",
    "host functions": "through host functions",
    "no experts": "the GPU holds no experts",
    "no graphs": "CUDA graphs are off",
}
WIDE = 1056  # at which a thread of the decode kernel takes more than one step


@pytest.fixture(scope="module")
def sources_with_faults():
    """In the kernel cache's folder, so that their flags, and so their libraries, are the same in every run."""
    folder, texts = cache.cache_root() / "planted-faults", {}
    for name, (path, old, new) in FAULTS.items():
        text = texts.get(path) or (cache.SOURCE_ROOT / path).read_text()
        assert text.count(old) == 1
        texts[path] = text.replace(old, new.replace("ON", f'is_planted("{name}")'))
    for path, text in {**texts, "switch.h": SWITCH}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text)
    return folder


@pytest.fixture
def plant(sources_with_faults, gpu, emulator, monkeypatch):
    """Returns what plants faults in a fresh GPU, which device="cuda" then means."""
    flags = (shlex.quote(f"-iquote{sources_with_faults}"), "-include", "switch.h")

    class Faulty(EmulatedGpu):
        def libraries(self, codecs):
            return [dataclasses.replace(sound, flags=(*flags, *sound.flags)) for sound in super().libraries(codecs)]

    def planted(*faults):
        faulty = Faulty()
        monkeypatch.setenv("PLANTED", ",".join(faults))
        monkeypatch.setattr(CudaBackend, "open", staticmethod(lambda index=None: faulty))
        return faulty

    return planted


class Server:
    """A worker that has loaded one layer for an engine that computes in bf16."""

    def __init__(self, width=64, **settings):
        self.has_graphs, self.checkpoint = True, Checkpoint("ct-int4", width, 64)
        engine = EngineDevice(is_cuda=True, turn_off_graphs=lambda: setattr(self, "has_graphs", False))
        chosen = Settings(**{"placement": "hybrid", **settings})
        loader = Loader(chosen, chosen.options(dtype=torch.bfloat16), engine)
        served = loader.declare(self.checkpoint.shard, self.checkpoint.declare())
        loader.prepare()
        self.checkpoint.load(served)
        loader.report()
        self.layer = served.experts

    def error(self, gpu):
        """The larger of decode, under a graph if there are any, and of a prompt."""
        reference = self.checkpoint.layer
        few, many = (reference.batch(tokens, dtype=torch.bfloat16) for tokens in (8, 60))
        decode = Graph(gpu, self.layer, few) if self.has_graphs else self.layer
        return max(reference.error(decode, *few), reference.error(self.layer, *many))


@pytest.mark.parametrize(
    ("faults", "settings", "steps"),
    [
        ([], {}, []),
        (["the pipelined launch"], {}, ["plain"]),
        (["a kernel's ring"], {"gpu_experts": 1}, ["host functions"]),
        exhaustive_row(["the pipelined launch", "a kernel's ring"], {"gpu_experts": 1}, ["plain", "host functions"]),
        (["the decode loop"], {"width": WIDE}, ["no experts"]),
        exhaustive_row(["the decode loop"], {"width": WIDE, "placement": "cpu", "hand_off": "memory"}, ["no experts"]),
        (["bf16's sign"], {}, ["no experts", "no graphs"]),
        exhaustive_row(["graphs"], {"placement": "cpu"}, ["no experts", "no graphs"]),
        (["every launch"], {"gpu_experts": 0}, ["no experts", "no graphs"]),
    ],
)
def test_a_server_steps_down_as_far_as_it_must_and_answers_rightly(faults, settings, steps, plant, log):
    gpu = plant(*faults)
    server = Server(**settings)
    assert [step for step, words in WARNINGS.items() if words in log.text] == steps
    assert server.error(gpu) <= TOLERANCE["fast"]
    assert server.has_graphs == ("no graphs" not in steps) == server.layer.backend.is_gpu
    assert bool(server.layer.device_experts) == ("no experts" not in steps)


@pytest.mark.parametrize(
    ("fault", "settings", "remedy"),
    [
        ("the pipelined launch", {"prefill_kernel": "pipelined"}, "drop --moe-prefill-kernel pipelined"),
        ("a kernel's ring", {"hand_off": "memory"}, "drop --moe-hand-off memory"),
        ("bf16's sign", {"gpu_experts": "50%"}, "drop --moe-gpu-experts 50%"),
        ("every launch", {"placement": "gpu"}, "use --moe-placement hybrid"),
    ],
)
def test_only_a_forced_option_makes_a_failure_fatal(fault, settings, remedy, plant):
    plant(fault)
    with pytest.raises(FailedCheckError, match=f"failed its start-up check.*in a slower way, {remedy}"):
        Server(**settings)


def test_a_fault_in_a_dtype_that_the_engine_does_not_use_stops_only_a_caller_who_might(plant):
    gpu, layer = plant("bf16's sign"), random_layer("int4")
    config = layer.experts()._layer.config
    gpu.prepare(dataclasses.replace(config, options=Options(dtype=torch.float16)), Split.NONE)
    with pytest.raises(FailedCheckError, match=r"tokens of torch\.bfloat16"):
        layer.experts(device="cuda")


@pytest.mark.parametrize(
    "fault", exhaustive_except(["bf16's sign", "the decode loop", "the pipelined launch"], "the decode loop")
)
def test_selftest_fails(fault, plant):
    first_outcome = next(selftest.run(plant(fault), [FORMATS["int4"]]))
    assert "failed its start-up check" in first_outcome.problem


@pytest.mark.parametrize(("broken", "steps"), [("codecs", ["no experts"]), ("all", ["no experts", "no graphs"])])
def test_kernels_that_cannot_be_compiled(broken, steps, gpu, monkeypatch, log):
    def libraries(codecs, stock=gpu.libraries):
        if list(codecs) or broken == "all":
            raise BuildError("nvcc could not compile it.")
        return stock([])

    monkeypatch.setattr(gpu, "libraries", libraries)
    assert Server().error(gpu) <= TOLERANCE["fast"]
    assert [step for step, words in WARNINGS.items() if words in log.text] == steps
    with pytest.raises(BuildError, match=r"^moe-plugin: nvcc could not compile it\. Or.*use --moe-placement hybrid"):
        Server(placement="gpu")


def test_a_fault_that_ends_the_context_is_not_stepped_round(plant, monkeypatch):
    gpu = plant("every launch")

    def synchronize():
        gpu.drain()  # or the stream could still write to an output that has been freed
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(gpu, "synchronize", synchronize)
    with pytest.raises(LostDeviceError, match=r"cannot go on in this process.*--moe-prefill-kernel plain"):
        Server(placement="cpu")
