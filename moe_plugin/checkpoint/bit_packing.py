"""Rearranges the integer packings of checkpoints, without changing any value."""

import torch

from moe_plugin.core.formats.description import unpack_nibbles


def unpack_words(words: torch.Tensor) -> torch.Tensor:
    """Turns int32 into eight times as many 4-bit codes along the last dimension, lowest bits first."""
    return unpack_nibbles(_as_bytes(words))


def signed_bytes(words: torch.Tensor) -> torch.Tensor:
    """Turns int32 words of bytes that are offset by 128 into int8."""
    return (_as_bytes(words) ^ 0x80).view(torch.int8)


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
