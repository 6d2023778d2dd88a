"""Random weights in any format, for the start-up check and the benchmark."""

import math
from collections.abc import Sequence

import torch

from moe_plugin.core import reference
from moe_plugin.core.formats import TILE_ROWS, Format
from moe_plugin.core.weight import Encoding, Weight


def usual_encoding(format: Format) -> Encoding:
    """Return the format's encoding with its default block and its first type of scale."""
    scales = format.scales
    return Encoding(format, scales.default_block, scales.dtypes[0]) if scales else Encoding(format)


def random_weight(
    encoding: Encoding, experts: int, rows: int, columns: int, generator: torch.Generator, distinct: int | None = None
) -> Weight:
    """Return a random weight whose outputs are about as large as its inputs.

    With `distinct`, only that many experts are drawn, and they repeat, which saves time.
    """
    format = encoding.format
    count = min(distinct or experts, experts)

    def uniform(*shape: int) -> torch.Tensor:
        return torch.rand(count, *shape, generator=generator, dtype=torch.float32, device="cpu")

    parts = {"data": format.sample((count, rows, format.row_bytes(columns)), generator).view(format.dtypes[0])}
    if encoding.block and encoding.scale_dtype:
        blocks = (math.ceil(rows / encoding.block[0]), math.ceil(columns / encoding.block[1]))
        scale = 0.5 + 2 * uniform(*blocks)
        if encoding.scale_dtype == torch.uint8:  # an E8M0 exponent
            scale = scale + 116
        parts["scale"] = scale.to(encoding.scale_dtype)
        if encoding.has_zero_point:
            parts["zero_point"] = ((0.5 + uniform(*blocks)) * format.default_zero_point).to(torch.uint8)
    if encoding.has_bias:
        parts["bias"] = uniform(rows) - 0.5

    def build() -> Weight:
        repeated = {name: [part[index % count] for index in range(experts)] for name, part in parts.items()}
        return Weight(format.name, block=encoding.block, **repeated)

    first_tile = runs_of_rows(build(), [0], min(rows, TILE_ROWS))
    row_length = reference.dequantize(first_tile, 0).norm(dim=1).mean()
    parts["global_scale"] = (0.75 + uniform() / 2) / row_length
    return build()._recoded() if encoding.is_recoded else build()


def runs_of_rows(weight: Weight, starts: Sequence[int], rows: int) -> Weight:
    """Return a weight with an expert for each start, which is that run of the first expert's rows. Nothing is copied.

    Each run must start where a block of scales does.
    """
    encoding = weight._encoding
    block_rows = encoding.block[0] if encoding.block else 1

    def runs(part: list[torch.Tensor] | None, unit: int = 1) -> list[torch.Tensor] | None:
        if not part:
            return None
        return [part[0][start // unit : math.ceil((start + rows) / unit)] for start in starts]

    cut = Weight(
        encoding.format.name,
        [weight._data[0][start : start + rows] for start in starts],
        runs(weight._scale, block_rows),
        block=encoding.block,
        zero_point=runs(weight._zero_point, block_rows),
        global_scale=weight._global_scale[:1] * len(starts) if weight._global_scale else None,
        bias=runs(weight._bias),
    )
    return cut._recoded() if encoding.is_recoded else cut


def random_routes(
    tokens: int, experts: int, top_k: int, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `[tokens, top_k]` random ids, distinct within a token, and weights that add up to one."""
    weights, ids = torch.rand(tokens, experts, generator=generator, dtype=torch.float32, device="cpu").topk(top_k)
    return ids.int(), weights.softmax(dim=1)


def cycling_routes(
    tokens: int, experts: int, top_k: int, generator: torch.Generator
) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Return ids for a series of calls, and the weights that they share.

    Each call moves on to other experts, so that weights come from DRAM and not from a cache.
    """
    ids, weights = random_routes(tokens, experts, top_k, generator)
    if tokens == 1:
        ids = torch.arange(top_k)[None]
    order = torch.randperm(experts, generator=generator).int()
    return [order[(ids + shift) % experts] for shift in range(0, experts, top_k)], weights
