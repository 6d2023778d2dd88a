"""Which dialect a checkpoint's quantization_config gives each module: the one that knows its rule's scheme."""

import copy
import importlib
import inspect
import pkgutil
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch

from moe_plugin.checkpoint import dialects, names
from moe_plugin.checkpoint.dialects.base import Dialect
from moe_plugin.checkpoint.dialects.plain import Plain
from moe_plugin.checkpoint.rules import schemes
from moe_plugin.checkpoint.rules.module_names import WHOLE_NAME, ModuleNames

_SHORT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
_A_LAYER = "model.layers.0"

# The keys of a scheme that an error shows, if no dialect knows it.
_SHOWN_KEYS = (
    "quant_algo",
    "bits",
    "type",
    "num_bits",
    "strategy",
    "version",
    "checkpoint_format",
    "format",
    "pack_dtype",
    "group_size",
)


def _find_dialects() -> Iterator[type[Dialect]]:
    """Yield every dialect that a file in `dialects/` defines."""
    for module in pkgutil.iter_modules(dialects.__path__, f"{dialects.__name__}."):
        for value in vars(importlib.import_module(module.name)).values():
            is_defined_here = isinstance(value, type) and value.__module__ == module.name
            if is_defined_here and issubclass(value, Dialect) and not inspect.isabstract(value):
                yield value


DIALECTS = list(_find_dialects())


class UnsupportedError(ValueError):
    """The config is sound, but its experts cannot be served."""


class Quantization:
    """A checkpoint's rules, as its config states them and as its tensors correct them."""

    def __init__(
        self, values: Mapping[str, Any], dtype: torch.dtype, model_type: str = "", expert_dtype: str = ""
    ) -> None:
        """Read the rules of a quantization_config. `dtype` is that of the modules that are not quantized."""
        self.plain = Plain(dtype)
        self._unquantized = ModuleNames(())  # experts that are in 16 bits, whatever the rules say
        self._differing: dict[tuple[object, ...], bool] = {}  # what `expands_experts` has found
        self._dialects: list[Dialect | str] = []  # for each pattern; a string names a scheme that no dialect knows
        try:
            values = {**values, **(values.get("quantization") or {})}  # as ModelOpt's own file nests it
            if values and expert_dtype:
                values["expert_dtype"] = expert_dtype
            patterns: list[str] = []
            beyond_engines: list[str] = []
            for modules, scheme in schemes.rules(values, model_type):
                dialect = _dialect({**scheme, "dtype": dtype})
                patterns += modules
                self._dialects += [dialect] * len(modules)
                if isinstance(dialect, Dialect) and not schemes.suits_engines(scheme):
                    beyond_engines += modules
            self._patterns = ModuleNames(patterns)
            self._rotations = [
                (ModuleNames(rotated), ModuleNames(spared)) for rotated, spared in schemes.rotations(values)
            ]
            # If the engines cannot run the scheme of whole layers, they get the dense weights in 16 bits.
            self.expands_dense_weights = _A_LAYER in ModuleNames(beyond_engines) and not self._is_rotated(_A_LAYER)
        except (AttributeError, LookupError, TypeError, re.error) as error:
            raise ValueError(f"quantization_config is incomplete or malformed ({error})") from None

    def given(self, tensors: Iterable[str]) -> Self:
        """Return the rules for a checkpoint with tensors of these names.

        A quantizer may leave an expert that its calibration never reached in 16 bits, and not say so in the config.
        """
        corrected = copy.copy(self)
        corrected._differing = {}
        plain = names.unquantized_experts(tensors)
        unstated = (name for name in plain if name.endswith(".experts") or self._stated(name) != self.plain)
        corrected._unquantized = ModuleNames(WHOLE_NAME + name for name in unstated)
        return corrected

    def of(self, module: str) -> Dialect:
        """Return how a module is stored. A router is taken to be in 16 bits, whatever the rules say."""
        is_router = module.endswith(".gate")
        return self.plain if is_router else self.by_the_rules(module)

    def by_the_rules(self, module: str) -> Dialect:
        """Return how a module is stored. It holds for routers too, if they are quantized at all."""
        if self._is_rotated(module):
            raise UnsupportedError("its quantization rotates each layer's inputs while it runs, which no kernel does")
        dialect = self.plain if module in self._unquantized else self._stated(module)
        if isinstance(dialect, str):
            raise UnsupportedError(f"its quantization, {dialect}, is none of those in docs/formats.md")
        return dialect

    def of_experts(self, module: str, experts: int, projections: Sequence[str]) -> dict[str, Dialect]:
        """Return the dialect in which each projection is served, for a module such as `model.layers.3.mlp.experts`."""
        if self.expands_experts(module, experts, projections):
            return dict.fromkeys(projections, self.plain)
        return {name: self.by_the_rules(_matrix(module, 0, name)) for name in projections}

    def expands_experts(self, module: str, experts: int, projections: Sequence[str]) -> bool:
        """Return whether a layer's experts differ in dialect. Kernels take one format, so they all become 16-bit."""
        key = (module, experts, *projections)
        if key not in self._differing:
            numbers = self._experts_that_may_differ(experts)
            dialects = [
                {self.by_the_rules(_matrix(module, number, name)) for number in numbers} for name in projections
            ]
            self._differing[key] = any(len(of_a_projection) > 1 for of_a_projection in dialects)
        return self._differing[key]

    def _experts_that_may_differ(self, experts: int) -> Sequence[int]:
        """Return the numbers of enough experts to show every rule that applies to any of them."""
        lists = [self._patterns, self._unquantized, *(patterns for pair in self._rotations for patterns in pair)]
        if any(patterns.may_number_experts for patterns in lists):
            return range(experts)
        return [number for number in (0, 10, 100, 1000) if number < experts]

    def _is_rotated(self, module: str) -> bool:
        return any(module in rotated and module not in spared for rotated, spared in self._rotations)

    def _stated(self, module: str) -> Dialect | str:
        """Return the dialect that the config gives a module, or a description of a scheme that no dialect knows."""
        position = self._patterns.first_match(module)
        assert position is not None  # the last rule names every module
        return self._dialects[position]


def _matrix(module: str, expert: int, projection: str) -> str:
    """Return the checkpoint's name for one expert's projection."""
    has_short_names = re.search(r"\b(block_sparse_moe|ffn)\b", module)
    name = _SHORT_NAMES[projection] if has_short_names else f"{projection}_proj"
    return f"{module}.{expert}.{name}"


def _dialect(scheme: Mapping[str, Any]) -> Dialect | str:
    """Return the dialect of a scheme, or a description of the scheme if no dialect knows it."""
    dialect = next(filter(None, (dialect_class.of(scheme) for dialect_class in DIALECTS)), None)
    if not dialect:
        details = ", ".join(f"{key}={scheme[key]}" for key in _SHOWN_KEYS if scheme.get(key))
        return f"{scheme['quant_method']} with {details}" if details else scheme["quant_method"]
    sizes = (size for stored in dialect.tensors.values() for size in (stored.rows, stored.columns))
    if not all(type(size) is int and size >= 0 for size in sizes):
        raise TypeError("a block's size is no whole number")
    return dialect
