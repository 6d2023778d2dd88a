"""The ways in which checkpoints spell a format.

Both engines declare a layer's tensors as `w13_<suffix>`, which holds gate and up, and `w2_<suffix>`, which holds down.
A dialect is recognised by those suffixes and their types, and turns one projection's tensors into a Weight.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from moe_plugin.checks import FLOAT_DTYPES, listed
from moe_plugin.errors import PluginError
from moe_plugin.serving import bit_packing
from moe_plugin.serving.spec import LayerSpec

Tensors = Mapping[str, torch.Tensor]
Arguments = dict[str, Any]  # of Weight


@dataclass(frozen=True)
class Dialect:
    name: str
    signature: Mapping[str, tuple[torch.dtype, ...]]  # suffixes, with the types that each may have
    read: Callable[[Tensors, int, LayerSpec], Arguments]  # of one projection's tensors, its K and the layer
    also_reads: Callable[[LayerSpec], tuple[str, ...]] = lambda _: ()  # where they are declared
    rows_last: bool = False  # tensors are [E, K, N]
    quant_method: str | None = None  # where the tensors alone do not tell

    def part(self, name: str, tensor: torch.Tensor, projection: str, spec: LayerSpec) -> torch.Tensor:
        """One projection's share of a declared tensor."""
        if projection == "down" or not spec.gated:
            return tensor
        half, axis = spec.projections.index(projection), tensor.dim() - 1 if self.rows_last else 1
        if spec.interleaved and tensor.shape[axis] > 2:
            if tensor.shape[axis] != 2 * spec.intermediate:
                raise ValueError(f"{name} packs several rows together, so gate and up rows cannot be told apart")
            return tensor.unflatten(axis, (-1, 2)).select(axis + 1, half)
        return tensor.chunk(2, axis)[half]


