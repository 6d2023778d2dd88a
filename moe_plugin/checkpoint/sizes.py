"""The bytes of a model's weights: calculated from its config, or read from its tensors' headers."""

import dataclasses
import functools
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from moe_plugin.checkpoint.architecture import Architecture
from moe_plugin.checkpoint.quantization import NEVER_QUANTIZED, Quantization
from moe_plugin.core.quantizing import SOURCE_FORMATS

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_ROUTED = re.compile(r"\.experts\.|\.block_sparse_moe\.(input|output)_linear\.")
_UNREAD = re.compile(r"(^|\.)mtp[._]|\.(weight_shape|(weight_)?g_idx|input(_global)?_scale)$")
_ON_EVERY_RANK = re.compile(
    r"\.(gate|router|\w+_a_proj\w*|wq_a|wkv|compressor|indexer|routed_expert_\w+)\b|latent|norm"
)
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings|embed|token_embd)\b")


@dataclass(frozen=True)
class ExpertBytes:
    """The routed experts of one layer."""

    format: str
    stored: int
    held: int  # once packed
    unit: int = 1  # ranks can divide the intermediate size only at multiples of this
    refusal: str | None = None  # why they cannot be served


@dataclass(frozen=True)
class WeightSizes:
    routed: list[ExpertBytes]  # for each MoE layer
    dense: dict[str, int]  # by name

    @classmethod
    def calculate(cls, model: Architecture) -> Self:
        config, quantization = model.config, model.config.quantization
        table = 2 * config.vocab_size * config.hidden_size
        dense = {"embed_tokens": table} | ({} if config.tie_word_embeddings else {"lm_head": table})
        if config.vision:
            dense["vision_tower"] = 2 * config.vision.weights(config.hidden_size)
        for index in range(len(model.layers)):
            matrices = model.dense_matrices(index).items()
            dense |= {name: quantization.of(name).stored_bytes(*shape) for name, shape in matrices if all(shape)}
        return cls([_expert_bytes(model, index, quantization) for index in model.moe_layers], dense)

    def corrected(self, model: Architecture, tensors: Mapping[str, int]) -> Self:
        """The sizes that a checkpoint's tensors really have. One that goes with a GGUF file may lack experts."""
        by_layer, dense = Counter[int](), {}
        for name, size in tensors.items():
            index = int(layer[1]) if (layer := _LAYER.search(name)) else 0
            if _UNREAD.search(name) or index >= len(model.layers):
                continue
            size //= 1 + (model.config.dtype == "float32" and not _ROUTED.search(name))
            if _ROUTED.search(name):
                by_layer[index] += size
            elif not (model.config.tie_word_embeddings and "lm_head" in name):
                dense[name] = size
        calculated = dict(zip(model.moe_layers, self.routed, strict=True))
        routed = [
            _resized(calculated.get(index, self.routed[0]), size) for index, size in sorted(by_layer.items()) if size
        ]
        return dataclasses.replace(self, routed=routed or self.routed, dense=dense)

    def with_dense_in_fp8(self, model: Architecture) -> Self:
        """Engines leave embeddings, the output layer and routers as they are. Savings stand as negative sizes."""
        quantization, layers = model.config.quantization, map(model.dense_matrices, range(len(model.layers)))
        matrices = {name: shape for layer in layers for name, shape in layer.items() if all(shape)}
        linear = {name: shape for name, shape in matrices.items() if not name.endswith(NEVER_QUANTIZED)}
        if other := {quantization.of(name).format for name in linear} - {"bf16", "fp16"}:
            raise ValueError(f"--dense takes 16-bit dense weights, and these have {min(other)}. Drop it.")
        saved = {f"{name}.in_fp8": -math.prod(shape) for name, shape in linear.items()}
        return dataclasses.replace(self, dense=self.dense | saved)

    def dense_on_a_rank(self, ranks: int) -> int:
        return self._on_every_rank + (sum(self.dense.values()) - self._on_every_rank) // ranks

    def read_for_a_token(self, model: Architecture, ranks: int) -> int:
        """The bytes of dense weights that a rank reads to decode a token."""
        looked_up = sum(size for name, size in self.dense.items() if _EMBEDDING.search(name))
        return self.dense_on_a_rank(ranks) - (0 if model.config.tie_word_embeddings else looked_up // ranks)

    @functools.cached_property
    def _on_every_rank(self) -> int:
        return sum(size for name, size in self.dense.items() if _ON_EVERY_RANK.search(name))


def _expert_bytes(model: Architecture, index: int, quantization: Quantization) -> ExpertBytes:
    config, shapes = model.config, {name.removesuffix("_proj"): each for name, each in model.expert_matrices.items()}
    dialects = quantization.of_experts(model.experts_module(index), config.experts, list(shapes))
    biases = sum(rows for rows, _ in shapes.values()) * model.experts_have_biases
    stored = sum(dialects[name].stored_bytes(*shape) for name, shape in shapes.items()) + 2 * biases
    held = sum(dialects[name].packed_bytes(*shape) for name, shape in shapes.items()) + 4 * biases
    stored *= 1 + (config.dtype == "float32" and dialects["up"].format in SOURCE_FORMATS)
    refusal = next(filter(None, (dialects[name].refusal(columns) for name, (_, columns) in shapes.items())), None)
    unit = max(dialect.unit for dialect in dialects.values())
    return ExpertBytes(dialects["up"].format, config.experts * stored, config.experts * held, unit, refusal)


def _resized(layer: ExpertBytes, stored: int) -> ExpertBytes:
    return dataclasses.replace(layer, stored=stored, held=layer.held * stored // layer.stored)
