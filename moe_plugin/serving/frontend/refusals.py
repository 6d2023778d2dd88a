"""Errors that every adapter raises, in the same words."""

from collections.abc import Mapping
from typing import Any

from moe_plugin.core.activation import ACTIVATIONS
from moe_plugin.engines.base import Engine
from moe_plugin.model.config import quantization_config_of
from moe_plugin.util.checks import listed
from moe_plugin.util.errors import PluginError

RELOADING = "moe-plugin: weights cannot be reloaded. Restart the server."


def unsupported_format(layer: str, loaded_by: str) -> PluginError:
    return PluginError(
        f"moe-plugin: the format of {layer}, which the engine loads with {loaded_by}, is not supported. "
        "Drop any --quantization flag, or use a checkpoint in a format from docs/formats.md."
    )


def unexpected_tensor(layer: str, suffix: str, dialect: str) -> PluginError:
    return PluginError(
        f"moe-plugin: {layer} has a {suffix} where its config.json says {dialect}, which has none. "
        "Correct the quantization_config, or use another checkpoint."
    )


def contradicts_its_config(module: str, problem: str) -> PluginError:
    return PluginError(
        f"moe-plugin: cannot read {module}: {problem}. Correct the quantization_config, or use another checkpoint."
    )


def unsupported_activation(layer: str, kind: str, parameters: Mapping[str, float]) -> PluginError:
    given = f" with {parameters}" if parameters else ""
    return PluginError(
        f"moe-plugin: {layer} uses the activation {kind}{given}, which has no "
        f"kernel (there are {listed(ACTIVATIONS)}). Serve this model without --moe-placement."
    )


def runs_its_own_way(layer: str) -> PluginError:
    return PluginError(f"moe-plugin: {layer} runs its experts its own way. Drop --moe-placement.")


def require_engine_support(engine: Engine, config: Any, capability: int | None) -> None:
    """Raise PluginError if the engine cannot serve a model on a GPU of that compute capability.

    `config` is the model's, from transformers. Without a capability, the engine is not on CUDA.
    """
    model_type = config.get_text_config().model_type
    quantization = quantization_config_of(config)
    problem = engine.refusal_on_gpu(model_type, quantization, capability) if capability else None
    if problem:
        raise PluginError(f"moe-plugin: {problem}")
