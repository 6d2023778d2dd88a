"""How a quantization_config says that a module is stored."""

import fnmatch
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from moe_plugin.planning.config import Config
from moe_plugin.serving import declarations
from moe_plugin.serving.declarations import ALL, Layout

_EXCLUSIONS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
NEVER_QUANTIZED = (".gate", ".latent_down", ".latent_up", ".compressor")
_WRAPPERS = re.compile(r"^((language_)?model\.|backbone\.)+")


@dataclass(frozen=True)
class Storage:
    format: str
    layout: Layout

    def __post_init__(self) -> None:
        blocks = [size for stored in self.layout.tensors.values() for size in (stored.rows, stored.columns)]
        if not all(isinstance(size, int) and size >= 0 for size in blocks):
            raise TypeError("a block's size is no whole number")

    def nbytes(self, rows: int, columns: int) -> int:
        total = 0
        for stored in self.layout.tensors.values():
            down, across = (
                1 if block == ALL else -(-size // block)
                for size, block in ((rows, stored.rows), (columns, stored.columns))
            )
            total += down * across * stored.dtype.itemsize
        return total


SIXTEEN_BITS = Storage("bf16", declarations.plain(torch.bfloat16))


class Names:
    """Modules, listed by name, by a part of one, by a glob or by a regular expression after `re:`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._parts, self._expressions = set(), []
        for pattern in patterns:
            name = _WRAPPERS.sub("", pattern).replace("block_sparse_moe", "mlp")
            if pattern.startswith("re:"):
                self._expressions.append(re.compile(name.removeprefix("re:")))
            elif "*" in name:
                self._expressions.append(re.compile(fnmatch.translate(f"model.{name}*")))
            else:
                self._parts.add(name)

    def __contains__(self, module: str) -> bool:
        words = module.split(".")
        parts = (".".join(words[start:end]) for start, end in itertools.combinations(range(len(words) + 1), 2))
        return not self._parts.isdisjoint(parts) or any(each.match(f"model.{module}") for each in self._expressions)


class Quantization:
    def __init__(self, config: Config) -> None:
        self._config, self._values = config, config.quantization_config
        self._plain = Storage("fp16", SIXTEEN_BITS.layout) if config.dtype == "float16" else SIXTEEN_BITS
        try:
            skipped = [f"re:{key[2:]}" for key in self._values.get("dynamic") or () if key.startswith("-:")]
            self._excluded = Names([*skipped, *(name for key in _EXCLUSIONS for name in self._values.get(key) or ())])
            self._rules = self._read_rules()
        except (AttributeError, LookupError, TypeError, re.error) as error:
            raise ValueError(f"quantization_config is incomplete or malformed ({error})") from None

    def of(self, module: str) -> Storage:
        if module.endswith(NEVER_QUANTIZED) or module in self._excluded:
            return self._plain
        return next((storage for names, storage in self._rules if names is None or module in names), self._plain)

    def _read_rules(self) -> list[tuple[Names | None, Storage]]:
        """The first that names a module applies. None names every one."""
        values, experts = self._values, Names(["experts"])
        match values.get("quant_method") or ("modelopt" if "quant_algo" in values else None):
            case None if not values:
                return []
            case "fp8" | "deepseek_v4_fp8":  # vLLM renames some methods in the config that it has read
                # DeepSeek-V4's configs say fp8 whatever the experts are.
                usual = "fp4" if self._config.model_type == "deepseek_v4" else "fp8"
                kind = self._config.expert_dtype or values.get("expert_dtype") or values.get("store_dtype") or usual
                fp8 = (None, Storage("fp8", declarations.fp8(values.get("weight_block_size"))))
                return [(experts, Storage("mxfp4", declarations.fp4_under_fp8())), fp8] if "fp4" in kind else [fp8]
            case "mxfp4" | "gpt_oss_mxfp4":
                return [(experts, Storage("mxfp4", declarations.mxfp4()))]
            case "gptq" | "awq" as method if values["bits"] in (4, 8):
                layout = getattr(declarations, method)(values["bits"], values["group_size"])
                return [(None, Storage(f"int{values['bits']}", layout))]
            case "compressed-tensors":
                return [self._compressed(group) for group in values["config_groups"].values()]
            case "modelopt" | "modelopt_fp4" | "modelopt_mixed" if values["quant_algo"] == "MIXED_PRECISION":
                kinds: dict[str, list[str]] = {}
                for name, layer in values["quantized_layers"].items():
                    kinds.setdefault(layer["quant_algo"], []).append(name)
                return [(Names(names), _modelopt(kind)) for kind, names in kinds.items()]
            case "modelopt" | "modelopt_fp4":
                return [(None, _modelopt(values["quant_algo"]))]
            case method:
                raise _unsupported(f"{method} with {values['bits']} bits" if "bits" in values else method)

    def _compressed(self, group: dict) -> tuple[Names | None, Storage]:
        weights, format = {"symmetric": True, **group["weights"]}, group.get("format") or self._values["format"]
        weights.setdefault("strategy", "group")
        kind, targets = f"{weights['type']}{weights['num_bits']}", group.get("targets", ["Linear"])
        if (layout := declarations.compressed_tensors(weights, format)) is None:
            raise _unsupported(f"{kind} by {weights['strategy']}")
        name = {"float8": "fp8", "float4": "mxfp4" if weights.get("group_size") == 32 else "nvfp4"}.get(kind, kind)
        modules = Names("experts" if target in ("FusedMoE", "RoutedExperts") else target for target in targets)
        return None if "Linear" in targets else modules, Storage(name, layout)


def _modelopt(algorithm: str) -> Storage:
    if algorithm == "FP8":
        return Storage("fp8", declarations.fp8())
    if algorithm.removeprefix("W4A16_") == "NVFP4":
        return Storage("nvfp4", declarations.nvfp4())
    raise _unsupported(algorithm)


def _unsupported(name: object) -> ValueError:
    return ValueError(f"its quantization, {name}, is none of those in docs/formats.md")
