"""The bytes of a model's weights: calculated from its config, or read from its tensors' headers."""

import dataclasses
import functools
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from moe_plugin.planning.architecture import Architecture
from moe_plugin.planning.quantization import NEVER_QUANTIZED, SIXTEEN_BITS, Quantization

_LAYER = re.compile(r"(?:^|\.)layers\.(\d+)\.")
_ROUTED = re.compile(r"\.experts\.|\.block_sparse_moe\.(input|output)_linear\.")
_UNREAD = re.compile(r"(^|\.)mtp[._]|\.(weight_shape|(weight_)?g_idx|input(_global)?_scale)$")
_ON_EVERY_RANK = re.compile(
    r"\.(gate|router|\w+_a_proj\w*|wq_a|wkv|compressor|indexer|routed_expert_\w+)\b|latent|norm"
)
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings|embed|token_embd)\b")
_FP8_PACKING = 1 + 1 / 128  # each row of a tile has a copy of its block's scale


@dataclass(frozen=True)
class Bank:
    """The routed experts of one layer."""

    format: str
    stored: int
    held: int  # once packed
    unit: int = 1  # ranks can divide the intermediate size only at multiples of this


@dataclass(frozen=True)
class Weights:
    banks: list[Bank]
    dense: dict[str, int]  # by name

    @classmethod
    def calculate(cls, model: Architecture) -> Self:
        config, quantization = model.config, Quantization(model.config)
        table = SIXTEEN_BITS.nbytes(config.vocab_size, config.hidden_size)
        dense = {"embed_tokens": table} | ({} if config.tie_word_embeddings else {"lm_head": table})
        if config.vision:
            dense["vision_tower"] = 2 * config.vision.weights(config.hidden_size)
        for index in range(len(model.layers)):
            matrices = model.dense_matrices(index).items()
            dense |= {name: quantization.of(name).nbytes(*shape) for name, shape in matrices if all(shape)}
        return cls([_bank(model, index, quantization) for index in model.moe_layers], dense)

    def corrected(self, model: Architecture, tensors: Mapping[str, int]) -> Self:
        """By the bytes of a checkpoint's tensors. One that goes with a GGUF file may lack experts."""
        routed, dense = Counter[int](), {}
        for name, size in tensors.items():
            index = int(layer[1]) if (layer := _LAYER.search(name)) else 0
            if _UNREAD.search(name) or index >= len(model.layers):
                continue
            size //= 1 + (model.config.dtype == "float32" and not _ROUTED.search(name))
            if _ROUTED.search(name):
                routed[index] += size
            elif not (model.config.tie_word_embeddings and "lm_head" in name):
                dense[name] = size
        calculated = dict(zip(model.moe_layers, self.banks, strict=True))
        banks = [_resized(calculated.get(index, self.banks[0]), size) for index, size in sorted(routed.items()) if size]
        return dataclasses.replace(self, banks=banks or self.banks, dense=dense)

    def with_dense_in_fp8(self, model: Architecture) -> Self:
        """Engines leave embeddings, the output layer and routers as they are. Savings stand as negative sizes."""
        quantization, layers = Quantization(model.config), map(model.dense_matrices, range(len(model.layers)))
        matrices = {name: shape for layer in layers for name, shape in layer.items() if all(shape)}
        linear = {name: shape for name, shape in matrices.items() if not name.endswith(NEVER_QUANTIZED)}
        if other := {quantization.of(name).format for name in linear} - {"bf16", "fp16"}:
            raise ValueError(f"--dense takes 16-bit dense weights, and these have {min(other)}. Drop it.")
        saved = {f"{name}.in_fp8": -math.prod(shape) for name, shape in linear.items()}
        return dataclasses.replace(self, dense=self.dense | saved)

    def dense_on_a_rank(self, ranks: int) -> int:
        return self._on_every_rank + (sum(self.dense.values()) - self._on_every_rank) // ranks

    def read_for_a_token(self, model: Architecture, ranks: int) -> int:
        """Of the dense weights, on a rank."""
        looked_up = sum(size for name, size in self.dense.items() if _EMBEDDING.search(name))
        return self.dense_on_a_rank(ranks) - (0 if model.config.tie_word_embeddings else looked_up // ranks)

    @functools.cached_property
    def _on_every_rank(self) -> int:
        return sum(size for name, size in self.dense.items() if _ON_EVERY_RANK.search(name))


def _bank(model: Architecture, index: int, quantization: Quantization) -> Bank:
    config, shapes = model.config, model.expert_matrices.values()
    storage = quantization.of(f"{model.module(index, 'mlp')}.experts.0.up_proj")
    biases = config.experts * sum(rows for rows, _ in shapes) * model.experts_have_biases
    size = config.experts * sum(storage.nbytes(*shape) for shape in shapes)
    packing = _FP8_PACKING if storage.layout.fp8_block else 1
    stored = (size + 2 * biases) * (1 + (config.dtype == "float32" and storage == SIXTEEN_BITS))
    return Bank(storage.format, stored, math.ceil(size * packing) + 4 * biases, storage.layout.unit)


def _resized(bank: Bank, stored: int) -> Bank:
    return dataclasses.replace(bank, stored=stored, held=bank.held * stored // bank.stored)
