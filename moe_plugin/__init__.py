"""Routed experts and dense layers of Mixture-of-Experts models, still packed, on native kernels.

The names below are the public interface. Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING

# Each is imported on first use, so that `moe-plugin --help` does not wait for torch.
if TYPE_CHECKING:
    from moe_plugin.core.activation import Activation
    from moe_plugin.core.routes import unpack_routes
    from moe_plugin.core.weight import Weight
    from moe_plugin.experts import Experts
    from moe_plugin.linear import Linear

__all__ = ["Activation", "Experts", "Linear", "Weight", "unpack_routes"]
_MODULES = {
    "Activation": "core.activation",
    "Experts": "experts",
    "Linear": "linear",
    "Weight": "core.weight",
    "unpack_routes": "core.routes",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = importlib.import_module(f"{__name__}.{_MODULES[name]}")
    value = getattr(module, name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
