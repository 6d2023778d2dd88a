"""These tests need an engine. Those in `vllm` and `sglang` are for that engine alone, and the others are for both."""

import logging

import pytest

from support.tools import ENGINE

collect_ignore = [name for name in ("vllm", "sglang") if name != ENGINE]


@pytest.fixture
def caplog(caplog, monkeypatch):
    """The plugin's lines go to the engine's logger, and vLLM's passes nothing on."""
    monkeypatch.setattr(logging.getLogger(ENGINE), "propagate", True)
    caplog.set_level(logging.INFO, ENGINE)
    return caplog
