"""Reads each quantizer's config as rules, each of which gives some modules a scheme.

A scheme is a flat mapping: `quant_method`, the config's own keys, and over them those of the rule. Where a quantizer
writes the tensors of another, its scheme is put in that one's words.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from moe_plugin.checkpoint.rules.module_names import EXPRESSION, WHOLE_NAME

Scheme = Mapping[str, Any]
Patterns = Sequence[str]  # as ModuleNames takes them
Rules = Iterator[tuple[Patterns, Scheme]]

EVERY_MODULE: Patterns = (EXPRESSION,)

_EXCLUSIONS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_METHODS = {"deepseek_v4_fp8": "fp8", "gpt_oss_mxfp4": "mxfp4", "compressed_tensors": "compressed-tensors"}
_METHODS |= {"inc": "auto-round", "minimax_m3_nvfp4": "mxfp8"}
_FP4_KEYS = ("expert_dtype", "store_dtype", "routed_experts_quant_method")
_ROUTED: Patterns = ("experts",)
# The classes that a target of compressed-tensors may name, the narrowest first.
_CLASSES = {"FusedMoE": _ROUTED, "RoutedExperts": _ROUTED, "Linear": EVERY_MODULE}
_MATRIX = re.compile(r"[\w.]*layers\.[0-9]+\.[\w.]*(_proj|\.w[123])")
_MARLIN_GROUPS = (-1, 32, 64, 128, None)
PLAIN: Scheme = {"quant_method": ""}
_COMPRESSED_NVFP4: Scheme = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}


def rules(values: Mapping[str, Any], model_type: str) -> Rules:
    """Yield a config's rules. The first that names a module applies, and the last leaves every other module plain."""
    method = _method(values)
    scheme = {**values, "quant_method": method, "has_fp4_experts": False}
    algorithm = values.get("moe_quant_algo")
    if algorithm:  # the experts were redone, and `ignore` lists the rest
        if values.get("moe_quant_format") == "nvfp4-pack-quantized":
            yield _ROUTED, {"quant_method": "nvfp4", **_COMPRESSED_NVFP4}
        else:
            yield _ROUTED, _modelopt_scheme({"quant_algo": algorithm})
    keys = (key for key in _EXCLUSIONS if not (algorithm and key == "ignore"))
    excluded = [name for key in keys for name in values.get(key) or ()]
    if method == "compressed-tensors":
        excluded = list(map(_as_target, excluded))
    yield excluded, PLAIN
    yield from _dynamic(scheme)
    if ("config_groups" in values and method == "auto-round") or method == "compressed-tensors":
        yield from _compressed_tensors(values)
    elif method == "modelopt":
        yield from _modelopt(values)
    elif method == "auto-round":
        yield from _auto_round(values)
    elif method == "quark":
        yield from _quark(values)
    elif method == "mxfp4":
        yield _ROUTED, scheme
    else:
        # DeepSeek-V4's configs say fp8 whatever the experts are.
        usual_dtype = "fp4" if model_type.startswith("deepseek_v4") else ""
        expert_dtype = next(filter(None, map(values.get, _FP4_KEYS)), usual_dtype)
        if method == "fp8" and "fp4" in expert_dtype.lower():
            yield _ROUTED, scheme | {"has_fp4_experts": True}
        yield EVERY_MODULE, scheme
    yield EVERY_MODULE, PLAIN


def rotations(values: Mapping[str, Any]) -> Iterator[tuple[Patterns, Patterns]]:
    """Yield the modules whose inputs or outputs are rotated while the model runs, each with those that are spared.

    Rotations that are folded into the weights need nothing of a kernel, so they are left out.
    """
    steps = values.get("algo_config") or []
    in_quark = (step.get(key) for step in steps if isinstance(step, dict) for key in ("online_r1_rotation", "r4"))
    if values.get("rotation_config") or values.get("rotation") or any(in_quark):
        yield EVERY_MODULE, ()
    for group in ((values.get("transform_config") or {}).get("config_groups") or {}).values():
        for step in group["apply"]:
            if step["location"] in ("input", "output"):
                yield _patterns_of(step["targets"]), _patterns_of(step.get("ignore") or ())


