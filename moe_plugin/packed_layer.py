"""What `Experts` and `Linear` have in common once they are built."""

from typing import Self

from moe_plugin.backends.base import Layer
from moe_plugin.backends.linear import PackedLinear


class PackedLayer:
    """A layer of packed weights. It never changes, so a copy of it is the layer itself."""

    _layer: Layer | PackedLinear

    @property
    def nbytes(self) -> int:
        """Bytes of weights held, on all devices."""
        return self._layer.nbytes

    @property
    def kernel(self) -> str:
        """The kernel's name, such as "int4/avx2/fast", "int4/sm_89/fast" or, split, "int4/sm_89+avx2/fast"."""
        return self._layer.kernel

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self
