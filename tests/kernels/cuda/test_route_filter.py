"""Padding masks and expert maps, which the kernels apply as they read the ids."""

import math

import pytest
import torch

from moe_plugin.core.routes import RouteFilter
from support.oracle import TOLERANCE, random_layer, relative_error
from support.splits import split

EXPERT_MAP = [-1, 3, -1, 0, 5, 1, -1, 4, 2]


@pytest.fixture(scope="module")
def layer():
    return random_layer("int4", 6, 96, 64)


def filtered_batch(layer, tokens, real_rows, seed):
    """A batch with the model's ids, its filter, and the output that float64 gives. Padding holds NaN."""
    generator = torch.Generator().manual_seed(seed)
    x, _, weights = layer.batch(tokens, top_k=4, seed=seed)
    ids = torch.randint(-1, len(EXPERT_MAP) + 1, weights.shape, generator=generator, dtype=torch.int32)
    is_padding = (torch.arange(tokens) + seed) % 4 == 0
    is_dropped = is_padding | (torch.arange(tokens) >= real_rows)
    local_ids = torch.tensor([*EXPERT_MAP, -1])[ids].masked_fill(is_dropped[:, None], -1)
    x[is_dropped] = math.nan
    route_filter = RouteFilter(is_padding, torch.tensor(real_rows).int(), torch.tensor(EXPERT_MAP).int())
    return (x, ids, weights), route_filter, layer.expected(x, local_ids, weights)


@pytest.mark.parametrize(("held", "break_even"), [(None, math.inf), ([1, 4], math.inf), ([1, 4], 1), ([], math.inf)])
@pytest.mark.parametrize("tokens", [12, 230])
def test_a_filter_holds_on_every_path_and_in_every_part(layer, held, break_even, tokens, gpu):
    batch, route_filter, expected = filtered_batch(layer, tokens, tokens - 3, seed=1)
    on_device = [tensor.to(gpu.device) for tensor in (*batch, *route_filter)]
    out = split(layer, held, break_even)._layer(*on_device[:3], RouteFilter(*on_device[3:]))
    assert relative_error(out.cpu(), expected) <= TOLERANCE["fast"]


def test_a_graph_follows_the_filters_tensors(layer, gpu):
    built = split(layer, [1, 4])._layer
    batch, route_filter, _ = filtered_batch(layer, 12, 12, seed=0)
    inputs = [tensor.to(gpu.device) for tensor in (*batch, *route_filter)]
    outputs = []
    replay = gpu.capture(lambda: outputs.append(built(*inputs[:3], RouteFilter(*inputs[3:]))))
    for seed, real_rows in ((1, 12), (2, 7)):
        batch, route_filter, expected = filtered_batch(layer, 12, real_rows, seed)
        for tensor, values in zip(inputs, (*batch, *route_filter), strict=True):
            tensor.copy_(values)
        replay()
        assert relative_error(outputs[0].cpu(), expected) <= TOLERANCE["fast"]


def test_only_a_filter_of_other_types_is_applied_by_torch(layer, gpu, monkeypatch):
    built, applied, stock = split(layer, [1, 4])._layer, [], RouteFilter.apply
    monkeypatch.setattr(RouteFilter, "apply", lambda *arguments: (applied.append(None), stock(*arguments))[1])
    batch, route_filter, expected = filtered_batch(layer, 12, 9, seed=1)
    for count, dtype in enumerate((torch.int32, torch.int64)):
        tensors = (*batch, *route_filter._replace(expert_map=route_filter.expert_map.to(dtype)))
        on_device = [tensor.to(gpu.device) for tensor in tensors]
        assert relative_error(built(*on_device[:3], RouteFilter(*on_device[3:])).cpu(), expected) <= TOLERANCE["fast"]
        assert len(applied) == count