def suits_engines(scheme: Scheme) -> bool:
    """Return whether both engines have a kernel for dense layers in this scheme on an NVIDIA GPU."""
    method = scheme["quant_method"]
    marlin_takes_group = scheme.get("group_size") in _MARLIN_GROUPS
    if "weight_scale_semantics" in scheme:  # they would multiply by GPTQModel's fp8 scales, which divide
        return False
    if "gptq" in method:
        return marlin_takes_group and scheme.get("sym", True)
    if "awq" in method:
        return marlin_takes_group and scheme["bits"] == 4
    if scheme.get("format") == "pack-quantized":
        return marlin_takes_group and (scheme["symmetric"] or scheme["num_bits"] == 4)
    return scheme.get("suits_engines", True)


def _method(values: Mapping[str, Any]) -> str:
    """Return the quantizer, under one of the names that configs and engines have for it."""
    if not values:
        return ""
    unstated = "modelopt" if "quant_algo" in values else "unnamed"
    method = str(values.get("quant_method") or unstated).lower()
    return "modelopt" if method.startswith("modelopt") else _METHODS.get(method, method)


def _dynamic(scheme: Scheme) -> Rules:
    """Yield GPTQModel's rules. It puts those that exclude modules first, and keeps the order of the others."""
    dynamic = scheme.get("dynamic") or {}
    yield [EXPRESSION + key.removeprefix("-:") for key in dynamic if key.startswith("-:")], PLAIN
    for key, changes in dynamic.items():
        if not key.startswith("-:"):
            yield [EXPRESSION + key.removeprefix("+:")], {**scheme, **changes}


def _as_target(target: str) -> str:
    """Return the pattern for a target of compressed-tensors, to which a name never means the modules within it."""
    return target if target.startswith(EXPRESSION) else WHOLE_NAME + target


def _patterns_of(targets: str | Sequence[str]) -> Patterns:
    """Return the patterns for targets of compressed-tensors, which are names, expressions or classes."""
    listed = [targets] if isinstance(targets, str) else targets
    return [pattern for target in listed for pattern in _CLASSES.get(target, [_as_target(target)])]


def _compressed_tensors(values: Mapping[str, Any]) -> Rules:
    """Yield a rule for each target, in that library's order: names, then expressions by their text, then classes.

    The order of the groups matters only where two have the same target, which the later one gets.
    """
    schemes: dict[str, Scheme] = {}
    for group in values["config_groups"].values():
        schemes |= dict.fromkeys(group.get("targets", ["Linear"]), _compressed_scheme(group, values))
    named = sorted(schemes.keys() - _CLASSES.keys(), key=lambda target: (EXPRESSION in target, target))
    classes = [name for name in _CLASSES if name in schemes]
    for target in named + classes:
        yield _patterns_of(target), schemes[target]


def _compressed_scheme(group: Mapping[str, Any], values: Mapping[str, Any]) -> Scheme:
    """Return a group's scheme, with the defaults of compressed-tensors. A group may quantize only activations."""
    weights = group.get("weights")
    if not weights:
        return PLAIN
    strategy = weights.get("strategy") or _implied_strategy(weights.get("group_size"))
    format = group.get("format") or values["format"]
    defaults = {"num_bits": 8, "type": "int", "symmetric": True}
    return {**defaults, **weights, "strategy": strategy, "quant_method": "compressed-tensors", "format": format}


def _implied_strategy(group_size: int | None) -> str:
    if group_size is None:
        return "tensor"
    return "channel" if group_size == -1 else "group"


def _modelopt(values: Mapping[str, Any]) -> Rules:
    """Yield ModelOpt's rules. As in the engines, entries that agree apply to all of their layer's experts."""
    if values["quant_algo"] != "MIXED_PRECISION":
        yield EVERY_MODULE, _modelopt_scheme(values)
        return
    by_module: dict[str, dict[str, Scheme]] = defaultdict(dict)
    for name, entry in values["quantized_layers"].items():
        by_module[re.sub(r"(?<=\.experts)\..*", "", name)][name] = entry
    for module, entries in by_module.items():
        first, *others = map(_modelopt_scheme, entries.values())
        if all(other == first for other in others):
            yield [module], first
        else:
            yield from (([name], _modelopt_scheme(entry)) for name, entry in entries.items())


