"""Which dialect a checkpoint's quantization_config gives each module.

A config is read as rules, each of which gives some modules a scheme. A scheme is a flat mapping: `quant_method`, the
config's own keys, and over them those of the rule. The one dialect that knows the scheme takes it.
"""

import importlib
import pkgutil
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moe_plugin.checkpoint import dialects
from moe_plugin.checkpoint.dialect import Dialect
from moe_plugin.checkpoint.module_names import ModuleNames

NEVER_QUANTIZED = (".gate", ".latent_down", ".latent_up", ".compressor")
_EXCLUSIONS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_METHODS = {"deepseek_v4_fp8": "fp8", "gpt_oss_mxfp4": "mxfp4", "compressed_tensors": "compressed-tensors"}
_FP4_KEYS = ("expert_dtype", "store_dtype", "routed_experts_quant_method")
_PLAIN: Mapping[str, Any] = {"quant_method": ""}
_SHORT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}

DIALECTS: list[type[Dialect]] = [
    value
    for found in pkgutil.iter_modules(dialects.__path__, f"{dialects.__name__}.")
    for value in vars(importlib.import_module(found.name)).values()
    if isinstance(value, type) and value.__module__ == found.name
]


class UnsupportedError(ValueError):
    """The config is sound, but its experts cannot be served."""


@dataclass(frozen=True)
class _Rule:
    modules: ModuleNames | None  # None names every one
    dialect: Dialect | str  # or the name of a scheme that no dialect knows


class Quantization:
    def __init__(
        self, values: Mapping[str, Any], dtype: torch.dtype, model_type: str = "", expert_dtype: str = ""
    ) -> None:
        """`dtype` is that of the modules that are not quantized."""
        try:
            values = {**values, **(values.get("quantization") or {})}  # as ModelOpt's own file nests it
            values |= {"expert_dtype": expert_dtype} if values and expert_dtype else {}
            self._rules = [
                _Rule(modules, _dialect({**each, "dtype": dtype})) for modules, each in _rules(values, model_type)
            ]
        except (AttributeError, LookupError, TypeError, re.error) as error:
            raise ValueError(f"quantization_config is incomplete or malformed ({error})") from None

    def of(self, module: str) -> Dialect:
        rule = next(rule for rule in self._rules if rule.modules is None or module in rule.modules)
        dialect = self._rules[-1].dialect if module.endswith(NEVER_QUANTIZED) else rule.dialect
        if isinstance(dialect, str):
            raise UnsupportedError(f"its quantization, {dialect}, is none of those in docs/formats.md")
        return dialect

    def of_experts(self, module: str, experts: int, projections: Sequence[str]) -> dict[str, Dialect]:
        """Returns each projection's dialect, for a module such as `model.layers.3.mlp.experts`."""
        differ = any(rule.modules and rule.modules.tells_experts_apart for rule in self._rules)
        found = {}
        for projection in projections:
            name = (
                _SHORT_NAMES[projection] if re.search(r"\b(block_sparse_moe|ffn)\b", module) else f"{projection}_proj"
            )
            found[projection], *others = {
                self.of(f"{module}.{each}.{name}") for each in range(experts if differ else 1)
            }
            if others:
                raise UnsupportedError(f"its rules store the {projection} projections of one layer's experts unalike")
        if found.get("gate", found["up"]) != found["up"]:
            raise UnsupportedError("its rules store gate and up unalike, and the engines load the two as one tensor")
        return found

    @property
    def dialects(self) -> set[Dialect]:
        return {rule.dialect for rule in self._rules if isinstance(rule.dialect, Dialect)}


def _rules(values: Mapping[str, Any], model_type: str) -> Iterator[tuple[ModuleNames | None, Mapping[str, Any]]]:
    """The first rule that names a module applies, and the last leaves every other module plain."""
    method = str(
        values.get("quant_method") or ("modelopt" if "quant_algo" in values else "unnamed" * bool(values))
    ).lower()
    method = "modelopt" if method.startswith("modelopt") else _METHODS.get(method, method)  # engines rename some
    scheme, dynamic = {**values, "quant_method": method, "has_fp4_experts": False}, values.get("dynamic") or {}
    skipped = (f"re:{key[2:]}" for key in dynamic if key.startswith("-:"))
    if algorithm := values.get("moe_quant_algo"):  # ModelOpt has redone the experts, and `ignore` lists the rest
        yield ModuleNames(["experts"]), scheme | {"quant_method": "modelopt", "quant_algo": algorithm}
    keys = (key for key in _EXCLUSIONS if not (algorithm and key == "ignore"))
    yield ModuleNames([*skipped, *(name for key in keys for name in values.get(key) or ())]), _PLAIN
    for key, changes in dynamic.items():
        if not key.startswith("-:"):
            yield ModuleNames([f"re:{key.removeprefix('+:')}"]), scheme | changes
    if method == "compressed-tensors":
        for group in values["config_groups"].values():
            targets = group.get("targets", ["Linear"])
            names = ModuleNames("experts" if each in ("FusedMoE", "RoutedExperts") else each for each in targets)
            own = {"quant_method": method, "format": group.get("format") or values["format"]}
            yield (
                None if "Linear" in targets else names,
                {"symmetric": True, "strategy": "group", **group["weights"], **own},
            )
    elif method == "modelopt" and values["quant_algo"] == "MIXED_PRECISION":
        for algorithm, modules in _by_algorithm(values["quantized_layers"]).items():
            yield ModuleNames(modules), scheme | {"quant_algo": algorithm}
    elif method == "mxfp4":
        yield ModuleNames(["experts"]), scheme
    else:
        # DeepSeek-V4's configs say fp8 whatever the experts are.
        kind = next(filter(None, map(values.get, _FP4_KEYS)), "fp4" if model_type.startswith("deepseek_v4") else "")
        if method == "fp8" and "fp4" in kind.lower():
            yield ModuleNames(["experts"]), scheme | {"has_fp4_experts": True}
        yield None, scheme
    yield None, _PLAIN


def _by_algorithm(layers: Mapping[str, Mapping[str, str]]) -> dict[str, set[str]]:
    """Groups ModelOpt's modules. As in the engines, entries that agree speak for all of their layer's experts."""
    by_module, found = defaultdict(set), defaultdict(set)
    for name, layer in layers.items():
        by_module[re.sub(r"(?<=\.experts)\..*", "", name)].add((name, layer["quant_algo"]))
    for module, entries in by_module.items():
        agree = len({algorithm for _, algorithm in entries}) == 1
        for name, algorithm in entries:
            found[algorithm].add(module if agree else name)
    return found


def _dialect(scheme: Mapping[str, Any]) -> Dialect | str:
    if not (dialect := next(filter(None, (each.of(scheme) for each in DIALECTS)), None)):
        keys = ("quant_algo", "bits", "type", "num_bits", "strategy", "version", "checkpoint_format")
        details = ", ".join(f"{key}={scheme[key]}" for key in keys if scheme.get(key))
        return f"{scheme['quant_method']} with {details}" if details else scheme["quant_method"]
    if not all(
        type(size) is int and size >= 0 for each in dialect.tensors.values() for size in (each.rows, each.columns)
    ):
        raise TypeError("a block's size is no whole number")
    return dialect