def _grouped(format: str, data: object, scale: torch.Tensor, columns: int, **others: object) -> Arguments:
    return {"format": format, "data": data, "scale": scale, "block": (1, columns // scale.shape[2]), **others}


def _read_16_bit(tensors: Tensors, columns: int, spec: LayerSpec) -> Arguments:
    weight = tensors["weight"]
    if weight.dtype == torch.float32 and not weight.is_meta:
        raise ValueError("there is no fp32 format: pass --dtype bfloat16")
    return (
        {"format": "fp16", "data": weight}
        if weight.dtype == torch.half
        else {"format": "bf16", "data": weight.bfloat16()}
    )


def _bits(words: int, values: int) -> int:
    bits = 32 * words // values
    if bits not in (4, 8):
        raise ValueError(f"there is no {bits}-bit integer format: use a 4-bit or 8-bit checkpoint, or --moe-gguf")
    return bits


def _integers(words: torch.Tensor, scale: torch.Tensor, columns: int, zero_point: torch.Tensor | None) -> Arguments:
    """`words` is int32 `[E, N, words]`, holding unsigned codes from the lowest bits up."""
    if _bits(words.shape[2], columns) == 4:
        return _grouped("int4", words, scale, columns, zero_point=zero_point)
    if zero_point is not None:
        raise ValueError("8-bit weights with zero points have no format: use a symmetric checkpoint")
    return _grouped("int8", bit_packing.signed_bytes(words), scale, columns)


def _read_pack_quantized(tensors: Tensors, columns: int, spec: LayerSpec) -> Arguments:
    zeros = tensors.get("weight_zero_point")  # packed along the rows
    zero_point = None if zeros is None else bit_packing.unpack_words(zeros.mT).mT
    return _integers(tensors["weight_packed"], tensors["weight_scale"], columns, zero_point)


def _read_gptq(tensors: Tensors, columns: int, spec: LayerSpec) -> Arguments:
    zero_point = None
    if "qzeros" in tensors:
        # The original format stores each zero point less one, modulo 16.
        is_v2 = "gptq_v2" in (spec.quantization.get("checkpoint_format"), spec.quantization.get("format"))
        zero_point = (bit_packing.unpack_words(tensors["qzeros"]).mT + (0 if is_v2 else 1)) & 15
    return _integers(tensors["qweight"].mT, tensors["scales"].mT, columns, zero_point)


def _read_awq(tensors: Tensors, columns: int, spec: LayerSpec) -> Arguments:
    zero_point = bit_packing.unpack_awq(tensors["qzeros"]).mT
    data = bit_packing.awq_to_rows(tensors["qweight"])
    return _grouped("int4", data, tensors["scales"].mT, columns, zero_point=zero_point)


def _read_int8(tensors: Tensors, columns: int, spec: LayerSpec) -> Arguments:
    return _grouped("int8", tensors["weight"], tensors["weight_scale"], columns)


def _read_fp8(tensors: Tensors, columns: int, spec: LayerSpec) -> Arguments:
    # Despite its name, weight_scale_inv multiplies.
    data, scale = tensors["weight"], tensors.get("weight_scale_inv", tensors.get("weight_scale"))
    assert scale is not None
    if scale.dim() < 3:
        return {"format": "fp8", "data": data, "scale": scale.reshape(-1, 1, 1), "block": data.shape[1:]}
    return {"format": "fp8", "data": data, "scale": scale, "block": spec.fp8_block or (1, columns)}


def _read_mxfp4(tensors: Tensors, columns: int, spec: LayerSpec) -> Arguments:
    return {
        "format": "mxfp4",
        "data": tensors.get("weight_packed", tensors.get("weight")),
        "scale": tensors["weight_scale"],
    }


def _read_fp4_under_fp8(tensors: Tensors, columns: int, spec: LayerSpec) -> Arguments:
    data, scale = tensors["weight"].view(torch.uint8), tensors["weight_scale_inv"].view(torch.uint8)
    return {"format": "mxfp4", "data": data, "scale": scale}


def _read_nvfp4(tensors: Tensors, columns: int, spec: LayerSpec) -> Arguments:
    if "weight_scale_2" in tensors:
        data, multiplier = tensors["weight"], tensors["weight_scale_2"]
    else:
        data, multiplier = tensors["weight_packed"], 1 / tensors["weight_global_scale"].double()
    return {"format": "nvfp4", "data": data, "scale": tensors["weight_scale"], "global_scale": multiplier.flatten()}


_BYTES, _WORDS, _FP8, _FLOATS = (torch.uint8,), (torch.int32,), (torch.float8_e4m3fn,), FLOAT_DTYPES

DIALECTS = (
    Dialect("16-bit", {"weight": _FLOATS}, _read_16_bit),
    Dialect(
        "compressed-tensors integers",
        {"weight_packed": _WORDS, "weight_scale": _FLOATS},
        _read_pack_quantized,
        also_reads=lambda _: ("weight_zero_point",),
    ),
    Dialect("compressed-tensors int8", {"weight": (torch.int8,), "weight_scale": _FLOATS}, _read_int8),
    Dialect(
        "GPTQ",
        {"qweight": _WORDS, "scales": _FLOATS},
        _read_gptq,
        also_reads=lambda spec: () if spec.quantization.get("sym", True) else ("qzeros",),
        rows_last=True,
        quant_method="gptq",
    ),
    Dialect(
        "AWQ", {"qweight": _WORDS, "scales": _FLOATS, "qzeros": _WORDS}, _read_awq, rows_last=True, quant_method="awq"
    ),
    Dialect("block fp8", {"weight": _FP8, "weight_scale_inv": _FLOATS}, _read_fp8),
    Dialect("fp8", {"weight": _FP8, "weight_scale": _FLOATS}, _read_fp8),
    Dialect("MXFP4", {"weight": _BYTES, "weight_scale": _BYTES}, _read_mxfp4),
    Dialect("compressed-tensors MXFP4", {"weight_packed": _BYTES, "weight_scale": _BYTES}, _read_mxfp4),
    Dialect(
        "DeepSeek-V4 fp4", {"weight": (torch.int8,), "weight_scale_inv": (torch.float8_e8m0fnu,)}, _read_fp4_under_fp8
    ),
    Dialect("ModelOpt NVFP4", {"weight": _BYTES, "weight_scale": _FP8, "weight_scale_2": _FLOATS}, _read_nvfp4),
    Dialect(
        "compressed-tensors NVFP4",
        {"weight_packed": _BYTES, "weight_scale": _FP8, "weight_global_scale": _FLOATS},
        _read_nvfp4,
    ),
)

# They serve the engines' own kernels or only repeat what is known. Any other suffix might change what the weights mean.
_IRRELEVANT = {"input_scale", "input_global_scale", "weight_shape", "qzeros", "bias"}


def refuse_activation_order(quantization: Mapping[str, Any]) -> None:
    groups = [
        group.get("weights") or {}
        for group in (quantization.get("config_groups") or {}).values()
        if isinstance(group, dict)
    ]
    if (quantization.get("desc_act") and quantization.get("group_size") != -1) or any(
        weights.get("actorder") in (True, "group", "dynamic") for weights in groups
    ):
        raise PluginError(
            "moe-plugin: activation-ordered GPTQ (desc_act or actorder=group) is not supported, because its groups are "
            "not runs of columns. Use a checkpoint made with desc_act=false or actorder=weight."
        )


def recognise(declared: Tensors, spec: LayerSpec) -> tuple[Dialect, list[str]]:
    """The dialect, and the suffixes that must be loaded."""
    refuse_activation_order(spec.quantization)
    types = {name.removeprefix("w2_"): tensor.dtype for name, tensor in declared.items() if name.startswith("w2_")}
    for dialect in DIALECTS:
        if dialect.quant_method and dialect.quant_method not in str(spec.quantization.get("quant_method")).lower():
            continue
        optional = [*dialect.also_reads(spec), *["bias"] * spec.has_bias]
        suffixes = [*dialect.signature, *(suffix for suffix in optional if suffix in types)]
        fits = all(types.get(suffix) in dtypes for suffix, dtypes in dialect.signature.items())
        if fits and types.keys() <= {*suffixes, *_IRRELEVANT} and spec.has_bias == ("bias" in suffixes):
            return dialect, suffixes
    found = ", ".join(f"{suffix} ({listed([dtype])})" for suffix, dtype in types.items())
    raise PluginError(
        f"moe-plugin: {spec.name} stores its experts as {found}, which is not a supported format. Use a checkpoint in "
        f"{listed(dialect.name for dialect in DIALECTS)} form, or take the experts from a GGUF file with --moe-gguf."
    )
