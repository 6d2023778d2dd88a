"""The tensors that each kind of checkpoint stores, for an engine whose own methods declare them for a GPU kernel.

They are declared as the checkpoint has them, under the names that `dialects` reads.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from moe_plugin.serving.spec import LayerSpec

ALL = 0  # rows or columns


@dataclass(frozen=True)
class Stored:
    """One tensor of a projection, with the block of weights that each of its elements stands for."""

    dtype: torch.dtype
    rows: int = 1
    columns: int = 1


@dataclass(frozen=True)
class Layout:
    tensors: Mapping[str, Stored]  # by suffix
    rows_last: bool = False
    fp8_block: tuple[int, int] | None = None

    @property
    def unit(self) -> int:
        """The intermediate size can be cut only at multiples of this."""
        return math.lcm(*(size for each in self.tensors.values() for size in (each.rows, each.columns) if size != ALL))

    def declare(self, spec: LayerSpec) -> dict[str, torch.Tensor]:
        declared = {}
        for stem, projection, copies in (("w13", "up", 1 + spec.gated), ("w2", "down", 1)):
            rows, columns = spec.shape(projection)
            for suffix, stored in self.tensors.items():
                shape = [copies * _count(rows, stored.rows), _count(columns, stored.columns)]
                if stored.rows == ALL:
                    shape = [copies] if stem == "w13" else []
                declared[f"{stem}_{suffix}"] = (shape[::-1] if self.rows_last else shape), stored.dtype
            if spec.has_bias:
                declared[f"{stem}_bias"] = [copies * rows], torch.float32
        return {
            name: torch.empty(len(spec.expert_ids), *shape, dtype=dtype, device="meta")
            for name, (shape, dtype) in declared.items()
        }


def _count(weights: int, block: int) -> int:
    return 1 if block == ALL else -(-weights // block)


_FP8, _FP4_PAIRS, _PER_TENSOR = Stored(torch.float8_e4m3fn), Stored(torch.uint8, 1, 2), Stored(torch.float32, ALL, ALL)


def _scale(group: int = ALL) -> Stored:
    """Of integers. Memory is planned by this type, which is the usual one; loading keeps the checkpoint's own."""
    return Stored(torch.bfloat16, 1, max(group, ALL))  # configs say -1 for a whole row


def plain(dtype: torch.dtype) -> Layout:
    return Layout({"weight": Stored(dtype)})


def fp8(block: tuple[int, int] | None = None, scale_name: str = "weight_scale_inv") -> Layout:
    if block is None:
        return Layout({"weight": _FP8, "weight_scale": _PER_TENSOR})
    return Layout({"weight": _FP8, scale_name: Stored(torch.float32, *block)}, fp8_block=(block[0], block[1]))


def per_channel(dtype: torch.dtype) -> Layout:
    scale = Stored(torch.float32, 1, ALL) if dtype.is_floating_point else _scale()
    return Layout({"weight": Stored(dtype), "weight_scale": scale})


def mxfp4(data_name: str = "weight") -> Layout:
    return Layout({data_name: _FP4_PAIRS, "weight_scale": Stored(torch.uint8, 1, 32)})


def fp4_under_fp8() -> Layout:
    return Layout({"weight": Stored(torch.int8, 1, 2), "weight_scale_inv": Stored(torch.float8_e8m0fnu, 1, 32)})


def nvfp4(data_name: str = "weight", global_name: str = "weight_scale_2") -> Layout:
    return Layout({data_name: _FP4_PAIRS, "weight_scale": Stored(_FP8.dtype, 1, 16), global_name: _PER_TENSOR})


def gptq(bits: int, group: int) -> Layout:
    zeros = Stored(torch.int32, 32 // bits, _scale(group).columns)
    return Layout({"qweight": Stored(torch.int32, 1, 32 // bits), "scales": _scale(group), "qzeros": zeros}, True)


def awq(bits: int, group: int) -> Layout:
    return Layout({**gptq(bits, group).tensors, "qweight": Stored(torch.int32, 32 // bits, 1)}, True)


def compressed_tensors(weights: Mapping[str, Any], format: str) -> Layout | None:
    """`weights` is that entry of one of the config's groups."""
    bits, strategy, group = weights["num_bits"], weights["strategy"], weights.get("group_size") or ALL
    match weights["type"], bits, strategy:
        case "int", 4 | 8, "group" | "channel" if format == "pack-quantized":
            tensors = {"weight_packed": Stored(torch.int32, 1, 32 // bits), "weight_scale": _scale(group)}
            zeros = {} if weights["symmetric"] else {"weight_zero_point": gptq(bits, group).tensors["qzeros"]}
            return Layout(tensors | zeros)
        case "int", 8, "channel" if weights["symmetric"]:
            return per_channel(torch.int8)
        case "float", 8, "channel":
            return per_channel(_FP8.dtype)
        case "float", 8, "tensor" | "block":
            return fp8(weights.get("block_structure"), "weight_scale")
        case "float", 4, "group" if group == 32:
            return mxfp4("weight_packed")
        case "float", 4, "tensor_group" if group == 16:
            return nvfp4("weight_packed", "weight_global_scale")
    return None
