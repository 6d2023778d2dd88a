"""With this folder on PYTHONPATH, an engine behaves like a new release that has all the names which the plugin uses.

FAULT says what it does otherwise: `reads` looks at the values of every parameter once the checkpoint has been read, and
`swaps` loads each expert's gate as its up projection and the reverse.
"""

import importlib.abc
import importlib.machinery
import os
import sys

_LOADERS = ("vllm.model_executor.models.qwen3_moe", "sglang.srt.models.qwen3_moe")


def _swapped(name):
    return name.replace("gate_proj", "\0").replace("up_proj", "gate_proj").replace("\0", "up_proj")


def _plant(model_class):
    stock = model_class.load_weights

    def load_weights(model, weights):
        if os.environ["FAULT"] == "swaps":
            return stock(model, ((_swapped(name), tensor) for name, tensor in weights))
        loaded = stock(model, weights)
        model.checksums = [parameter.sum() for parameter in model.parameters()]
        return loaded

    model_class.load_weights = load_weights


class _Planting(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name not in _LOADERS:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def exec_module(module):
            execute(module)
            _plant(module.Qwen3MoeForCausalLM)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Planting())
