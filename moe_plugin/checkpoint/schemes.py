"""Reads each quantizer's config as rules, each of which gives some modules a scheme.

A scheme is a flat mapping: `quant_method`, the config's own keys, and over them those of the rule. Where a quantizer
writes the tensors of another, its scheme is put in that one's words.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from moe_plugin.checkpoint.module_names import ModuleNames

Scheme = Mapping[str, Any]
Rules = Iterator[tuple[ModuleNames | None, Scheme]]  # None names every module

_EXCLUSIONS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_METHODS = {"deepseek_v4_fp8": "fp8", "gpt_oss_mxfp4": "mxfp4", "compressed_tensors": "compressed-tensors"}
_METHODS |= {"inc": "auto-round", "minimax_m3_nvfp4": "mxfp8"}
_FP4_KEYS = ("expert_dtype", "store_dtype", "routed_experts_quant_method")
_MARLIN_GROUPS = (-1, 32, 64, 128, None)
_PLAIN: Scheme = {"quant_method": ""}
_COMPRESSED_NVFP4: Scheme = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def rules(values: Mapping[str, Any], model_type: str) -> Rules:
    """The first rule that names a module applies, and the last leaves every other module plain."""
    method = str(
        values.get("quant_method") or ("modelopt" if "quant_algo" in values else "unnamed" * bool(values))
    ).lower()
    method = "modelopt" if method.startswith("modelopt") else _METHODS.get(method, method)  # engines rename some
    scheme, dynamic = {**values, "quant_method": method, "has_fp4_experts": False}, values.get("dynamic") or {}
    skipped = (f"re:{key[2:]}" for key in dynamic if key.startswith("-:"))
    if algorithm := values.get("moe_quant_algo"):  # the experts were redone, and `ignore` lists the rest
        is_compressed = values.get("moe_quant_format") == "nvfp4-pack-quantized"
        own = {"quant_method": "modelopt", "quant_algo": algorithm}
        yield ModuleNames(["experts"]), {"quant_method": "nvfp4", **_COMPRESSED_NVFP4} if is_compressed else own
    keys = (key for key in _EXCLUSIONS if not (algorithm and key == "ignore"))
    yield ModuleNames([*skipped, *(name for key in keys for name in values.get(key) or ())]), _PLAIN
    for key, changes in dynamic.items():
        if not key.startswith("-:"):
            yield ModuleNames([f"re:{key.removeprefix('+:')}"]), scheme | changes
    if _rotates_inputs(values):
        yield None, {"quant_method": "one that rotates each layer's inputs while it runs"}
    elif ("config_groups" in values and method == "auto-round") or method == "compressed-tensors":
        yield from _compressed_tensors(values)
    elif method == "modelopt" and values["quant_algo"] == "MIXED_PRECISION":
        for modules, entry in _alike(_whole_layers(values["quantized_layers"])):
            yield modules, scheme | entry
    elif method == "auto-round":
        yield from _auto_round(values)
    elif method == "quark":
        yield from _quark(values)
    elif method == "mxfp4":
        yield ModuleNames(["experts"]), scheme
    else:
        # DeepSeek-V4's configs say fp8 whatever the experts are.
        kind = next(filter(None, map(values.get, _FP4_KEYS)), "fp4" if model_type.startswith("deepseek_v4") else "")
        if method == "fp8" and "fp4" in kind.lower():
            yield ModuleNames(["experts"]), scheme | {"has_fp4_experts": True}
        yield None, scheme
    yield None, _PLAIN


def suits_engines(scheme: Scheme) -> bool:
    """Whether both engines have a kernel for dense layers in this scheme on an NVIDIA GPU."""
    method, has_group = scheme["quant_method"], scheme.get("group_size") in _MARLIN_GROUPS
    if "gptq" in method:
        return has_group and scheme.get("sym", True)
    if "awq" in method:
        return has_group and scheme["bits"] == 4
    if scheme.get("format") == "pack-quantized":
        return has_group and (scheme["symmetric"] or scheme["num_bits"] == 4)
    return scheme.get("suits_engines", True)


def _rotates_inputs(values: Mapping[str, Any]) -> bool:
    """Rotations that are folded into the weights need nothing of a kernel. The others would be left out."""
    steps = values.get("algo_config") or []
    in_quark = (step.get(key) for step in steps if isinstance(step, dict) for key in ("online_r1_rotation", "r4"))
    groups = ((values.get("transform_config") or {}).get("config_groups") or {}).values()
    on_experts = (
        "Linear" in each["targets"]
        or any(f"layers.1.mlp.experts.0.{name}" in ModuleNames(each["targets"]) for name in ("up_proj", "down_proj"))
        for group in groups
        for each in group["apply"]
        if each["location"] in ("input", "output")
    )
    return bool(values.get("rotation_config")) or any(in_quark) or any(on_experts)


def _alike(entries: Iterable[tuple[str, Scheme]]) -> Iterator[tuple[ModuleNames, dict[str, Any]]]:
    """Makes one rule of all the modules that have the same entry, of which there may be a hundred thousand."""
    modules = defaultdict(list)
    for name, entry in entries:
        modules[json.dumps(entry, sort_keys=True)].append(name)
    return ((ModuleNames(names), json.loads(entry)) for entry, names in modules.items())


def _compressed_tensors(values: Mapping[str, Any]) -> Rules:
    """A group that names its modules comes before one that takes every Linear, wherever it is listed."""
    for group in sorted(values["config_groups"].values(), key=lambda each: "Linear" in each.get("targets", ["Linear"])):
        targets = group.get("targets", ["Linear"])
        names = ModuleNames("experts" if each in ("FusedMoE", "RoutedExperts") else each for each in targets)
        own = {"quant_method": "compressed-tensors", "format": group.get("format") or values["format"]}
        yield (
            None if "Linear" in targets else names,
            {"symmetric": True, "strategy": "group", **group["weights"], **own},
        )


def _whole_layers(layers: Mapping[str, Scheme]) -> Iterator[tuple[str, Scheme]]:
    """As in the engines, ModelOpt's entries that agree speak for all of their layer's experts."""
    by_module: dict[str, dict[str, Scheme]] = defaultdict(dict)
    for name, entry in layers.items():
        by_module[re.sub(r"(?<=\.experts)\..*", "", name)][name] = entry
    for module, entries in by_module.items():
        agree = len({entry["quant_algo"] for entry in entries.values()}) == 1
        yield from [(module, next(iter(entries.values())))] if agree else entries.items()


def _auto_round(values: Mapping[str, Any]) -> Rules:
    """A key of `extra_config` is a module's name, or else a regular expression that is searched for in names."""
    extra = values.get("extra_config") or {}
    expressions = {key: entry for key, entry in extra.items() if re.search(r"[*+?^$()\[\]{}|\\]", key)}
    for modules, entry in _alike(each for each in extra.items() if each[0] not in expressions):
        yield modules, _auto_round_scheme({**values, **entry})
    for key, entry in expressions.items():
        yield ModuleNames([f"re:{key}", f"re:.*{key}"]), _auto_round_scheme({**values, **entry})
    blocks = values.get("block_name_to_quantize") or values.get("to_quant_block_names")
    names = [name.strip() for name in blocks.split(",")] if isinstance(blocks, str) else blocks
    yield ModuleNames(names) if names else None, _auto_round_scheme(values)


