"""The pytest plugin that gives tests their tier or GPU, compiles its kernels, and poisons their memory."""

import functools
import gc
import os

import pytest

from moe_plugin.backends.base import Layer, Options
from moe_plugin.backends.checks import matrix as matrix_check
from moe_plugin.backends.cuda import backend as gpu_module
from moe_plugin.backends.native import libraries, runtime
from moe_plugin.backends.vulkan import libraries as vulkan_libraries
from moe_plugin.core.formats import FORMATS
from moe_plugin.host.cores import process_cores
from moe_plugin.host.tiers import TIERS, candidate_tiers
from moe_plugin.jit import cache
from support.devices import emulated_gpu, vulkan
from support.devices.emulation import require_simde
from support.selection.plugin import codecs_on, tier_of


class Backend(dict):
    """The arguments of Experts that choose a tier or a GPU."""

    def __init__(self, name, is_emulated, **arguments):
        super().__init__(arguments)
        self.name, self.is_emulated, self.is_gpu = name, is_emulated, "device" in arguments


@pytest.fixture(autouse=True)
def _temporary_folders_are_on_a_drive(monkeypatch):
    """Many systems have them on a tmpfs, where a store would count as RAM."""
    monkeypatch.setattr("moe_plugin.storage.store.drive.is_in_ram", lambda _: False)


def pytest_collection_finish():
    """Keep the collector from walking all that was imported, which takes a fifth of a second each time."""
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.passed and (found := vulkan.complaints(report.capstdout)):
        report.outcome, report.longrepr = "failed", "\n".join(["The validation layers complained:", *found[:5]])
    return report


@pytest.fixture(scope="session", autouse=True)
def _compiled(request):
    """Compile the chosen tests' kernels all at once, which uses every core."""
    items, config = request.session.items, request.config
    tiers = set(filter(None, map(tier_of, items)))
    if config.getoption("vulkan"):
        os.environ.update(vulkan.VALIDATION)
        codecs = [codec for each in FORMATS.values() if vulkan_libraries.has_shader(each) for codec in each.codecs]
        codecs = [codec for codec in codecs if codec in codecs_on(None, config)]
        cache.provide([*libraries.needed_for(candidate_tiers()[0], codecs), *vulkan_libraries.needed_for(codecs)])
    if config.getoption("emulate") == "cuda":
        gpu_module.BACKEND.open = staticmethod(emulated_gpu.open_gpu)
    elif config.getoption("emulate"):
        require_simde()
    if any(
        "case" in item.fixturenames and item.get_closest_marker("cuda") and "backend" in item.fixturenames
        for item in items
    ):
        tiers.add(candidate_tiers()[0])
        cache.provide(gpu_module.BACKEND.open().libraries(codecs_on(None, config)))
    cache.provide([library for tier in tiers for library in libraries.needed_for(tier, codecs_on(tier, config))])


@pytest.fixture(scope="session", autouse=True)
def _poisoned():
    """Every call in these tests starts with NaN in its output and scratch."""
    Layer.always_poisons = True


@pytest.fixture
def pretend_cores(monkeypatch):
    """Layers that are built afterwards are told of these."""
    yield lambda cores: monkeypatch.setattr("moe_plugin.experts.Options", functools.partial(Options, cores=cores))
    runtime.on_cores(process_cores())


@pytest.fixture
def isa(request, monkeypatch):
    monkeypatch.setitem(TIERS, request.param.name, request.param)
    return request.param.name


@pytest.fixture
def backend(request, monkeypatch):
    is_emulated = bool(request.config.getoption("emulate"))
    if is_emulated or request.config.getoption("vulkan"):
        monkeypatch.setattr(matrix_check, "MAX_WIDTH", 256)  # at a test's own width, the check would take longest
    if request.config.getoption("vulkan"):
        return Backend("vulkan", is_emulated=True, device="vulkan")
    if request.param is None:
        return Backend(f"sm_{gpu_module.BACKEND.open().compute_capability}", is_emulated, device="cuda")
    monkeypatch.setitem(TIERS, request.param.name, request.param)
    return Backend(request.param.name, is_emulated, isa=request.param.name)


@pytest.fixture(params=["fast", "precise"])
def precision(request):
    return request.param
