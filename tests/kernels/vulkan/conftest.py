import functools
import gc

import pytest

from moe_plugin.backends.vulkan import backend as gpu_module
from moe_plugin.backends.vulkan import devices as adapters
from support.devices.vulkan import Loader


@pytest.fixture(scope="session")
def _loader(tmp_path_factory):
    return Loader(tmp_path_factory.mktemp("loader"))


@pytest.fixture
def afresh(monkeypatch):
    """No device has been opened. Those that the test opens are closed after it, when the layers look for leaks."""
    with monkeypatch.context() as patch:
        patch.setattr(adapters, "instance", functools.cache(adapters.instance.__wrapped__))
        patch.setattr(gpu_module, "_opened", functools.cache(gpu_module.VulkanBackend))
        yield
    gc.collect()


@pytest.fixture
def unchecked(monkeypatch):
    """Without the start-up check, which takes seconds in software."""
    monkeypatch.setattr(gpu_module.VulkanBackend, "_check_kernels", lambda *_: None)


@pytest.fixture
def loader(_loader, afresh, unchecked, monkeypatch):
    monkeypatch.setattr(adapters, "LOADER", _loader.path)
    _loader.reset()
    yield _loader
    _loader.answers.clear()