def _auto_round_scheme(values: Mapping[str, Any]) -> Scheme:
    bits, group, kind = values["bits"], values["group_size"], values.get("data_type", "int")
    packing = values.get("packing_format") or values.get("backend") or "auto_round:auto_gptq"
    own = {"quant_method": "auto-round", "bits": bits, "group_size": group, "type": kind}
    if bits >= 16:
        return _PLAIN
    if kind.startswith("int"):
        # Only in the format of AutoGPTQ is each zero point stored less one.
        version = "gptq" if "gptq" in packing and "gptqmodel" not in packing else "gptq_v2"
        method = "awq" if "awq" in packing else "gptq"
        return own | {"quant_method": method, "sym": values.get("sym", True), "checkpoint_format": version}
    if kind.startswith("mx_fp"):
        return own | {"type": "float", "num_bits": bits, "strategy": "group", "suits_engines": False}
    if kind.startswith("nv_fp") and bits == 4:
        return own | {**_COMPRESSED_NVFP4, "suits_engines": False}
    if kind in ("fp", "fp8") and bits == 8 and isinstance(group, list):
        return {"quant_method": "fp8", "has_fp4_experts": False, "weight_block_size": group, "suits_engines": False}
    return own


def _quark(values: Mapping[str, Any]) -> Rules:
    for pattern, entry in (values.get("layer_quant_config") or {}).items():
        yield ModuleNames([pattern]), _quark_scheme(entry["weight"], values["export"])
    general = (values.get("layer_type_quant_config") or {}).get("Linear") or values["global_quant_config"]
    yield None, _quark_scheme(general["weight"], values["export"])


def _quark_scheme(weight: Any, export: Mapping[str, Any]) -> Scheme:
    """`weight` has one stage of quantization, or a list of them."""
    stages, own = weight if isinstance(weight, list) else [weight], {"quant_method": "quark"}
    if weight is None:
        return _PLAIN
    if export.get("weight_format", "real_quantized") != "real_quantized":
        return own | {"checkpoint_format": export["weight_format"]}
    fp8 = own | {"type": "float", "num_bits": 8}
    match stages:
        case [{"dtype": "fp4", "group_size": 16}, {"dtype": "fp8_e4m3", "qscheme": "per_tensor"}]:
            return {"quant_method": "modelopt", "quant_algo": "NVFP4", "suits_engines": False}
        case [{"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}]:
            return {"quant_method": "mxfp4", "suits_engines": False}
        case [{"dtype": "fp8_e4m3", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}]:
            return {"quant_method": "mxfp8", "suits_engines": False}
        case [{"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": block}]:
            return fp8 | {"strategy": "block", "block_structure": block}
        case [{"dtype": "fp8_e4m3", "qscheme": "per_tensor" | "per_channel" as division}]:
            return fp8 | {"strategy": division.removeprefix("per_")}
    kind, division = ("+".join(stage[key] for stage in stages) for key in ("dtype", "qscheme"))
    packing = {"pack_method": export.get("pack_method"), "suits_engines": False}
    return {**stages[0], **own, **packing, "type": kind, "strategy": division}
