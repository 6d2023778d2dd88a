"""Errors that every adapter raises, in the same words."""

from collections.abc import Mapping
from typing import Any

from moe_plugin.activation import ACTIVATIONS
from moe_plugin.checks import listed
from moe_plugin.errors import PluginError
from moe_plugin.planning.engine_limits import refused_on_cuda
from moe_plugin.serving.spec import LayerSpec, describe_model

RELOADING = "moe-plugin: weights cannot be reloaded. Restart the server."


def unsupported_format(layer: str, loaded_by: str) -> PluginError:
    return PluginError(
        f"moe-plugin: the format of {layer}, which the engine loads with {loaded_by}, is not supported. "
        "Drop any --quantization flag, or use a checkpoint in a format from docs/formats.md."
    )


def unsupported_activation(layer: str, kind: str, parameters: Mapping[str, float]) -> PluginError:
    return PluginError(
        f"moe-plugin: {layer} uses the activation {kind}{f' with {parameters}' if parameters else ''}, which has no "
        f"kernel (there are {listed(ACTIVATIONS)}). Serve this model without --moe-placement."
    )


def runs_its_own_way(layer: str) -> PluginError:
    return PluginError(f"moe-plugin: {layer} runs its experts its own way. Drop --moe-placement.")


def require_whole_blocks(spec: LayerSpec, unit: int) -> None:
    if spec.tp_size == 1 or spec.intermediate % unit == 0:
        return
    whole = spec.intermediate * spec.tp_size
    sizes = [size for size in range(1, 17) if size == 1 or whole % (size * unit) == 0]
    raise PluginError(
        f"moe-plugin: {spec.name} is quantized in blocks of {unit}, and dividing its intermediate size of {whole} "
        f"among {spec.tp_size} ranks would cut one. Use a tensor parallel size of {listed(map(str, sizes))}, "
        "or expert parallelism."
    )


def require_engine_support(engine: str, config: Any, architecture: int | None) -> None:
    """`config` is the model's, from transformers. Without an architecture, the engine is not on CUDA."""
    text_config = config.get_text_config()
    quantization = describe_model(config, text_config)["quantization"]
    if architecture and (problem := refused_on_cuda(engine, text_config.model_type, quantization, architecture)):
        raise PluginError(f"moe-plugin: {problem}")
