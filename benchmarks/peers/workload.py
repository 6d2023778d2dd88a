"""The weights, inputs and routes that every contender gets."""

import ctypes
import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from moe_plugin import Activation, Weight
from moe_plugin.checkpoint.gguf.types import TYPE_NAMES
from moe_plugin.core import formats, reference, samples
from moe_plugin.core.formats.description import random_bytes, unpack_nibbles
from moe_plugin.core.layer_definition import LayerDefinition
from moe_plugin.tools.bench.workload import Shape

FORMATS = (
    "int4",
    "fp8",
    "nvfp4",
    "mxfp4",
    "iq4_nl",
    "iq4_xs",
    "q4_0",
    "q5_0",
    "q4_k",
    "q6_k",
    "q8_0",
    "iq2_xxs",
    "bf16",
)
# Only ik_llama.cpp has these, so they run only when they are named.
IK_FORMATS = ("q6_0", "iq1_kt", "iq2_kt", "iq3_kt", "iq4_kt")
# Kimi-K2 has 384 experts. With 24, the copies of all contenders fit 20 GiB, and are still far beyond any cache.
SHAPES = {"qwen3-30b-a3b": Shape(128, 8, 2048, 768), "kimi-k2": Shape(24, 8, 7168, 2048)}
DISTINCT = 2  # experts with values of their own; the others are copies


class UnsupportedError(Exception):
    """A contender has no kernel for the format."""


@dataclass(frozen=True)
class Call:
    """A contender's buffers for one batch."""

    ids: torch.Tensor  # filled in before each run
    run: Callable[[], object]
    output: Callable[[], torch.Tensor]


def installed(path: str) -> Path:
    return Path(os.environ["PEERS_FOLDER"]) / path


@dataclass(frozen=True)
class Projection:
    data: torch.Tensor  # [DISTINCT, rows, stored columns]
    scale: torch.Tensor | None = None


class Workload:
    matrices_of_a_route = 3

    def __init__(self, format: str, shape: Shape) -> None:
        self.format, self.shape = format, shape
        generator, sizes = torch.Generator().manual_seed(0), (shape.intermediate, shape.width)
        self.projections = [_random(format, *size, generator) for size in (sizes, sizes, sizes[::-1])]

    def copies(self, distinct: torch.Tensor) -> torch.Tensor:
        """Gives every expert memory of its own."""
        return distinct[torch.arange(self.shape.experts) % DISTINCT]

    def definition(self) -> LayerDefinition:
        def views(part: torch.Tensor) -> list[torch.Tensor]:
            return [part[expert % DISTINCT] for expert in range(self.shape.experts)]

        gate, up, down = (
            Weight(self.format, views(own.data), None if own.scale is None else views(own.scale))
            for own in self.projections
        )
        return LayerDefinition(gate, up, down, Activation("silu"))

    def batch(self, tokens: int) -> tuple[torch.Tensor, list[torch.Tensor], torch.Tensor]:
        """Inputs, a cycle of routes, and their weights."""
        shape, generator = self.shape, torch.Generator().manual_seed(tokens)
        x = torch.randn(tokens, shape.width, generator=generator).bfloat16()
        return x, *samples.cycling_routes(tokens, shape.experts, shape.top_k, generator)

    def expected(self, token_counts: list[int], rows: int) -> dict[int, torch.Tensor]:
        """For each batch, the first rows of the output for its first routes, in float64."""
        heads = [(x[:rows], routes[0][:rows], weights[:rows]) for x, routes, weights in map(self.batch, token_counts)]
        x, ids, weights = map(torch.cat, zip(*heads, strict=True))
        out = reference.forward(self.definition(), x, ids % DISTINCT, weights)
        return dict(zip(token_counts, out.split([len(head[0]) for head in heads]), strict=True))

    def as_gguf(self) -> tuple[int, list[torch.Tensor]]:
        """Return the type's id, and the same values as GGUF blocks."""
        if self.format in ("int4", "fp8"):
            raise UnsupportedError
        type_id = next(number for number, name in TYPE_NAMES.items() if name == self.format.upper())
        return type_id, [
            own.data.view(torch.uint8) if own.scale is None else _fp4_blocks(own.data, own.scale)
            for own in self.projections
        ]


def _fp4_blocks(data: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """A block is its scales and then its groups. Each group has its first half in the low nibbles."""
    halves = unpack_nibbles(data).view(*scale.shape, 2, -1)
    groups = halves[..., 0, :] | halves[..., 1, :] << 4
    per_block = 1 if scale.dtype == torch.uint8 else 4
    scales = scale.view(torch.uint8).unflatten(-1, (-1, per_block))
    return torch.cat([scales, groups.view(*scales.shape[:-1], -1)], dim=-1).flatten(-2)


def _random(format: str, rows: int, columns: int, generator: torch.Generator) -> Projection:
    def uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.empty(DISTINCT, *shape).uniform_(low, high, generator=generator)

    if format == "fp8":
        scale = uniform(1e-4, 3e-4, rows // 128, columns // 128).bfloat16().float()  # FreeToken takes only bf16
        return Projection(uniform(-200, 200, rows, columns).to(torch.float8_e4m3fn), scale)
    if format == "bf16":
        return Projection(uniform(-0.035, 0.035, rows, columns).bfloat16())
    if format in IK_FORMATS:
        return Projection(_random_ik_rows(formats.FORMATS[format], rows, columns, generator))
    nibbles = random_bytes((DISTINCT, rows, columns // 2), generator)
    if format == "int4":
        return Projection(nibbles, uniform(0.003, 0.006, rows, columns // 32).bfloat16())
    if format == "mxfp4":
        return Projection(nibbles, uniform(119, 121, rows, columns // 32).to(torch.uint8))
    if format == "nvfp4":
        return Projection(nibbles, uniform(0.016, 0.03, rows, columns // 16).to(torch.float8_e4m3fn))
    runs = _quantized_runs(format)
    return Projection(runs[torch.randint(len(runs), (DISTINCT, rows, columns // 256), generator=generator)].flatten(-2))


def _random_ik_rows(format: formats.Format, rows: int, columns: int, generator: torch.Generator) -> torch.Tensor:
    """Return random blocks, under scales that make the weights about as large as the other formats'."""
    data = format.sample((DISTINCT, rows, format.row_bytes(columns)), generator)
    factor = 0.02 / format.decode(data[0, :16]).std()
    if format.row_prefix_bytes:
        data[..., :4].view(torch.float32).mul_(factor)
    else:
        data.unflatten(-1, (-1, format.unit_bytes))[..., :2].view(torch.float16).mul_(factor)
    return data


@functools.cache
def _quantized_runs(format: str, count: int = 2048) -> torch.Tensor:
    """Runs of 256 normally distributed weights, as llama.cpp quantizes them."""
    kind = GGMLQuantizationType[format.upper()]
    columns, size = GGML_QUANT_SIZES[kind]
    values, importance = 0.02 * torch.randn(count, 256, generator=torch.Generator().manual_seed(0)), torch.ones(256)
    runs = torch.empty(count, 256 // columns * size, dtype=torch.uint8)
    arguments = (kind, values.data_ptr(), runs.data_ptr(), 0, count, 256, importance.data_ptr())
    ctypes.CDLL(str(installed("build/bin/libggml-base.so"))).ggml_quantize_chunk(*map(ctypes.c_int64, arguments))
    return runs
