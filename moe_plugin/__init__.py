"""Routed experts of Mixture-of-Experts models, still packed, on native kernels.

The names below are the public interface. Every submodule is private.
"""

from moe_plugin.core.activation import Activation
from moe_plugin.core.routes import unpack_routes
from moe_plugin.core.weight import Weight
from moe_plugin.experts import Experts

__all__ = ["Activation", "Experts", "Weight", "unpack_routes"]
