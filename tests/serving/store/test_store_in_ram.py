"""A store on a tmpfs."""

import tempfile
from pathlib import Path

import pytest

from moe_plugin.backends.base import Options
from moe_plugin.host import memory
from moe_plugin.storage.store import drive
from moe_plugin.storage.store.drive import is_in_ram
from moe_plugin.util.errors import OutOfMemoryError
from support.serving.stores import Model


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(drive, "is_in_ram", is_in_ram)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Model(Path(folder))


def test_other_file_systems_are_not_taken_for_ram():
    assert not is_in_ram(Path("/proc/no/such/folder"))


@pytest.mark.parametrize(("ram", "available"), [("auto", (512 << 20) + 2_500_000), ("9G", 2_500_000)])
def test_its_files_count_as_ram_until_they_are_written(ram, available, model, monkeypatch, log):
    settings = {"ram": ram, "options": Options(batch_tokens=1)}
    with monkeypatch.context() as scarce:
        scarce.setattr(memory, "available_bytes", lambda: available)
        with pytest.raises(OutOfMemoryError, match="store on a tmpfs"):
            model.serve(**settings)
    model.serve(**settings)
    monkeypatch.setattr(memory, "available_bytes", lambda: available)
    model.serve(**settings)
    assert model.found == 3 and "is on a tmpfs, so the store takes RAM too" in log.text
