"""What a linear layer is on any device."""

import torch


class PackedLinear(torch.nn.Module):
    """Matrices that take the same inputs, and whose outputs lie side by side.

    Its tensors are buffers that no checkpoint has. A compiled graph takes those as inputs, so it holds nothing that is
    true of only one process.
    """

    kernel: str  # such as "q4_k+q6_k/avx2/fast"
    outputs: int
    nbytes: int

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Return the `[T, outputs]` products of `[T, K]` inputs, in their dtype."""
        raise NotImplementedError

    def rows(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return the `[T, K]` weights of `[T]` rows, as an embedding does."""
        raise NotImplementedError
