"""The tensors that a checkpoint has before it is quantized, from the model that transformers builds on no device.

Only transformers' own classes are used. Code that comes with a model never runs, and nothing is downloaded.
"""

import contextlib
import io
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from moe_plugin.checkpoint import names
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.config import MOST_LAYERS, levels
from moe_plugin.util.log import log

Shapes = dict[str, tuple[int, ...]]  # by the names that a checkpoint uses

# Language models that transformers has only inside a model with a vision encoder.
_WRAPPERS = {"step3p5": "step3p7", "minimax_m3": "minimax_m3_vl"}
# Keys that name code to fetch or run, or that change no shape.
_DROPPED = re.compile(r"auto_map|(quantization|compression)_config|_?(attn|experts)_implementation\w*|_name_or_path")
_MOST_TENSORS = 50_000


def is_in_transformers(class_name: str, model_type: str = "") -> bool:
    """Return whether transformers has this class, or one for this type of model."""
    classes = _classes()
    return model_type in classes or class_name in classes.values()


def shapes_of(model: Architecture) -> Shapes:
    """Return the shapes of a model's tensors, or nothing if transformers cannot build it.

    Each layer has only one of its routed experts.
    """
    classes = _classes()
    for level in levels(model.values):
        model_type = str(level.get("model_type"))
        architectures = str(level.get("architectures"))
        listed = (name for name in classes.values() if repr(name) in architectures)
        name = classes.get(model_type) or classes.get(_WRAPPERS.get(model_type, "")) or next(listed, None)
        if name:
            try:
                with _quietly():
                    return _build(name, _safe_copy(level), model.config.experts)
            except Exception as error:  # of any kind, since it is a model's own code that meets a user's config
                log.debug("transformers cannot build %s: %r", name, error)
    return {}


def _classes() -> dict[str, str]:
    """Return the name of the class that generates text, by model type."""
    from transformers.models.auto import modeling_auto as auto

    return {**auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}


def _safe_copy(values: Any) -> Any:
    """Return a copy of a config, without the keys that name code to fetch or run. Raise for an absurd count of layers.

    It is a copy since classes change what they are given.
    """
    if isinstance(values, list):
        return list(map(_safe_copy, values))
    if not isinstance(values, Mapping):
        return values
    if values.keys() == {"__float__"}:  # as transformers saves an infinity
        return float(values["__float__"])
    for key, value in values.items():
        if re.search("(layers|depth|blocks)$", str(key)) and isinstance(value, int) and value > MOST_LAYERS:
            raise ValueError(f"{key} is {value}")
    return {key: _safe_copy(value) for key, value in values.items() if not _DROPPED.fullmatch(str(key))}


def _build(class_name: str, values: dict[str, Any], experts: int) -> Shapes:
    """Build a model on the meta device, and return its tensors' shapes."""
    import transformers
    from transformers.core_model_loading import revert_weight_conversion

    model_class = getattr(transformers, class_name)
    has_encoders = values.pop("model_type", None) not in _WRAPPERS
    if "text_config" in model_class.config_class.sub_configs and "text_config" not in values:
        values = {"text_config": values}
    config = model_class.config_class.from_dict(values, attn_implementation="eager")
    with torch.device("meta"), _limiting_tensors(_MOST_TENSORS):
        model = model_class(config)
    tensors = {
        name: tensor[:1] if _is_stacked(name) and len(tensor) >= experts else tensor
        for name, tensor in model.named_parameters()
        if not re.search(r"\.experts\.[1-9]", name)
    }
    in_checkpoint = revert_weight_conversion(model, tensors)
    shapes = {_corrected(name): tuple(tensor.shape) for name, tensor in in_checkpoint.items()}
    return {name: shape for name, shape in shapes.items() if has_encoders or not names.is_encoder(name)}


def _is_stacked(name: str) -> bool:
    """Return whether a tensor holds all of a layer's routed experts."""
    return bool(names.experts_module(name)) and ".experts.0." not in name


def _corrected(name: str) -> str:
    """Return a checkpoint's name without the renamings that transformers applies more widely than they were meant."""
    name = re.sub(r"\.block_sparse_moe(?=\.(gate|up|down)_proj)", ".mlp", name)
    return name.replace("language_model.model.blocks.", "language_model.model.layers.")


@contextlib.contextmanager
def _limiting_tensors(tensors: int) -> Iterator[None]:
    """Raise once a build has made more than that many tensors, as an absurd count would keep it going."""
    left = iter(range(tensors))

    def count(*_: object) -> None:
        if next(left, None) is None:
            raise ValueError(f"it has over {tensors} tensors")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count):
        yield


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers. Its advice is for those who run the model, and would corrupt the output of --json."""
    from transformers import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.set_verbosity(verbosity)
