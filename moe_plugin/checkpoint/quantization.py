"""Which dialect a checkpoint's quantization_config gives each module: the one that knows its rule's scheme."""

import importlib
import pkgutil
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from moe_plugin.checkpoint import dialects, schemes
from moe_plugin.checkpoint.dialect import Dialect
from moe_plugin.checkpoint.module_names import ModuleNames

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

    def names(self, module: str) -> bool:
        return self.modules is None or module in self.modules

    def known_dialect(self) -> Dialect:
        if isinstance(self.dialect, str):
            raise UnsupportedError(f"its quantization, {self.dialect}, is none of those in docs/formats.md")
        return self.dialect


class Quantization:
    def __init__(
        self, values: Mapping[str, Any], dtype: torch.dtype, model_type: str = "", expert_dtype: str = ""
    ) -> None:
        """`dtype` is that of the modules that are not quantized."""
        try:
            values = {**values, **(values.get("quantization") or {})}  # as ModelOpt's own file nests it
            values |= {"expert_dtype": expert_dtype} if values and expert_dtype else {}
            rules = list(schemes.rules(values, model_type))
            self._rules = [_Rule(modules, _dialect({**each, "dtype": dtype})) for modules, each in rules]
            # If the engines cannot run the scheme of whole layers, they get the dense weights in 16 bits.
            self.expands_dense_weights = any(
                isinstance(rule.dialect, Dialect) and rule.names("model.layers.0") and not schemes.suits_engines(each)
                for rule, (_, each) in zip(self._rules, rules, strict=True)
            )
        except (AttributeError, LookupError, TypeError, re.error) as error:
            raise ValueError(f"quantization_config is incomplete or malformed ({error})") from None

    def of(self, module: str) -> Dialect:
        is_router = module.endswith(".gate")
        return self._rules[-1].known_dialect() if is_router else self.by_the_rules(module)

    def by_the_rules(self, module: str) -> Dialect:
        """It holds for routers too, if they are quantized at all."""
        return next(rule for rule in self._rules if rule.names(module)).known_dialect()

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
