import pytest

from moe_plugin.cli import plan as command
from moe_plugin.model import skeleton
from support.models.published_configs import write_config
from support.planning import GIB

_build = skeleton._build
_built = {}


@pytest.fixture(autouse=True)
def _each_model_is_built_once(monkeypatch):
    """Building it is most of a plan's time, and many tests plan the same models."""

    def build(*arguments):
        key = repr(arguments)
        if key not in _built:
            _built[key] = _build(*arguments)
        return dict(_built[key])

    monkeypatch.setattr(skeleton, "_build", build)


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.setattr(command, "decode_gb_per_s", lambda _: 100.0)
    monkeypatch.setattr(command.drive, "gb_per_s", lambda _: 5.0)
    monkeypatch.setattr(command.drive, "is_in_ram", lambda _: False)
    monkeypatch.setattr(command.entry, "free_bytes", lambda _: 200 * GIB)
    monkeypatch.setattr(command, "_free_vram", lambda _: 0)
    monkeypatch.setattr(command, "_free_shared_memory", lambda: 1024 * GIB)
    monkeypatch.setattr(command, "available_bytes", lambda: 2048 * GIB)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture
def folder(tmp_path):
    return lambda name, **changes: write_config(tmp_path / name, name, **changes)
