"""A layer's experts from a GGUF file, cut down to this rank's share."""

import math
import re
from dataclasses import replace

import torch

from moe_plugin.checkpoint.gguf_file import GgufError, GgufFile, GgufTensor
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.core.formats import Format
from moe_plugin.core.lazy_weight import LazyWeight
from moe_plugin.core.weight import ExpertMatrix, Weight

# Quantization and fine-tuning leave a router's rows pointing much the same way. Unrelated ones are orthogonal.
_LEAST_ROUTER_SIMILARITY = 0.5


class GgufExperts:
    """Whatever the engine's checkpoint holds for these experts is passed over unread."""

    def __init__(self, shard: LayerShard, file: GgufFile) -> None:
        self._shard, self._file = shard, file
        if not (index := re.search(r"(?:^|\.)(\d+)\.", shard.name)):
            raise file.error(f"cannot be matched with {shard.name}, which has no layer number. Drop the flag.")
        self._block = f"blk.{index[1]}"
        if shard.model_layers and file.layer_counts and shard.model_layers not in file.layer_counts:
            raise self._another_model(f"it has {min(file.layer_counts)} layers, and the model {shard.model_layers}")
        file.check_experts(lambda block: block == int(index[1]))
        self.definition = shard.define({projection: self._weight(projection) for projection in shard.projections})

    def check_router(self, router: torch.Tensor | None) -> None:
        """Shapes cannot tell two models of one architecture apart, but the routers can."""
        stored = self._file.tensors.get(f"{self._block}.ffn_gate_inp.weight")
        theirs = self._file.floats(stored) if stored else None
        if router is not None and theirs is not None and theirs.shape == router.shape:
            similarity = torch.cosine_similarity(router.to("cpu", torch.float32), theirs.float()).mean()
            if similarity < _LEAST_ROUTER_SIMILARITY:
                raise self._another_model(f"the router of {self._block} is unrelated to that of {self._shard.name}")

    def take_over_scale(self, routers_scale: torch.Tensor | None) -> None:
        """Sets the factor that the engine's router gives each expert to 1, where the file's scale includes it.

        With NVFP4 the file has only their product. This way the packed experts depend on nothing but the file.
        """
        if not self._tensor("down", "scale"):
            return
        if routers_scale is not None:
            routers_scale.data.fill_(1)
        elif self._file.holds_the_routers_scale:
            raise self._another_model(f"its router scales each expert, and that of {self._shard.name} does not")

    def _another_model(self, reason: str) -> GgufError:
        return self._file.error(
            f"is another model's file, {self._file.description}: {reason}. Use one made from the model that you serve."
        )

    def _tensor(self, projection: str, kind: str) -> GgufTensor | None:
        """This projection's tensor, for all experts and ranks, with its shape checked. It may hold gate and up."""
        shard, tensors = self._shard, self._file.tensors
        rows, columns = shard.whole_shape(projection)
        is_fused = projection != "down" and f"{self._block}.ffn_gate_up_exps.{kind}" in tensors
        name = f"{self._block}.ffn_{'gate_up' if is_fused else projection}_exps.{kind}"
        if (tensor := tensors.get(name)) is None:
            if kind == "weight" or (kind == "bias" and shard.has_bias):
                raise self._another_model(f"it lacks {name}")
            return None
        shape = (shard.total_experts, rows * (1 + is_fused), columns)[: {"scale": 1, "bias": 2, "weight": 3}[kind]]
        if tensor.shape != shape:
            raise self._another_model(f"{name} is {list(tensor.shape)}, and the model needs {list(shape)}")
        return tensor

    def _values(self, projection: str, kind: str) -> torch.Tensor | None:
        if not (tensor := self._tensor(projection, kind)):
            return None
        values = self._file.rows(tensor) if kind == "weight" else self._file.floats(tensor)
        assert values is not None
        is_fused = kind != "scale" and "gate_up" in tensor.entry.name
        return values.chunk(2, dim=1)[projection == "up"] if is_fused else values

    def _format(self, projection: str) -> Format:
        tensor = self._tensor(projection, "weight")
        assert tensor and tensor.format
        return tensor.format

    def _share(self) -> slice:
        """This rank's part of the intermediate size. Ranks may get unequal parts, so that no block of down is cut."""
        shard, down = self._shard, self._tensor("down", "weight")
        assert down and down.format
        whole = shard.whole_shape("down")[1]
        unit = math.lcm(down.format.unit_columns, math.gcd(whole, 32))
        blocks = whole // unit
        if blocks < shard.tp_size:
            raise self._file.error(
                f"has rows of {blocks} {down.type_name} blocks in {self._block}'s down projection, "
                f"too few for {shard.tp_size} ranks. "
                f"Use a tensor parallel size of at most {blocks}, or expert parallelism."
            )
        return slice(*(blocks * rank // shard.tp_size * unit for rank in (shard.tp_rank, shard.tp_rank + 1)))

    def _weight(self, projection: str) -> Weight:
        shard, share = self._shard, self._share()
        if not shard.gated and f"{self._block}.ffn_gate_exps.weight" in self._file.tensors:
            raise self._another_model("its experts have a gate, and the model's do not")
        data, bias, scale = (self._values(projection, kind) for kind in ("weight", "bias", "scale"))
        assert data is not None
        format = self._format(projection)
        if projection != "down":
            return self._own_experts(format, data[:, share], None if bias is None else bias[:, share], scale)
        bias = bias if shard.tp_rank == 0 else None  # the ranks' outputs are summed
        # Some formats start each row with a scale, which every rank's part of the row needs.
        prefix, start, stop = (format.row_bytes(columns) for columns in (0, share.start, share.stop))
        window = self._own_experts(format, data[:, :, start - prefix : stop], bias, scale)
        if not (prefix and share.start):
            return window

        def with_prefix(index: int) -> ExpertMatrix:
            rows = data[shard.expert_ids[index]]
            return replace(window._expert(index), data=torch.cat([rows[:, :prefix], rows[:, start:stop]], dim=1))

        return LazyWeight(window, with_prefix)

    def _own_experts(
        self, format: Format, data: torch.Tensor, bias: torch.Tensor | None, scale: torch.Tensor | None
    ) -> Weight:
        parts = {"data": data.view(format.dtypes[0]), "bias": bias, "global_scale": scale}
        ids = self._shard.expert_ids
        local = {name: [part[expert] for expert in ids] for name, part in parts.items() if part is not None}
        return Weight(format.name, local["data"], bias=local.get("bias"), global_scale=local.get("global_scale"))
