import pytest

from moe_plugin.cli import plan as command
from support.models.published_configs import write_config
from support.planning import GIB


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
