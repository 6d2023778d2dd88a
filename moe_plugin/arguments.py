"""Checks of the arguments that `Experts` and `Linear` share."""

import torch

from moe_plugin.core.layer_definition import PRECISIONS
from moe_plugin.core.weight import Weight
from moe_plugin.host.cores import MAX_THREADS
from moe_plugin.util.checks import check_choice, check_extent, check_storage, is_count

_PLAIN_TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)


def check_options(precision: str, threads: int | None) -> None:
    check_choice("precision", precision, PRECISIONS)
    if threads is not None and not (is_count(threads) and threads <= MAX_THREADS):
        raise ValueError(f"threads: expected None or an integer from 1 to {MAX_THREADS}, got {threads!r}")


def check_has_data(name: str, weight: Weight) -> None:
    """Raise unless a weight's tensors still hold their values. A Weight copies nothing, so they may have gone."""
    if weight._is_meta:
        raise ValueError(f"{name}: expected tensors with data, got ones on the meta device")
    for part in weight._parts:
        for tensor in part:
            check_storage(name, tensor)


def check_is_readable(name: str, tensor: torch.Tensor) -> None:
    """Raise if a call's tensor reaches beyond its storage. torch unwraps or refuses any that is not plain."""
    if not torch.compiler.is_compiling() and type(tensor) in _PLAIN_TENSOR_TYPES and torch._C._has_storage(tensor):
        check_extent(name, tensor)
