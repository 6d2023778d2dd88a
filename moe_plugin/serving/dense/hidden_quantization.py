"""Serves checkpoints in schemes that the engines have no dense kernel for, such as asymmetric GPTQ.

The engine is not shown the quantization, so it builds a 16-bit model. Each dense weight is expanded on its way in.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from moe_plugin.checkpoint.dialects.base import UNREAD, ZERO_POINTS, Dialect, contradiction, without_block_axes
from moe_plugin.checkpoint.names import experts_module
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.core import reference
from moe_plugin.model.config import HIDDEN_QUANTIZATION, quantization_config_of
from moe_plugin.serving.frontend import refusals
from moe_plugin.serving.named_tensors import Named
from moe_plugin.util.errors import PluginError
from moe_plugin.util.log import log

_FOR_THE_ENGINES_KERNELS = (*UNREAD, *ZERO_POINTS, "output_scale", "prob_output_scale")


def overrides(config: Any) -> dict[str, Any]:
    """Return the changes to a transformers config that hide its quantization, if that is needed.

    The engine merges nested ones.
    """
    values = quantization_config_of(config)
    text = config.get_text_config()
    try:
        if not Quantization(values, torch.bfloat16).expands_dense_weights:
            return {}
    except ValueError:  # the engine or the loader will say what is wrong with it
        return {}
    log.info("the engine has no kernel for this quantization, so it gets the dense weights in 16 bits")
    nested = {key: {"quantization_config": None} for key, value in vars(config).items() if value is text}
    return {HIDDEN_QUANTIZATION: values, "quantization_config": None, **nested}


def is_hidden(config: Any) -> bool:
    """Return whether `overrides` has hidden this config's quantization from the engine."""
    return bool(getattr(config, HIDDEN_QUANTIZATION, None))


def _is_dense(name: str) -> bool:
    return not experts_module(name)


def expanded(
    weights: Iterable[Named],
    quantization: Quantization,
    dtype: torch.dtype,
    is_chosen: Callable[[str], bool] = _is_dense,
) -> Iterator[Named]:
    """Yield the tensors, with each chosen matrix that is quantized as one `weight` of that type.

    A matrix is handed on once all its tensors have come, which may be from different files.
    """
    waiting: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for name, tensor in weights:
        module, _, suffix = name.rpartition(".")
        is_plain = suffix == "weight" and tensor.is_floating_point() and tensor.element_size() > 1
        if is_plain or not is_chosen(name):
            yield name, tensor
            continue
        dialect = quantization.by_the_rules(module)
        suffix = dialect.own_suffix(suffix)
        read = [key for key, stored in dialect.tensors.items() if stored.is_read]
        if suffix in read:
            waiting[module][suffix] = without_block_axes(tensor).to("cpu", copy=True)  # some loaders reuse buffers
            if len(waiting[module]) == len(read):
                yield f"{module}.weight", _expand(module, dialect, waiting.pop(module)).to(dtype)
        elif problem := contradiction(suffix, tensor):
            raise refusals.contradicts_its_config(module, problem)
        elif suffix not in _FOR_THE_ENGINES_KERNELS:
            yield name, tensor
    for module, tensors in waiting.items():
        raise PluginError(
            f"moe-plugin: the checkpoint has only {', '.join(tensors)} for {module}. "
            "Check that it has all its files, and that its config.json describes them."
        )


def _expand(module: str, dialect: Dialect, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    suffix, codes = next(iter(dialect.tensors.items()))
    columns = tensors[suffix].shape[0 if dialect.rows_last else 1] * codes.columns
    try:
        problem = dialect.refusal(columns)
        if problem:
            raise ValueError(problem.partition(". ")[0])
        one_expert = {
            suffix: part[None, :, None] if part.dim() == 1 else part[None] for suffix, part in tensors.items()
        }
        return reference.dequantize(dialect.read(one_expert, columns, None), 0)
    except (ValueError, TypeError) as error:
        raise PluginError(
            f"moe-plugin: cannot read {module} as {dialect.title}: {error}. Use another checkpoint."
        ) from error
