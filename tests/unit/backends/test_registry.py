"""Back ends are found by their folders, and imported only when they are asked for."""

import pytest

from moe_plugin.backends import registry
from moe_plugin.backends.base import Backend
from support.tools import python


@pytest.mark.parametrize("name", ["cpu", "cuda", "vulkan"])
def test_each_folder_is_a_back_end(name):
    found = registry.backend_class(f"{name}:1")
    assert issubclass(found, Backend) and not found.__abstractmethods__ and found.is_gpu == (name in registry.GPUS)


def test_the_public_face_and_a_worker_import_no_gpus_back_end():
    code = "import sys, moe_plugin.serving.worker; print(*sys.modules)"
    folders = {
        name.split(".")[2] for name in python("-c", code).stdout.split() if name.startswith("moe_plugin.backends.")
    }
    assert "cpu" in folders and folders.isdisjoint(registry.GPUS)
