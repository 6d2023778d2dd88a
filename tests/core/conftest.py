import logging

import pytest

from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.formats import FORMATS
from moe_plugin.machine.tiers import TIERS, runnable_tiers
from moe_plugin.native import cache, libraries
from support.emulation import emulated, require_simde


def chosen_tiers(config):
    if not (choice := config.getoption("emulate")):
        return runnable_tiers()
    skipped = runnable_tiers() if choice == "missing" else [TIERS["portable"]]
    return [emulated(tier) for tier in TIERS.values() if tier not in skipped]


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", chosen_tiers(metafunc.config), ids=lambda tier: tier.name, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("emulate"):
        items[:] = [item for item in items if "isa" in item.fixturenames]


@pytest.fixture(scope="session", autouse=True)
def _compiled(request):
    """All at once, which uses every core."""
    if request.config.getoption("emulate"):
        require_simde()
    used = {item.callspec.params["isa"] for item in request.session.items if "isa" in item.fixturenames}
    codecs = [codec for format in FORMATS.values() for codec in format.codecs]
    cache.provide([library for tier in used for library in libraries.needed_for(tier, codecs)])


@pytest.fixture(scope="session", autouse=True)
def _poisoned():
    """Every call in these tests starts with NaN in its output and scratch."""
    CpuLayer.poison = True


@pytest.fixture
def isa(request, monkeypatch):
    monkeypatch.setitem(TIERS, request.param.name, request.param)
    return request.param.name


@pytest.fixture(params=["fast", "precise"])
def precision(request):
    return request.param


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "moe_plugin")
    return caplog
