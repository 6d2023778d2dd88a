"""The check of an engine's private names, on a made-up engine."""

import sys
from types import ModuleType

import pytest

from moe_plugin.engines import VLLM, private_names
from moe_plugin.engines.private_names import PrivateNames
from moe_plugin.util.errors import PluginError

TABLE = {"Loader": ("made_up", "load(path,device) step(batch,...) slots"), "download": ("made_up", "(name)")}
PREVIOUS = {"download": "made_up.fetch", "slots": "size"}


@pytest.fixture
def engine(monkeypatch):
    class Loader:
        slots = 3

        def load(self, path, device, strict=True):
            pass

        def step(loader, batch, stream):
            pass

    monkeypatch.setitem(sys.modules, "made_up", module := ModuleType("made_up"))
    monkeypatch.setattr(private_names.metadata, "version", lambda _: module.version)
    vars(module).update(Loader=Loader, download=lambda name: name, version="9.0.0")
    return module


def checked():
    (private := PrivateNames(VLLM, TABLE, PREVIOUS)).check_release()
    return private


@pytest.mark.parametrize(
    ("version", "warns"),
    [("0.36.0", False), ("0.35.0", False), ("0.36.0+rocm700", False), ("0.36.01", True), ("0.37.0", True)],
)
def test_an_untested_release_that_checks_out_is_tried_with_a_warning(version, warns, engine, caplog):
    engine.version = version
    checked()
    assert (f"vLLM {version} is tried" in caplog.text and "only 0.35.0 and 0.36.0 were" in caplog.text) == warns


@pytest.mark.parametrize(
    "load", [lambda self, device, path: 0, lambda self, path: 0, lambda self, path, device, strict: 0]
)
def test_a_changed_signature_is_refused_by_name(load, engine, caplog):
    engine.Loader.load = load
    with pytest.raises(PluginError, match=r"vLLM 9.0.0, which lacks Loader.load\(path,device\). Install vllm=="):
        checked()
    assert "is tried" not in caplog.text


def test_a_functions_own_signature_counts_unless_a_wrapper_hides_it(engine):
    engine.download = lambda name, token: 0
    with pytest.raises(PluginError, match=r"lacks download\(name\)"):
        checked()
    engine.download = lambda *args, **kwargs: "wrapped"
    assert checked()("download")() == "wrapped"


def test_the_previous_releases_names_stand_in(engine):
    assert checked().member(engine.Loader(), "slots") == 3
    engine.fetch, engine.Loader.size = engine.download, 5
    del engine.download, engine.Loader.slots
    assert checked()("download") is engine.fetch and checked().member(engine.Loader(), "slots") == 5
    del engine.Loader.size
    with pytest.raises(PluginError, match=r"lacks Loader\.slots"):
        checked()
    del engine.fetch
    with pytest.raises(PluginError, match=r"lacks made_up\.download"):
        checked()
