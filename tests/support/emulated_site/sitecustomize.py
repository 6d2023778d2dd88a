"""With this folder on PYTHONPATH, every process of a server finds the emulated GPU once it looks for one."""

import importlib.abc
import importlib.machinery
import os
import sys
from pathlib import Path


def open_gpu(index=None):
    sys.path.append(str(Path(__file__).parents[2]))
    from support.devices import emulated_gpu

    return emulated_gpu.open_gpu(index)


class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name != "moe_plugin.backends.cuda.backend":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda module: (
            execute(module),
            setattr(module.BACKEND, "open", staticmethod(open_gpu)),
        )
        return spec


os.environ.setdefault("MOE_PLUGIN_DENSE_KERNEL", "packed")  # emulated kernels would take hours to time
sys.meta_path.insert(0, Finder())
