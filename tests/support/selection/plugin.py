"""The pytest plugin that chooses which tests run.

The options first choose a device. Without --exhaustive, its tests are then thinned in two ways: those marked
`exhaustive` are left out, and of each test's other parameters only a covering runs.
"""

import re
from collections import defaultdict

import pytest
import torch

from moe_plugin.host.tiers import TIERS, candidate_tiers, runnable_tiers
from support.devices import vulkan
from support.devices.emulation import emulated
from support.devices.sanitizers import SANITIZING
from support.selection import shares
from support.selection.covering import covering_items
from support.tools import ENGINE, ROOT

_CUDA_TESTS = ROOT / "tests/kernels/cuda"
_PTX_TESTS = _CUDA_TESTS / "ptx"
_VULKAN_TESTS = ROOT / "tests/kernels/vulkan"


def pytest_addoption(parser):
    parser.addoption(
        "--emulate",
        choices=["missing", "all", "cuda"],
        help="run only the tests of the tiers that this CPU lacks, of all tiers, or of the CUDA back end, emulated",
    )
    parser.addoption("--vulkan", action="store_true", help="run only the tests of the Vulkan back end")
    parser.addoption(
        "--exhaustive",
        action="store_true",
        help="run every product of the tests' parameters, and every format on every tier, as -m cuda does on a GPU",
    )


def pytest_configure(config):
    if config.getoption("markexpr") == "cuda" and not config.getoption("emulate"):
        config.option.exhaustive = True


@pytest.fixture(scope="session")
def exhaustive(request):
    return request.config.getoption("exhaustive")


def chosen_tiers(config):
    choice = config.getoption("emulate")
    if choice in (None, "cuda"):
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


def codecs_on(tier, config):
    """Return the codecs that run on a tier, or with None on a GPU.

    This CPU's best tier gets all, a GPU most, each other tier a share, and a sanitizer fewer.
    """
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


def _suits_vulkan(item):
    """Return whether a test can run on Vulkan, whose shaders have one precision, held to the stricter tolerance."""
    if item.path.is_relative_to(_VULKAN_TESTS):
        return True
    if "backend" not in item.fixturenames or item.path.is_relative_to(_CUDA_TESTS):
        return False
    words = set(re.findall(r"\w+", str(item.callspec.params)))
    return words.isdisjoint(["fast", *vulkan.WITHOUT_SHADER])


def _is_for_chosen_device(item, config):
    """Tests marked `cuda` run where there is a GPU, or when asked for. The rest of their folder is always emulated."""
    emulate = config.getoption("emulate")
    if config.getoption("vulkan"):
        return _suits_vulkan(item)
    if item.path.is_relative_to(_VULKAN_TESTS):
        return False
    if item.get_closest_marker("cuda"):
        if emulate:
            return emulate == "cuda"
        return config.getoption("markexpr") == "cuda" or torch.cuda.is_available()
    if item.path.is_relative_to(_CUDA_TESTS):
        return emulate == "cuda"
    if emulate:
        return emulate != "cuda" and tier_of(item) is not None
    return True


def _add_marks(item, config):
    """Mark a test `cuda` if any GPU will do for it, and `exhaustive` if its tier or a codec that it names is."""
    if "gpu" in item.fixturenames and "emulator" not in item.fixturenames:
        item.add_marker("cuda")
    if item.path.is_relative_to(_PTX_TESTS):  # nvcc has codecs of its own, which these tests mark themselves
        return
    if config.getoption("emulate") and tier_of(item) and tier_of(item).name in shares.SELDOM_EMULATED:
        item.add_marker("exhaustive")
    named = set(shares.codecs_named_in(parameters_of(item).values()))
    if named and not named.issubset(codecs_on(tier_of(item), config)):
        item.add_marker("exhaustive")


def _needs_exhaustive(item):
    return any(mark.kwargs.get("except_on") != ENGINE for mark in item.iter_markers("exhaustive"))


def _covering(items, config):
    """Return the set of items that covers each test's parameters in pairs.

    A test that is repeated under emulation, on Vulkan or under a sanitizer has had its pairs covered without them.
    There each value runs once on each tier.
    """
    is_emulated = config.getoption("emulate") or config.getoption("vulkan")
    first_runs = []
    repeats_by_tier = defaultdict(list)
    for item in items:
        takes_a_device = "backend" in item.fixturenames or "isa" in item.fixturenames
        if SANITIZING or (is_emulated and takes_a_device):
            repeats_by_tier[tier_of(item)].append(item)
        else:
            first_runs.append(item)
    kept = set(covering_items(first_runs))
    for repeats in repeats_by_tier.values():
        kept.update(covering_items(repeats, size=1))
    return kept


def _thinned(items, config):
    """Return the set of items that run by default. One whose whole name is on the command line always does."""
    named = {argument.partition("::")[2] for argument in config.args}
    usual = [item for item in items if not _needs_exhaustive(item)]
    return _covering(usual, config) | {item for item in items if item.name in named}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        _add_marks(item, config)
    items[:] = [item for item in items if _is_for_chosen_device(item, config)]
    if not config.getoption("exhaustive"):
        kept = _thinned(items, config)
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
