"""These tests mirror the package's folders, and compile nothing."""

import pytest

from moe_plugin.jit import cache


@pytest.fixture(autouse=True)
def _no_compiling(monkeypatch):
    monkeypatch.setattr(cache, "provide", lambda _: pytest.fail("a unit test asked for a compiled library"))
