"""Routing payloads, and the filter that takes an engine's routes to a layer's."""

from typing import NamedTuple

import torch

from moe_plugin.util.checks import check_tensor, shape_error


class RouteFilter(NamedTuple):
    """Which of a batch's routes count, and under which ids. All are tensors, since a graph would freeze a number."""

    is_padding: torch.Tensor | None = None  # bool, for each row
    real_rows: torch.Tensor | None = None  # one integer: the rows from there on are padding
    expert_map: torch.Tensor | None = None  # from the model's ids to this rank's, or to -1

    def apply(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the layer's own ids, with -1 for the routes that do not count."""
        if self.expert_map is not None:
            ids = localize(ids, self.expert_map)
        if self.is_padding is not None:
            ids = ids.masked_fill(self.is_padding[:, None], -1)
        if self.real_rows is not None:
            rows = torch.arange(len(ids), device=ids.device)
            ids = ids.masked_fill(rows[:, None] >= self.real_rows, -1)
        return ids


NO_FILTER = RouteFilter()


def unpack_routes(payload: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `(topk_ids, topk_weights)` as views of Kimi's precomputed routing payload.

    The payload is an fp32 `[2T, k]` tensor: T rows of weights, then T rows of int32 ids, bit-cast.
    """
    check_tensor("payload", payload, [torch.float32])
    if payload.dim() != 2 or payload.shape[0] % 2:
        raise shape_error("payload", "[2T, k]", payload.shape)
    tokens = payload.shape[0] // 2
    return payload[tokens:].view(torch.int32), payload[:tokens]


def localize(ids: torch.Tensor, expert_map: torch.Tensor) -> torch.Tensor:
    """Return this rank's ids for the model's expert ids. Those that are inactive or on another rank become -1."""
    known = (ids >= 0) & (ids < len(expert_map))
    return expert_map[ids.masked_fill(~known, 0)].masked_fill(~known, -1)


def split_packed(packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the ids and weights in int32s that hold `id << 16 | bf16 weight`."""
    return packed >> 16, (packed << 16).view(torch.float32)
