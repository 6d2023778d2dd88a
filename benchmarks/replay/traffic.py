"""Made-up routes, as [tokens, layers, k] expert ids."""

import numpy as np


def topic(generator: np.random.Generator, shape: tuple[int, int, int], experts: int, skew: float = 1.2) -> np.ndarray:
    """Each layer ranks its experts at random, and the n-th is chosen with a weight of n to the power of -skew."""
    tokens, layers, top_k = shape
    logits = generator.permuted(np.tile(-skew * np.log(np.arange(1, experts + 1)), (layers, 1)), axis=1)
    return (-logits - generator.gumbel(size=(tokens, layers, experts))).argsort(2)[..., :top_k]
