"""Rearranges the integer packings of checkpoints, without changing any value."""

import torch

from moe_plugin.core.formats.description import unpack_nibbles


def unpack_words(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the 4-bit or 8-bit codes of int32 words along the last dimension, lowest bits first."""
    return unpack_nibbles(_as_bytes(words)) if bits == 4 else _as_bytes(words)


def unpack_interleaved(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Return the codes of words that have the even ones in their low half, and the odd ones in their high half."""
    return unpack_words(words, bits).unflatten(-1, (-1, 2, 16 // bits)).mT.flatten(-3)


def transpose_words(words: torch.Tensor, bits: int, is_interleaved: bool) -> torch.Tensor:
    """Return `[E, K, words]`, with several rows to a word, as `[E, N, words]`, with several columns to a word.

    The result has its codes in their plain order.
    """
    experts, columns, row_words = words.shape
    count = 32 // bits  # of codes in a word
    rows = torch.empty(experts, count * row_words, columns // count, dtype=torch.int32, device=words.device)
    if words.is_meta:
        return rows
    halves = (2, count // 2) if is_interleaved else (1, count)
    rounds = [(16, 0x0000FFFF), (8, 0x00FF00FF)]
    if bits == 4:
        rounds.append((4, 0x0F0F0F0F))
    for source, out in zip(words, rows, strict=True):
        # A few words hold a square matrix of codes. Each round of swaps transposes its blocks of one size.
        square = source.unflatten(0, (-1, count)).transpose(0, 1).clone(memory_format=torch.contiguous_format)
        for shift, mask in rounds:
            low, high = square.unflatten(0, (-1, 2, shift // bits)).unbind(1)
            swap = (low >> shift).bitwise_xor_(high).bitwise_and_(mask)
            high ^= swap
            low ^= swap.bitwise_left_shift_(shift)
        out.view(row_words, *halves[::-1], -1).copy_(square.unflatten(0, halves).permute(3, 1, 0, 2))
    return rows


def signed_bytes(words: torch.Tensor) -> torch.Tensor:
    """Return as int8 the bytes of int32 words, which are offset by 128."""
    return (_as_bytes(words) ^ 0x80).view(torch.int8)


def _as_bytes(words: torch.Tensor) -> torch.Tensor:
    return words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