def _modelopt_scheme(entry: Mapping[str, Any]) -> Scheme:
    """Return the scheme of one of ModelOpt's algorithms. Its older releases wrote some in lower case."""
    algorithm = str(entry["quant_algo"]).upper()
    scheme = {"quant_method": "modelopt", "quant_algo": algorithm, "group_size": entry.get("group_size")}
    scheme["suits_engines"] = algorithm in ("FP8", "MXFP8", "NVFP4", "W4A16_NVFP4")
    match algorithm:
        case "FP8_PER_CHANNEL_PER_TOKEN":
            return scheme | {"type": "float", "num_bits": 8, "strategy": "channel"}
        case "W8A16":
            return scheme | {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": True, "format": None}
        case "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8":
            return scheme | {"quant_method": "mxfp4"}
    return scheme


def _auto_round(values: Mapping[str, Any]) -> Rules:
    """Yield AutoRound's rules. A key of `extra_config` is a module's name, or else an expression to search for."""
    extra = {key: entry for key, entry in (values.get("extra_config") or {}).items() if entry}
    schemes = {key: _auto_round_scheme({**values, **entry}) for key, entry in extra.items()}
    names = {key for key in extra if re.fullmatch(r"[\w.]+", key)}
    yield from (([WHOLE_NAME + key], scheme) for key, scheme in schemes.items() if key in names)
    for key, scheme in schemes.items():
        if not _MATRIX.fullmatch(key):
            anywhere = f".*(?:{key})" if "|" in key else f".*{key}"
            patterns = [EXPRESSION + key, EXPRESSION + anywhere]
            if key in names:
                patterns.append(key)
            yield patterns, scheme
    blocks = values.get("block_name_to_quantize") or values.get("to_quant_block_names")
    if isinstance(blocks, str):
        blocks = [name.strip() for name in blocks.split(",")]
    yield blocks or EVERY_MODULE, _auto_round_scheme(values)


def _auto_round_scheme(values: Mapping[str, Any]) -> Scheme:
    bits = values["bits"]
    group = values["group_size"]
    kind = values.get("data_type", "int")
    packing = values.get("packing_format") or values.get("backend") or "auto_round:auto_gptq"
    common = {"quant_method": "auto-round", "bits": bits, "group_size": group, "type": kind}
    if bits >= 16:
        return PLAIN
    if kind.startswith("int"):
        # Only in the format of AutoGPTQ is each zero point stored less one.
        version = "gptq" if "gptq" in packing and "gptqmodel" not in packing else "gptq_v2"
        method = "awq" if "awq" in packing else "gptq"
        return common | {"quant_method": method, "sym": values.get("sym", True), "checkpoint_format": version}
    if kind.startswith("mx_fp"):
        return common | {"type": "float", "num_bits": bits, "strategy": "group", "suits_engines": False}
    if kind.startswith("nv_fp") and bits == 4:
        return common | {**_COMPRESSED_NVFP4, "suits_engines": False}
    if kind in ("fp", "fp8") and bits == 8 and isinstance(group, list):
        return {"quant_method": "fp8", "has_fp4_experts": False, "weight_block_size": group, "suits_engines": False}
    return common


def _quark(values: Mapping[str, Any]) -> Rules:
    """Yield Quark's rules. An entry with a module's very name comes before any glob."""
    entries = values.get("layer_quant_config") or {}
    schemes = {pattern: _quark_scheme(entry["weight"], values["export"]) for pattern, entry in entries.items()}
    yield from (([WHOLE_NAME + name], scheme) for name, scheme in schemes.items() if re.fullmatch(r"[\w.]+", name))
    yield from (([pattern], scheme) for pattern, scheme in schemes.items())
    general = (values.get("layer_type_quant_config") or {}).get("Linear") or values["global_quant_config"]
    yield EVERY_MODULE, _quark_scheme(general["weight"], values["export"])


def _quark_scheme(weight: Any, export: Mapping[str, Any]) -> Scheme:
    """Return the scheme of one of Quark's entries. `weight` has one stage of quantization, or a list of them."""
    stages = weight if isinstance(weight, list) else [weight]
    common = {"quant_method": "quark"}
    if weight is None:
        return PLAIN
    if export.get("weight_format", "real_quantized") != "real_quantized":
        return common | {"checkpoint_format": export["weight_format"]}
    fp8 = common | {"type": "float", "num_bits": 8}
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
    return {**stages[0], **common, **packing, "type": kind, "strategy": division}
