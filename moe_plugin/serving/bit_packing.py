"""Rearranges the integer packings of checkpoints, without changing any value."""

import torch

from moe_plugin.formats.description import unpack_nibbles


def unpack_words(words: torch.Tensor) -> torch.Tensor:
    """int32 to eight times as many 4-bit codes along the last dimension, lowest bits first."""
    return unpack_nibbles(_as_bytes(words))


def signed_bytes(words: torch.Tensor) -> torch.Tensor:
    """int32 words of bytes that are offset by 128, to int8."""
    return (_as_bytes(words) ^ 0x80).view(torch.int8)


def unpack_awq(words: torch.Tensor) -> torch.Tensor:
    """AWQ keeps the even ones of eight codes in a word's low half, and the odd ones in its high half."""
    return unpack_words(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)


def awq_to_rows(qweight: torch.Tensor) -> torch.Tensor:
    """`[E, K, N / 8]`, with eight rows to a word, to `[E, N, K / 8]`, with eight columns to a word."""
    experts, columns, row_words = qweight.shape
    rows = torch.empty(experts, 8 * row_words, columns // 8, dtype=torch.int32, device=qweight.device)
    for source, out in zip(qweight, rows, strict=True) if not qweight.is_meta else ():
        # Eight words hold an 8 x 8 matrix of nibbles. Three rounds of swaps transpose it.
        words = source.unflatten(0, (-1, 8)).transpose(0, 1).clone(memory_format=torch.contiguous_format)
        for span, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
            low, high = words.unflatten(0, (-1, 2, span)).unbind(1)
            swap = (low >> 4 * span).bitwise_xor_(high).bitwise_and_(mask)
            high ^= swap
            low ^= swap.bitwise_left_shift_(4 * span)
        out.view(row_words, 4, 2, -1).copy_(words.unflatten(0, (2, 4)).permute(3, 1, 0, 2))
    return rows


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
