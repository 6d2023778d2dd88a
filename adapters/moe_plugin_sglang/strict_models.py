"""Lets Step-3.5 load, although it ends its loading by asserting that it has filled every parameter.

Ours include some that a checkpoint may or may not have, and with a GGUF file or a store it has none of them. The
loader proves for itself that the experts are whole, so the assertion is kept only for the other parameters.
This patch can go once that model skips the parameters that a checkpoint need not have.
"""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch

_STRICT = "Step3p5ForCausalLM"
_MESSAGE = "Some parameters are not loaded"


def excuse_the_experts(model: torch.nn.Module) -> None:
    """Have such a model's `load_weights` accept parameters of experts that were not filled."""
    for module in model.modules():
        if type(module).__name__ == _STRICT:
            vars(module)["load_weights"] = functools.partial(_load, module.load_weights)  # type: ignore[arg-type]


def _load(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    try:
        stock(*args, **kwargs)
    except AssertionError as error:
        names = re.findall(r"'([^']+)'", str(error))
        if not (str(error).startswith(_MESSAGE) and all(".experts." in name for name in names)):
            raise
