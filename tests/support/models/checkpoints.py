"""Quantizes one matrix as each kind of checkpoint would.

A writer takes float `[N, K]`, and returns the tensors by suffix and the values that they stand for.
"""

import functools

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def unpack_nibbles(data):
    return torch.stack([data % 16, data // 16], dim=-1).flatten(-2).long()


def pack(codes, bits=4, dtype=torch.int32, order=None):
    """Along the last dimension, from the lowest bits up. `order` lists which code goes in each place."""
    places = codes.long().unflatten(-1, (-1, 8 * dtype.itemsize // bits))
    places = places[..., order] if order else places
    return (places * 2 ** (bits * torch.arange(places.shape[-1]))).sum(-1).to(dtype)


def plain(matrix, dtype=torch.bfloat16):
    return {"weight": matrix.to(dtype)}, matrix.to(dtype).float()


def _integers(matrix, bits, group, symmetric, dtype):
    """A row's last group may be short."""
    columns, top = matrix.shape[1], 2**bits - 1
    filled = torch.cat([matrix, matrix[:, -1:].expand(-1, -columns % (group or columns))], dim=1)
    groups = filled.unflatten(1, (-1, group or columns))
    low, high = groups.amin(2, keepdim=True), groups.amax(2, keepdim=True)
    scale = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).to(dtype)
    zero = torch.full_like(low, (top + 1) // 2) if symmetric else (-low / scale).round().clamp(0, top)
    codes = ((groups / scale).round() + zero).clamp(0, top)
    return codes.flatten(1)[:, :columns], scale[..., 0], zero[..., 0], ((codes - zero) * scale).flatten(1)[:, :columns]


def pack_quantized(matrix, bits=4, group=32, symmetric=True):
    codes, scale, zero, values = _integers(matrix, bits, group, symmetric, torch.bfloat16)
    tensors = {"weight_packed": pack(codes, bits), "weight_scale": scale, "weight_shape": torch.tensor(matrix.shape)}
    return tensors | ({} if symmetric else {"weight_zero_point": pack(zero.T, bits).T}), values


def channel_int8(matrix):
    codes, scale, _, values = _integers(matrix, 8, None, True, torch.bfloat16)
    return {"weight": (codes - 128).to(torch.int8), "weight_scale": scale}, values


def gptq(matrix, bits=4, group=128, symmetric=True, version=1):
    codes, scale, zero, values = _integers(matrix, bits, group, symmetric, torch.float16)
    ones = pack(
        torch.full_like(zero.T, int(version == 1)), bits
    )  # v1 subtracts them from whole words, as GPTQModel does
    order = torch.arange(matrix.shape[1], dtype=torch.int32) // (group or matrix.shape[1])
    return {
        "qweight": pack(codes, bits).T,
        "scales": scale.T,
        "qzeros": (pack(zero.T, bits).long() - ones).int(),
        "g_idx": order,
    }, values


def awq(matrix, group=128, bits=4):
    codes, scale, zero, values = _integers(matrix, bits, group, False, torch.float16)
    order = AWQ_ORDER if bits == 4 else [0, 2, 1, 3]
    return {
        "qweight": pack(codes.T, bits, order=order),
        "scales": scale.T,
        "qzeros": pack(zero.T, bits, order=order),
    }, values


def quark_int4(matrix, is_signed, symmetric, order):
    codes, scale, zero, values = _integers(matrix, 4, 128, symmetric, torch.bfloat16)
    weight, zero_point = (pack((each.T - 8 * is_signed) % 16, order=order) for each in (codes, zero))
    return {"weight": weight, "weight_scale": scale.T, "weight_zero_point": zero_point}, values


def with_flat_scales(write, matrix, **others):
    """Quark stores the scales of rows in one dimension."""
    tensors, values = write(matrix)
    others = {name: torch.zeros(len(matrix), dtype=dtype) for name, dtype in others.items()}
    return tensors | {"weight_scale": tensors["weight_scale"][:, 0], **others}, values


def mxfp8(matrix, scale_name="weight_scale"):
    groups = matrix.unflatten(1, (-1, 32))
    exponent = (groups.abs().amax(2, keepdim=True) / 448).log2().ceil()
    codes = (groups / 2**exponent).to(torch.float8_e4m3fn)
    tensors = {"weight": codes.flatten(1), scale_name: (exponent[..., 0] + 127).to(torch.uint8)}
    return tensors, (codes.float() * 2**exponent).flatten(1)


def fp8(matrix, block=(128, 128), scale_name="weight_scale_inv"):
    rows, columns = (size or whole for size, whole in zip(block, matrix.shape, strict=True))
    scale = torch.nn.functional.max_pool2d(matrix.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
    spread = scale.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: matrix.shape[0], : matrix.shape[1]]
    codes = (matrix / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, scale_name: scale.squeeze() if block == (None, None) else scale}, codes.float() * spread


def modelopt_fp8_blocks(matrix):
    tensors, values = fp8(matrix, scale_name="weight_scale")
    return tensors | {"weight_scale": tensors["weight_scale"][:, None, :, None]}, values


def gptqmodel_fp8(matrix):
    """Its scales divide."""
    tensors, values = fp8(matrix)
    return tensors | {"weight_scale_inv": 1 / tensors["weight_scale_inv"]}, values


def _fp4(groups, scale):
    codes = ((groups / scale)[..., None] - E2M1).abs().argmin(-1)
    return pack(codes.flatten(1), dtype=torch.uint8), (E2M1[codes] * scale).flatten(1)


def mxfp4(matrix, data_name="weight"):
    groups = matrix.unflatten(1, (-1, 32))
    exponent = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil()
    data, values = _fp4(groups, 2**exponent)
    return {data_name: data, "weight_scale": (exponent[..., 0] + 127).to(torch.uint8)}, values


def nvfp4(matrix, modelopt=True):
    """Every matrix gets a global scale of its own, so gate and up differ. It is a power of two, exact both ways."""
    groups = matrix.unflatten(1, (-1, 16))
    multiplier = 2 ** ((matrix.abs().max() / 6 / 448).log2().ceil() + int(matrix[0, 0].abs() * 1e4) % 3)
    scale = (groups.abs().amax(2, keepdim=True) / 6 / multiplier).to(torch.float8_e4m3fn)
    data, values = _fp4(groups, scale.float() * multiplier)
    if modelopt:
        own = {"weight": data, "weight_scale_2": multiplier, "input_scale": torch.tensor(1.0)}
    else:
        own = {"weight_packed": data, "weight_global_scale": 1 / multiplier[None], "input_global_scale": torch.ones(1)}
    return {"weight_scale": scale[..., 0], **own}, values


def _compressed(format, inputs=None, **weights):
    group = {"targets": [r"re:.*\.experts\..*"], "weights": weights, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": {"group_0": group}, "ignore": []}


def _pack_quantized(bits, group, symmetric=True):
    strategy = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    config = _compressed("pack-quantized", num_bits=bits, type="int", symmetric=symmetric, **strategy)
    return functools.partial(pack_quantized, bits=bits, group=group, symmetric=symmetric), config


def _eight_bits(format, type):
    inputs = {"num_bits": 8, "type": type, "strategy": "token", "dynamic": True, "symmetric": True}
    return _compressed(format, inputs, num_bits=8, type=type, strategy="channel", symmetric=True)


def _gptq(bits=4, group=128, symmetric=True, version=1):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group or -1, "sym": symmetric, "desc_act": False}
    config["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    return functools.partial(gptq, bits=bits, group=group, symmetric=symmetric, version=version), config


def _auto_round(packing, bits=4, group=128, symmetric=True, kind="int"):
    own = {"packing_format": packing, "data_type": kind, "bits": bits, "group_size": group, "sym": symmetric}
    return {"quant_method": "auto-round", **own}


def _quark(*stages, inputs=None, pack_method="reorder"):
    """Each stage is a type, a division and further keys."""
    weight = [{"dtype": kind, "qscheme": division, "is_dynamic": False, **more} for kind, division, more in stages]
    general = {"weight": weight if len(weight) > 1 else weight[0], "input_tensors": inputs, "output_tensors": None}
    export = {"kv_cache_group": [], "pack_method": pack_method, "weight_format": "real_quantized"}
    rules = {"global_quant_config": general, "layer_quant_config": {}, "layer_type_quant_config": {}}
    return {"quant_method": "quark", "export": export, **rules}


def _quark_int4(kind, symmetric, order):
    stage = (kind, "per_group", {"group_size": 128, "symmetric": symmetric})
    write = functools.partial(quark_int4, is_signed=kind == "int4", symmetric=symmetric, order=order)
    return write, _quark(stage, pack_method="reorder" if order else "order")


_MX_GROUPS = {"group_size": 32, "scale_format": "e8m0"}
_BY_TOKEN = {"dtype": "fp8_e4m3", "qscheme": "per_channel", "is_dynamic": True}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_GPTQMODEL_FP8 = {"format": "float8_e4m3fn", "weight_scale_semantics": "inverse", "weight_block_size": [128, 128]}
_NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16, "symmetric": True}
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "symmetric": True}

# Each dialect: the format that it should end up in, its writer and its quantization_config.
DIALECTS = {
    "bf16": ("bf16", plain, {}),
    "fp16": ("fp16", functools.partial(plain, dtype=torch.float16), {}),
    "ct-int4": ("int4", *_pack_quantized(4, 32)),
    "ct-int4-zero": ("int4", *_pack_quantized(4, 64, symmetric=False)),
    "ct-int4-channel": ("int4", *_pack_quantized(4, None)),
    "ct-int8": ("int8", *_pack_quantized(8, 128)),
    "ct-int4-g16": ("int4", *_pack_quantized(4, 16)),
    "ct-int8-zero": ("int8", *_pack_quantized(8, 16, symmetric=False)),
    "ct-w8a8": ("int8", channel_int8, _eight_bits("int-quantized", "int")),
    "gptq": ("int4", *_gptq()),
    "gptq-g256": ("int4", *_gptq(group=256)),
    "gptq-channel": ("int4", *_gptq(group=None)),
    "gptq-zero": ("int4", *_gptq(symmetric=False)),
    "gptq-v2-zero": ("int4", *_gptq(symmetric=False, version=2)),
    "gptq-int8": ("int8", *_gptq(bits=8)),
    "gptq-int8-zero": ("int8", *_gptq(bits=8, symmetric=False)),
    "gptq-g16": ("int4", *_gptq(group=16)),
    "awq": ("int4", awq, _AWQ),
    "awq-int8": ("int8", functools.partial(awq, bits=8), _AWQ | {"bits": 8}),
    "awq-g16": ("int4", functools.partial(awq, group=16), _AWQ | {"group_size": 16}),
    "fp8": ("fp8", fp8, _FP8 | {"weight_block_size": [128, 128]}),
    "fp8-tensor": ("fp8", functools.partial(fp8, block=(None, None), scale_name="weight_scale"), _FP8),
    "modelopt-fp8": (
        "fp8",
        functools.partial(fp8, block=(None, None), scale_name="weight_scale"),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    ),
    "modelopt-fp8-blocks": ("fp8", modelopt_fp8_blocks, {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO"}),
    "gptqmodel-fp8": ("fp8", gptqmodel_fp8, _FP8 | _GPTQMODEL_FP8),
    "ct-fp8-channel": (
        "fp8",
        functools.partial(fp8, block=(1, None), scale_name="weight_scale"),
        _eight_bits("float-quantized", "float"),
    ),
    "mxfp4": ("mxfp4", mxfp4, {"quant_method": "mxfp4"}),
    "ct-mxfp4": (
        "mxfp4",
        functools.partial(mxfp4, data_name="weight_packed"),
        _compressed("mxfp4-pack-quantized", **_MXFP4),
    ),
    "nvfp4": ("nvfp4", nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
    "ct-nvfp4": ("nvfp4", functools.partial(nvfp4, modelopt=False), _compressed("nvfp4-pack-quantized", **_NVFP4)),
    "mxfp8": (
        "mxfp8",
        functools.partial(mxfp8, scale_name="weight_scale_inv"),
        _FP8 | {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
    ),
    "modelopt-mxfp8": ("mxfp8", mxfp8, {"quant_method": "modelopt", "quant_algo": "MXFP8"}),
    "ct-mxfp8": (
        "mxfp8",
        mxfp8,
        _compressed("mxfp8-quantized", **_MXFP4 | {"num_bits": 8, "scale_dtype": "torch.uint8"}),
    ),
    "auto-round": ("int4", gptq, _auto_round("auto_round:auto_gptq")),
    "auto-round-awq": ("int4", awq, _auto_round("auto_round:auto_awq", symmetric=False)),
    "auto-round-zero": ("int8", _gptq(8, 128, False, version=2)[0], _auto_round("auto_round", 8, symmetric=False)),
    "auto-round-mxfp4": (
        "mxfp4",
        functools.partial(mxfp4, data_name="weight_packed"),
        _auto_round("auto_round:llm_compressor", group=32, kind="mx_fp"),
    ),
    "quark-int4": ("int4", *_quark_int4("int4", True, AWQ_ORDER)),
    "quark-int4-zero": ("int4", *_quark_int4("int4", False, None)),
    "quark-uint4": ("int4", *_quark_int4("uint4", False, AWQ_ORDER)),
    "quark-int8": (
        "int8",
        functools.partial(with_flat_scales, channel_int8, weight_zero_point=torch.int8),
        _quark(("int8", "per_channel", {"symmetric": True, "ch_axis": 0})),
    ),
    "quark-fp8": (
        "fp8",
        functools.partial(with_flat_scales, functools.partial(fp8, block=(1, None), scale_name="weight_scale")),
        _quark(("fp8_e4m3", "per_channel", {}), inputs=_BY_TOKEN),
    ),
    "quark-mxfp4": ("mxfp4", mxfp4, _quark(("fp4", "per_group", _MX_GROUPS))),
    "quark-mxfp8": ("mxfp8", mxfp8, _quark(("fp8_e4m3", "per_group", _MX_GROUPS))),
    "quark-nvfp4": ("nvfp4", nvfp4, _quark(("fp4", "per_group", {"group_size": 16}), ("fp8_e4m3", "per_tensor", {}))),
}
