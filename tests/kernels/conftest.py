import functools
import os
import re

import pytest
import torch

from moe_plugin.backends import kernel_check
from moe_plugin.backends.base import Layer, Options
from moe_plugin.backends.cuda import backend as gpu_module
from moe_plugin.backends.native import libraries, runtime
from moe_plugin.backends.vulkan import libraries as vulkan_libraries
from moe_plugin.core.formats import FORMATS
from moe_plugin.host import tiers as tiers_module
from moe_plugin.host.cores import process_cores
from moe_plugin.host.tiers import TIERS, candidate_tiers, runnable_tiers
from moe_plugin.jit import cache
from support import emulated_gpu, shares, vulkan
from support.emulation import emulated, require_simde
from support.pairwise import covering_items
from support.sanitizers import SANITIZING


class Backend(dict):
    """The arguments of Experts that choose a tier or a GPU."""

    def __init__(self, name, is_emulated, **arguments):
        super().__init__(arguments)
        self.name, self.is_emulated, self.is_gpu = name, is_emulated, "device" in arguments


@pytest.fixture(autouse=True)
def _temporary_folders_are_on_a_drive(monkeypatch):
    """Many systems have them on a tmpfs, where a store would count as RAM."""
    monkeypatch.setattr("moe_plugin.storage.store.drive.is_in_ram", lambda _: False)


def chosen_tiers(config):
    if (choice := config.getoption("emulate")) in (None, "cuda"):
        return runnable_tiers()
    skipped = runnable_tiers() if choice == "missing" else [TIERS["portable"]]
    return [emulated(tier) for tier in TIERS.values() if tier not in skipped]


def pytest_generate_tests(metafunc):
    tiers = [pytest.param(tier, id=tier.name) for tier in chosen_tiers(metafunc.config)]
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", tiers, indirect=True)
    if "backend" in metafunc.fixturenames and metafunc.config.getoption("vulkan"):
        metafunc.parametrize("backend", [pytest.param(None, id="vulkan")], indirect=True)
    elif "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", [*tiers, pytest.param(None, id="cuda", marks=pytest.mark.cuda)], indirect=True)


def parameters_of(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def tier_of(item):
    return parameters_of(item).get("isa") or parameters_of(item).get("backend")


@functools.cache
def codecs_on(tier, config):
    """All on this CPU's best tier, most on a GPU, a share on each other tier, and fewer under a sanitizer."""
    if config.getoption("exhaustive"):
        return shares.CODECS
    if SANITIZING:
        return shares.UNDER_SANITIZERS
    if tier is None and config.getoption("emulate"):
        return shares.ON_EMULATED_GPU
    if tier is None and config.getoption("vulkan"):
        return shares.ON_GPUS
    others = [name for name in TIERS if name != candidate_tiers()[0].name]
    return shares.share(others.index(tier.name)) if tier and tier.name in others else shares.CODECS


def thinned(items, config):
    """Only the formats that each tier gets, and of those only enough to cover each test's parameters in pairs."""
    if config.getoption("exhaustive") or any("[" in argument for argument in config.args):  # asked for by name
        return items

    def may_run(item):
        named = set(shares.codecs_named_in(parameters_of(item).values()))
        return named <= set(codecs_on(tier_of(item), config)) and not item.get_closest_marker("exhaustive")

    def is_slow_repeat(item):
        """Its pairs run on this CPU, or without the sanitizer, so here each value runs once on each tier."""
        is_emulated = config.getoption("emulate") or config.getoption("vulkan")
        return SANITIZING or (is_emulated and not {"backend", "isa"}.isdisjoint(item.fixturenames))

    allowed = list(filter(may_run, items))
    kept = set(covering_items(item for item in allowed if not is_slow_repeat(item)))
    for tier in set(map(tier_of, allowed)):
        kept.update(covering_items((item for item in allowed if is_slow_repeat(item) and tier_of(item) == tier), 1))
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    return [item for item in items if item in kept]


def suits_vulkan(item):
    """Its shaders have one precision, which is held to the stricter tolerance."""
    if item.path.parent.name == "vulkan":
        return True
    words = set(re.findall(r"\w+", str(item.callspec.params))) if "backend" in item.fixturenames else None
    return (
        words is not None and item.path.parent.name == "kernels" and words.isdisjoint(["fast", *vulkan.WITHOUT_SHADER])
    )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.passed and (found := vulkan.complaints(report.capstdout)):
        report.outcome, report.longrepr = "failed", "\n".join(["The validation layers complained:", *found[:5]])
    return report


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Tests marked `cuda` run where there is a GPU, or when asked for. The rest of that folder never needs one."""
    choice = config.getoption("emulate")
    has_gpu = torch.cuda.is_available() or config.getoption("markexpr") == "cuda"

    def is_wanted(item):
        if config.getoption("vulkan") or item.path.parent.name == "vulkan":
            return config.getoption("vulkan") and suits_vulkan(item)
        if "gpu" in item.fixturenames and "emulator" not in item.fixturenames:
            item.add_marker("cuda")
        if item.get_closest_marker("cuda"):
            return choice == "cuda" or (has_gpu and not choice)
        if item.path.parent.name == "cuda":
            return choice == "cuda"
        return not choice or (choice != "cuda" and tier_of(item))

    items[:] = thinned(list(filter(is_wanted, items)), config)


@pytest.fixture(scope="session", autouse=True)
def _compiled(request):
    """All at once, which uses every core."""
    items, config = request.session.items, request.config
    tiers = set(filter(None, map(tier_of, items)))
    if config.getoption("vulkan"):
        os.environ.update(vulkan.VALIDATION)
        tiers_module.runnable_tiers = lambda: [TIERS["portable"]]  # every tier packs alike, and this compiles soonest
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
        monkeypatch.setattr(kernel_check, "MAX_WIDTH", 256)  # at a test's own width, the check would take longest
    if request.config.getoption("vulkan"):
        return Backend("vulkan", is_emulated=True, device="vulkan")
    if request.param is None:
        return Backend(f"sm_{gpu_module.BACKEND.open().compute_capability}", is_emulated, device="cuda")
    monkeypatch.setitem(TIERS, request.param.name, request.param)
    return Backend(request.param.name, is_emulated, isa=request.param.name)


@pytest.fixture(params=["fast", "precise"])
def precision(request):
    return request.param
