import functools
import logging

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")
pytest_plugins = ["support.selection.plugin", "support.fixtures"]
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    from support.models import tiny_models  # which needs transformers, as only the engines' environments have

    @functools.cache
    def build(architecture, dialect="bf16", **changes):
        return tiny_models.build(tmp_path_factory.mktemp(f"{architecture}-{dialect}"), architecture, dialect, **changes)

    return build


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.INFO, "moe_plugin")
    return caplog
