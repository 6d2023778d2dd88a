import functools
import logging

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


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


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support import tiny_models  # which needs transformers, as only the engines' environments have

    @functools.cache
    def build(architecture, dialect="bf16", **changes):
        return tiny_models.build(tmp_path_factory.mktemp(f"{architecture}-{dialect}"), architecture, dialect, **changes)

    return build


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "moe_plugin")
    return caplog
