"""Gathers what an engine's loader writes to one dense layer's weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix
from moe_plugin.core.finite import part_not_finite
from moe_plugin.core.weight import Weight
from moe_plugin.serving.stand_in import StandIn
from moe_plugin.util.errors import PluginError


class _Region(NamedTuple):
    """A rectangle of a weight."""

    first_row: int
    first_column: int
    rows: int
    columns: int


@dataclass(frozen=True)
class WholeWeight:
    """A layer's whole weight."""

    weights: list[Weight]  # one under another
    inputs: torch.Tensor | None  # for each of their columns, if they are not the layer's own; see FileMatrix.packable
    padding: int  # rows of zeros that follow them


class Pieces:
    """The parts of a weight that have arrived. Those of a GGUF file are not read until `assemble`."""

    def __init__(self, name: str, shape: tuple[int, int], dtype: torch.dtype) -> None:
        self.name = name
        self.shape = shape
        self.on_arrival: Callable[[Weight], Weight] = _copied  # of 16-bit values, whose buffer a loader may reuse
        self._dtype = torch.float16 if dtype == torch.float16 else torch.bfloat16
        self._pieces: dict[_Region, FileMatrix | Weight | None] = {}  # with None for zeros

    def stand_in(self, dtype: torch.dtype) -> StandIn:
        """Return what the engine's loader is to write the weight to."""
        return StandIn(torch.empty(self.shape, dtype=dtype, device="meta"), self._write)

    def preview(self) -> Weight:
        """Return the weight as 16-bit values will make it, on the meta device."""
        values = torch.empty(1, *self.shape, dtype=self._dtype, device="meta")
        return Weight("fp16" if self._dtype == torch.float16 else "bf16", values)

    def fill(self, values: torch.Tensor) -> None:
        self._write(torch.empty(self.shape, device="meta"), values)

    def _write(self, view: torch.Tensor, values: torch.Tensor) -> None:
        """Keep the values that the engine has written to a view of the stand-in."""
        if not view.numel():
            return
        is_zero = values.dim() == 0 and not values
        is_window = view.dim() == 2 and view.stride() == (self.shape[1], 1)
        fits = values.shape == view.shape and values.is_floating_point() and values.element_size() > 1
        if not (is_window and (is_zero or fits)):
            raise PluginError(
                f"moe-plugin: {self.name} expected a piece of {list(view.shape)} floats, got {list(values.shape)} of "
                f"{values.dtype}. The weights do not match config.json: correct that, or use others."
            )
        region = _Region(*divmod(int(view.storage_offset()), self.shape[1]), *view.shape)
        if is_zero:
            self._pieces[region] = None
        elif isinstance(values, FileMatrix):
            self._pieces[region] = values
        else:
            self._pieces[region] = self.on_arrival(self._finite(self._as_weight(values)))

    def assemble(self) -> WholeWeight:
        """Return the weight, and forget its pieces. Raise unless every one of them has arrived."""
        pieces = sorted(self._pieces.items(), key=lambda item: item[0])
        self._pieces = {}
        self._require_whole([region for region, _ in pieces], [region for region, piece in pieces if piece is not None])
        bands = [(region, piece) for region, piece in pieces if region.first_column == 0]
        padding = 0
        while bands[-1][1] is None:
            padding += bands.pop()[0].rows

        columns = bands[0][0].columns
        weights = []
        inputs = None
        for region, piece in bands:
            if piece is None:
                weights.append(self._as_weight(torch.zeros(region.rows, columns, dtype=self._dtype, device="cpu")))
            elif isinstance(piece, FileMatrix):
                parts, inputs = piece.packable()
                if inputs is not None and len(bands) > 1:  # the other pieces need the inputs as they are
                    parts = [self._as_weight(piece.decoded(self._dtype))]
                    inputs = None
                weights += map(self._finite, parts)
            else:
                weights.append(piece)
        if inputs is None and columns < self.shape[1]:  # the engine has padded the columns with zeros
            inputs = torch.arange(columns, device="cpu")
        return WholeWeight(weights, inputs, padding)

    def _require_whole(self, regions: list[_Region], with_values: list[_Region]) -> None:
        """Raise unless the regions tile the weight in bands of rows, with all values in the same first columns."""
        row = 0
        column = 0
        for region in regions:
            if (region.first_row, region.first_column) != (row, column):
                break
            column += region.columns
            if column == self.shape[1]:
                row += region.rows
                column = 0
        spans = {(region.first_column, region.columns) for region in with_values}
        area = sum(region.rows * region.columns for region in regions)
        if row < self.shape[0]:
            raise PluginError(
                f"moe-plugin: nothing fills {self.name}.weight from its row {row} on. "
                "Check that the weights are all there, and that config.json is theirs."
            )
        if area != self.shape[0] * self.shape[1] or len(spans) != 1 or min(spans)[0]:
            raise PluginError(
                f"moe-plugin: the engine fills {self.name}.weight in pieces that cannot be packed. "
                "Serve this model from its own checkpoint, without --moe-dense."
            )

    def _as_weight(self, values: torch.Tensor) -> Weight:
        """Return floats in 16 bits, rounded as the engine would round them."""
        return Weight("fp16" if self._dtype == torch.float16 else "bf16", values.to("cpu", self._dtype)[None])

    def _finite(self, weight: Weight) -> Weight:
        part = part_not_finite(weight._format, weight._expert(0))
        if part:
            raise PluginError(f"moe-plugin: {self.name} has a {part} that is NaN or infinite. Use other weights.")
        return weight


def _copied(weight: Weight) -> Weight:
    return Weight(weight._format.name, weight._data[0].clone()[None])
