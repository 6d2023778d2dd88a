"""A layer's experts from a GGUF file, cut down to this rank's share."""

import math
import re

import torch

from moe_plugin.checkpoint.gguf_file import GgufError, GgufFile, GgufTensor
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.core.weight import Weight

# Quantization and fine-tuning leave a router's rows pointing much the same way. Unrelated ones are orthogonal.
_LEAST_ROUTER_SIMILARITY = 0.5


class GgufExperts:
    """Whatever the engine's checkpoint holds for these experts is passed over unread."""

    def __init__(self, shard: LayerShard, file: GgufFile) -> None:
        self._shard, self._file = shard, file
        if not (index := re.search(r"(?:^|\.)(\d+)\.", shard.name)):
            raise GgufError(
                file.path, f"cannot be matched with {shard.name}, which has no layer number. Drop the flag."
            )
        self._block = f"blk.{index[1]}"
        if shard.model_layers and file.layer_counts and shard.model_layers not in file.layer_counts:
            raise self._another_model(f"it has {min(file.layer_counts)} layers, and the model {shard.model_layers}")
        self.definition = shard.define({projection: self._weight(projection) for projection in shard.projections})

    def check_router(self, router: torch.Tensor | None) -> None:
        """Shapes cannot tell two models of one architecture apart, but the routers can."""
        stored = self._file.tensors.get(f"{self._block}.ffn_gate_inp.weight")
        theirs = stored.floats() if stored else None
        if router is not None and theirs is not None and theirs.shape == router.shape:
            similarity = torch.cosine_similarity(router.to("cpu", torch.float32), theirs.float()).mean()
            if similarity < _LEAST_ROUTER_SIMILARITY:
                raise self._another_model(f"the router of {self._block} is unrelated to that of {self._shard.name}")

    def _another_model(self, reason: str) -> GgufError:
        return GgufError(
            self._file.path,
            f"is another model's file, {self._file.description}: {reason}. Use one made from the model that you serve.",
        )

    def _tensor(self, projection: str, kind: str) -> GgufTensor | None:
        """This projection's tensor, for all experts and ranks, with its shape checked."""
        shard, tensors = self._shard, self._file.tensors
        rows, columns = shard.whole_shape(projection)
        is_fused = projection != "down" and f"{self._block}.ffn_gate_up_exps.weight" in tensors
        name = f"{self._block}.ffn_{'gate_up' if is_fused else projection}_exps.{kind}"
        if (tensor := tensors.get(name)) is None:
            if kind == "weight" or (kind == "bias" and shard.has_bias):
                raise self._another_model(f"it lacks {name}")
            return None
        shape = (shard.total_experts, rows * (1 + is_fused), columns)[: {"scale": 1, "bias": 2, "weight": 3}[kind]]
        if tensor.shape != shape:
            raise self._another_model(f"{name} is {list(tensor.shape)}, and the model needs {list(shape)}")
        if is_fused and kind != "scale":
            return GgufTensor(tensor.type_name, tensor.shape, tensor.data.chunk(2, dim=1)[projection == "up"])
        return tensor

    def _rows(self) -> slice:
        """This rank's part of the intermediate size. Ranks may get unequal parts, so that no block of down is cut."""
        shard, down = self._shard, self._tensor("down", "weight")
        assert down and down.format
        whole = shard.whole_shape("down")[1]
        unit = math.lcm(down.format.unit_columns, math.gcd(whole, 32))
        blocks = whole // unit
        if blocks < shard.tp_size:
            raise GgufError(
                self._file.path,
                f"has rows of {blocks} {down.type_name} blocks in {self._block}'s down projection, "
                f"too few for {shard.tp_size} ranks. "
                f"Use a tensor parallel size of at most {blocks}, or expert parallelism.",
            )
        return slice(*(blocks * rank // shard.tp_size * unit for rank in (shard.tp_rank, shard.tp_rank + 1)))

    def _weight(self, projection: str) -> Weight:
        shard, rows = self._shard, self._rows()
        if not shard.gated and f"{self._block}.ffn_gate_exps.weight" in self._file.tensors:
            raise self._another_model("its experts have a gate, and the model's do not")
        weight = self._tensor(projection, "weight")
        bias, scale = (
            tensor.floats() if (tensor := self._tensor(projection, kind)) else None for kind in ("bias", "scale")
        )
        assert weight and weight.format
        if projection == "down":
            data = weight.data[:, :, weight.format.row_bytes(rows.start) : weight.format.row_bytes(rows.stop)]
            bias = bias if shard.tp_rank == 0 else None  # the ranks' outputs are summed
        else:
            data, bias = weight.data[:, rows], None if bias is None else bias[:, rows]
        parts = {"data": data.view(weight.format.dtypes[0]), "bias": bias, "global_scale": scale}
        local = {
            name: [part[expert] for expert in shard.expert_ids] for name, part in parts.items() if part is not None
        }
        return Weight(weight.format.name, local["data"], bias=local.get("bias"), global_scale=local.get("global_scale"))
