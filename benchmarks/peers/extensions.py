"""Loads the peers' native modules alone. Their packages would import whole serving stacks."""

import importlib.util
from types import ModuleType

from peers.workload import installed


def load(name: str, pattern: str) -> ModuleType:
    (path,) = installed("packages").glob(pattern)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
