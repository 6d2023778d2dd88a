"""One input that is far larger than its neighbours must not round them away."""

import math

import numpy as np
import pytest
import torch

from moe_plugin import Experts, Weight
from support import formats
from support.oracle import TOLERANCE, random_layer, relative_error, same_bits

FACTORS = torch.tensor([1, 100, 1000, 10_000])  # of successive tokens
INTEGER_CASES = [case for case in formats.TABLE if not case.startswith(("bf16", "fp16", "fp8", "mxfp8"))]


def with_massive(values, columns):
    values[:, columns] = FACTORS.repeat(len(values))[: len(values), None].float()
    return values


@pytest.mark.parametrize("case", INTEGER_CASES)
def test_down_keeps_the_neighbours_of_a_massive_input(case, backend):
    """The error is held against what the other inputs give, as if the weights ignored the massive ones."""
    sample, massive = formats.sample(case, (1, 512, 512)), [37, 300]
    up = Weight("fp16", torch.eye(512, dtype=torch.float16)[None])
    experts = Experts(up=up, down=sample.weight(), activation="relu2", **backend)
    x = with_massive(torch.rand(40, 512, generator=torch.manual_seed(0)), massive).sqrt().bfloat16().float()
    hidden, ids, weights = x.double().numpy() ** 2, torch.zeros(40, 1, dtype=torch.int32), torch.ones(40, 1)
    theirs = hidden[:, massive] @ sample.values[0][:, massive].T
    for tokens in (4, 40):
        out = experts(x[:tokens], ids[:tokens], weights[:tokens]).double() - torch.from_numpy(theirs[:tokens])
        assert relative_error(out, (hidden @ sample.values[0].T - theirs)[:tokens]) <= TOLERANCE["fast"]


@pytest.mark.parametrize("case", ["int8", "int8-g16"])
@pytest.mark.parametrize("massive", [[70], [64, 95, 255]], ids=["one", "three"])
def test_a_massive_channel_that_the_weights_ignore_changes_little_in_any_batch(case, massive, backend):
    layer = random_layer(case, 2)
    for sample in (layer.samples["gate"], layer.samples["up"]):
        sample.arguments["data"][..., massive] = 0
        sample.values[..., massive] = 0
    experts, (x, ids, weights) = layer.experts(**backend), layer.batch(80)
    batch = with_massive(x, massive), ids, weights
    errors = np.linalg.norm(experts(*batch).numpy() - (expected := layer.expected(*batch)), axis=1)
    for index in range(len(FACTORS)):
        assert np.linalg.norm(errors[index::4]) <= TOLERANCE["fast"] * np.linalg.norm(expected[index::4])
    together = experts(*(each[:16] for each in batch))
    for token in range(4):
        assert same_bits(experts(*(each[token, None] for each in batch))[0], together[token])


SIZES = (1, 3, 4.5, 6, 8, 11, 16, 30, 100, 300, 1000, 10_000, 100_000)  # of outliers, as multiples of the other inputs
WITH_OUTLIERS = {"fast": 2.5e-2, "precise": 5e-3}
# Two terms round to 1 / (127 * 254 * sqrt(12)) of a group's largest input. A square doubles that, and AVX2 adds more.
BEYOND_TWO_TERMS = 3e-5


def outlier_columns(in_a_group, groups):
    return [32 * group + place for group in groups for place in (3, 11, 20)[:in_a_group]]


@pytest.mark.parametrize(("case", "activation"), [("int8", "silu"), ("int8-g16", "silu"), ("int8", "relu2")])
@pytest.mark.parametrize(("in_a_group", "every"), [(1, 1), (3, 1), (2, 4), (3, 36)])
def test_outliers_of_every_size_that_the_weights_ignore(case, activation, in_a_group, every, backend, precision):
    """The row is a span and an eighth of another. Half of the tokens have ordinary inputs of a single magnitude."""
    width, rows = 1152, 4
    layer = random_layer(case, 1, width, 128, activation=activation)
    columns = outlier_columns(in_a_group, range(0, width // 32, every))
    for sample in (sample for name, sample in layer.samples.items() if name != "down"):
        sample.arguments["data"][..., columns] = 0
        sample.values[..., columns] = 0
    x, ids, weights = layer.batch(rows * len(SIZES), top_k=1)
    x[::2] = x[::2].sign()
    spread = 0.5 + torch.rand(len(x), len(columns), generator=torch.manual_seed(0)) / 2
    x[:, columns] = torch.tensor(SIZES).repeat_interleave(rows)[:, None] * spread
    experts, expected = layer.experts(**backend, precision=precision), layer.expected(x, ids, weights)
    few_at_a_time = [experts(*call) for call in zip(x.split(13), ids.split(13), weights.split(13), strict=True)]
    for out in (experts(x, ids, weights), torch.cat(few_at_a_time)):
        for index, size in enumerate(SIZES):
            part = slice(rows * index, rows * (index + 1))
            allowed = math.hypot(WITH_OUTLIERS[precision], BEYOND_TWO_TERMS * size / math.sqrt(every))
            assert relative_error(out[part], expected[part]) <= allowed, size


@pytest.mark.parametrize("in_a_group", [1, 3])
def test_outliers_among_the_activations_that_down_ignores(in_a_group, backend):
    """These look like the heavy tails that activations have by nature, so their bound is wider."""
    sample, columns = formats.sample("int8", (1, 256, 256)), outlier_columns(in_a_group, range(8))
    sample.arguments["data"][..., columns] = 0
    sample.values[..., columns] = 0
    up = Weight("fp16", torch.eye(256, dtype=torch.float16)[None])
    experts = Experts(up=up, down=sample.weight(), activation="relu2", **backend)
    for size in (3, 10, 20, 30, 40, 60, 100, 1000):
        hidden = torch.randn(8, 256, generator=torch.manual_seed(size)).abs()
        hidden[:, columns] = size
        x = hidden.sqrt().bfloat16().float()
        out = experts(x, torch.zeros(8, 1, dtype=torch.int32), torch.ones(8, 1))
        assert relative_error(out, x.double().numpy() ** 2 @ sample.values[0].T) <= 0.1, size
