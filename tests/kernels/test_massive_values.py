"""One input that is far larger than its neighbours must not round them away."""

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
