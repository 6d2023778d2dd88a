import functools

import pytest

from support import tiny_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @functools.cache
    def build(architecture, dialect="bf16", **changes):
        return tiny_models.build(tmp_path_factory.mktemp(f"{architecture}-{dialect}"), architecture, dialect, **changes)

    return build
