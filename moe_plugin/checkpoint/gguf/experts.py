"""A layer's experts from a GGUF file, cut down to this rank's share."""

from dataclasses import replace

import torch

from moe_plugin.checkpoint.gguf.file import GgufFile, GgufTensor
from moe_plugin.checkpoint.gguf.layer import ExpectedExperts, GgufLayer, runs_of
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.core.formats import Format
from moe_plugin.core.lazy_weight import LazyWeight
from moe_plugin.core.weight import SourceMatrix, Weight


class GgufExperts:
    """One rank's experts of one layer. Whatever the engine's checkpoint holds for them is passed over unread."""

    def __init__(self, shard: LayerShard, file: GgufFile) -> None:
        self._shard = shard
        self._file = file
        self.layer = _block_of(shard, file)
        shapes = {projection: shard.whole_shape(projection) for projection in shard.projections}
        model_layers = None if shard.is_draft else shard.model_layers  # engines change the number in a draft's config
        needs = ExpectedExperts(shard.total_experts, shapes, shard.has_bias, model_layers)
        self._tensors = GgufLayer(file, self.layer, needs)
        self.definition = shard.define({projection: self._weight(projection) for projection in shard.projections})

    def take_over_scale(self, routers_scale: torch.Tensor | None) -> None:
        """Set the factor that the engine's router gives each expert to 1, where the file's scale includes it.

        With NVFP4 the file has only their product. This way the packed experts depend on nothing but the file.
        """
        if not (self._file.holds_the_routers_scale and self._tensors.tensor("down", "scale")):
            return
        if routers_scale is None:
            raise self._tensors.another_model(f"its router scales each expert, and that of {self._shard.name} does not")
        routers_scale.data.fill_(1)

    def _values(self, projection: str, kind: str) -> torch.Tensor | None:
        """Return a projection's weight, bias or scale for all experts and ranks, or None if the file has none."""
        tensor = self._tensors.tensor(projection, kind)
        if not tensor:
            return None
        values = self._file.stored_rows(tensor) if kind == "weight" else self._file.values(tensor).float()
        if kind == "scale" or "gate_up" not in tensor.entry.name:
            return values
        gate, up = values.chunk(2, dim=1)
        return up if projection == "up" else gate

    def _matrices(self, projection: str) -> GgufTensor:
        tensor = self._tensors.tensor(projection, "weight")
        assert tensor
        return tensor

    def _share(self) -> slice:
        """Return this rank's part of the intermediate size. Parts may be unequal, so that no block of down is cut."""
        shard = self._shard
        down = self._matrices("down")
        blocks = runs_of(down)
        unit = down.shape[-1] // blocks
        if blocks < shard.tp_size:
            raise self._file.error(
                f"has rows of {blocks} {down.type_name} blocks in blk.{self.layer}'s down projection, "
                f"too few for {shard.tp_size} ranks. "
                f"Use a tensor parallel size of at most {blocks}, or expert parallelism."
            )
        for tensor in map(self._matrices, shard.projections):
            if tensor is not down and tensor.interleaving and unit % tensor.interleaving.rows:
                raise self._file.error(
                    f"holds {tensor.entry.name} as {tensor.type_name}, whose groups of rows cannot be cut into runs of "
                    f"{unit}. Choose a file whose rows are not interleaved."
                )
        first_block = blocks * shard.tp_rank // shard.tp_size
        end_block = blocks * (shard.tp_rank + 1) // shard.tp_size
        return slice(first_block * unit, end_block * unit)

    def _weight(self, projection: str) -> Weight:
        """Return this rank's share of one projection."""
        shard = self._shard
        share = self._share()
        data, bias, scale = (self._values(projection, kind) for kind in ("weight", "bias", "scale"))
        assert data is not None
        format = self._matrices(projection).format
        interleaving = self._matrices(projection).interleaving
        assert format
        # The window has the share's shape, but not yet its bytes if those must be rearranged.
        if projection == "down":
            start = format.row_bytes(share.start)
            stop = format.row_bytes(share.stop)
            bias = bias if shard.tp_rank == 0 else None  # the ranks' outputs are summed
        else:
            start = format.row_prefix_bytes
            stop = data.shape[2]
            data = data[:, share]
            bias = None if bias is None else bias[:, share]
        prefix = format.row_prefix_bytes  # a scale, which every rank's part of the row needs
        window = self._of_this_rank(format, data[:, :, start - prefix : stop], bias, scale)
        if not interleaving and (not prefix or start == prefix):
            return window
        together = interleaving.rows if interleaving else 1

        def rearranged(index: int) -> SourceMatrix:
            stored = data[shard.expert_ids[index]]
            if stop - start + prefix < stored.shape[1]:
                groups = stored.view(-1, together * stored.shape[1])
                parts = [groups[:, : together * prefix], groups[:, together * start : together * stop]]
                stored = torch.cat(parts, dim=1).view(len(stored), -1)
            return replace(window._expert(index), data=interleaving.undo(stored) if interleaving else stored)

        return LazyWeight(window, rearranged)

    def _of_this_rank(
        self, format: Format, data: torch.Tensor, bias: torch.Tensor | None, scale: torch.Tensor | None
    ) -> Weight:
        """Return the weight of this rank's experts, given the tensors of all experts."""
        parts = {"data": data.view(format.dtypes[0]), "bias": bias, "global_scale": scale}
        ids = self._shard.expert_ids
        local = {name: [part[expert] for expert in ids] for name, part in parts.items() if part is not None}
        # F8_E4M3 has no scale but the expert's, so its one block has a scale of 1.
        ones = torch.ones(len(ids), 1, 1, dtype=torch.float32, device="cpu") if format.scales else None
        block = (data.shape[1], data.shape[2]) if format.scales else None
        return Weight(
            format.name,
            local["data"],
            ones,
            block=block,
            bias=local.get("bias"),
            global_scale=local.get("global_scale"),
        )


def _block_of(shard: LayerShard, file: GgufFile) -> int:
    """Return the file's block that holds a layer. Some drafts number their layers from 0."""
    number = shard.layer_number
    if number is None:
        raise file.error(f"cannot be matched with {shard.name}, which has no layer number. Drop the flag.")
    if shard.is_draft and number not in file.mtp_blocks:
        return file.mtp_blocks.start + number
    return number
