"""The tensors that an engine's reader hands to its model."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

Named = tuple[str, torch.Tensor]


def change_while_loading(model: Any, change: Callable[[Iterable[Named]], Iterable[Named]]) -> None:
    """Have a model load what `change` makes of the tensors that it is given. The last change that is added runs first.

    It is the model's own `load_weights` that is wrapped, since an engine's loaders have no common source of tensors.
    """
    stock = model.load_weights

    def load_weights(weights: Iterable[Named], *args: Any, **kwargs: Any) -> Any:
        return stock(change(weights), *args, **kwargs)

    model.load_weights = load_weights
