"""Hands out a GGUF file's dense tensors by name, and notes which have been claimed."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix, StoredRows
from moe_plugin.checkpoint.gguf.file import GgufFile, GgufIndex, GgufTensor


@dataclass(frozen=True)
class Reader:
    """The tensors whose names start with `prefix`. With `reads_data` off they have no values, and need only headers."""

    file: GgufIndex
    reads_data: bool
    prefix: str = ""
    claimed: set[str] = field(default_factory=set)

    def block(self, index: int) -> Self:
        return replace(self, prefix=f"blk.{index}.")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.file.tensors

    def take(self, name: str) -> torch.Tensor:
        """Return a tensor, which is a FileMatrix if it is a quantized matrix. Raise if it cannot be read."""
        tensor = self._claim(name)
        matrix = self._as_matrix(name, tensor, self._rows(tensor))
        if isinstance(matrix, FileMatrix) and len(tensor.shape) != 2:
            matrix = matrix.decoded(torch.float32)
        return matrix.view(tensor.shape)

    def in_shards(self, name: str, count: int) -> Iterator[torch.Tensor]:
        """Yield a matrix in so many runs of rows. It may be far too large to be handled whole."""
        tensor = self._claim(name)
        self._scale_of(name)  # which claims it
        for rows in self._rows(tensor).chunk(count):
            if self.reads_data:
                yield self._as_matrix(name, tensor, rows)
            else:
                yield torch.empty(len(rows), tensor.shape[-1], device="meta")

    def integers(self, key: str) -> torch.Tensor:
        """Return a list from the file's metadata. `key` follows the architecture's name."""
        key = f"{self.file.architecture}.{key}"
        values = self.file.field(key)
        if not (isinstance(values, list) and all(type(value) is int for value in values)):
            raise self.file.error(f"lacks the integers of {key}, which the model needs.")
        return torch.tensor(values, device="cpu")

    def _as_matrix(self, name: str, tensor: GgufTensor, rows: torch.Tensor) -> torch.Tensor:
        if tensor.dtype:
            return self._floats(tensor, rows.view(tensor.dtype))
        assert tensor.format
        return FileMatrix.of(StoredRows(tensor.format, rows, self._scale_of(name)), tensor.shape[-1])

    def values(self, name: str) -> torch.Tensor:
        """Return a tensor in fp32, whatever its type."""
        tensor = self.take(name)
        return tensor.decoded(torch.float32) if isinstance(tensor, FileMatrix) else tensor.float()

    def _claim(self, name: str) -> GgufTensor:
        name = self.prefix + name
        tensor = self.file.tensors.get(name)
        if not tensor:
            raise self.file.error(f"lacks {name}, which the model needs.")
        if not (tensor.dtype or tensor.format):
            raise self.file.error(f"holds {name} as {tensor.type_name}, which is an unsupported type.")
        if not self.file.can_decode(tensor):
            raise self.file.error(f"is cut short in {name}, or holds it as another type than {tensor.type_name}.")
        self.claimed.add(name)
        return tensor

    def _rows(self, tensor: GgufTensor) -> torch.Tensor:
        """Return a tensor's bytes, as a matrix with a row for each of its rows."""
        count = math.prod(tensor.shape[:-1])
        if not self.reads_data:
            return torch.empty(count, tensor.nbytes // count, dtype=torch.uint8, device="meta")
        assert isinstance(self.file, GgufFile)
        return self.file.rows(tensor).view(count, -1)

    def _floats(self, tensor: GgufTensor, values: torch.Tensor) -> torch.Tensor:
        scale = self._scale_of(tensor.entry.name.removeprefix(self.prefix))
        if not self.reads_data:
            return values
        if not torch.stack(values.aminmax()).isfinite().all():
            raise self.file.error(f"has NaN or infinity in {tensor.entry.name}. Choose another file.")
        return values.clone() if scale == 1 else values.float() * scale  # the mapping cannot be written to

    def _scale_of(self, name: str) -> float:
        """Return the number by which llama.cpp multiplies a matrix, whatever its type.

        A `.scale` with more numbers than one is a tensor of its own, which a family must claim.
        """
        scale_name = f"{name.removesuffix('.weight')}.scale"
        scale = self.file.tensors.get(self.prefix + scale_name)
        if not (name.endswith(".weight") and scale and math.prod(scale.shape) == 1):
            return 1
        value = self.values(scale_name)
        return float(value) if self.reads_data else 1
