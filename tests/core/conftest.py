import logging

import pytest

from moe_plugin.cpu.layer import CpuLayer
from moe_plugin.formats import FORMATS
from moe_plugin.machine.tiers import candidate_tiers
from moe_plugin.native import cache, libraries


@pytest.fixture(scope="session", autouse=True)
def _compiled():
    """All at once, which uses every core."""
    codecs = [codec for format in FORMATS.values() for codec in format.codecs]
    cache.provide([library for tier in candidate_tiers() for library in libraries.needed_for(tier, codecs)])


@pytest.fixture(scope="session", autouse=True)
def _poisoned():
    """Every call in these tests starts with NaN in its output and scratch."""
    CpuLayer.poison = True


@pytest.fixture(params=[tier.name for tier in candidate_tiers()])
def isa(request):
    return request.param


@pytest.fixture(params=["fast", "precise"])
def precision(request):
    return request.param


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "moe_plugin")
    return caplog
