"""Routed experts of Mixture-of-Experts models, still packed, on native kernels.

The names below are the public interface. Every submodule is private.
"""

from moe_plugin.activation import Activation
from moe_plugin.experts import Experts
from moe_plugin.routes import unpack_routes
from moe_plugin.weight import Weight

__all__ = ["Activation", "Experts", "Weight", "unpack_routes"]
