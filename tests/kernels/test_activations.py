import numpy as np
import pytest
import torch

from moe_plugin import Activation, Experts, Weight
from moe_plugin.core.activation import ACTIVATIONS as DEFINED
from support.oracle import ACTIVATIONS, TOLERANCE, random_layer, relative_error, same_bits

VARIANTS = [
    *((name, {}) for name in ACTIVATIONS),
    ("silu", {"limit": 10}),
    ("swiglu_oai", {"alpha": 1.1, "limit": 3}),
    ("swiglu_step", {"limit": 1.5}),
    ("situ", {"beta": 2, "linear_beta": 9}),
]


def test_every_activation_has_an_oracle():
    assert set(ACTIVATIONS) == set(DEFINED)


@pytest.mark.parametrize(("name", "parameters"), VARIANTS)
def test_from_zero_to_far_into_saturation(name, parameters, backend, exhaustive):
    """Projections that only pick a column make the layer's output the activation itself."""
    magnitudes = np.concatenate([[0], np.geomspace(1e-8, 1e8, 161), np.linspace(0.01, 110, 1500)])
    gates = np.concatenate([magnitudes, -magnitudes])
    ups = gates[200::1000] if backend.is_gpu else gates[::41]
    if backend.is_emulated and not exhaustive:
        gates = gates[::5]
    x = torch.cartesian_prod(torch.tensor(gates, dtype=torch.float32), torch.tensor(ups, dtype=torch.float32))
    x = x.flip(1) if name == "relu2" else x
    pick = torch.eye(2, dtype=torch.float16)[None]
    experts = Experts(
        gate=None if name == "relu2" else Weight("fp16", pick[:, :1]),
        up=Weight("fp16", pick[:, 1:]),
        down=Weight("fp16", pick[:, :, :1]),
        activation=Activation(name, **parameters),
        precision="precise",
        **backend,
    )
    actual = experts(x, torch.zeros(len(x), 1, dtype=torch.int32), torch.ones(len(x), 1))[:, 0].double().numpy()
    g, u = x.double().numpy().T
    expected = ACTIVATIONS[name](g, u, **parameters)
    # Where the gate shuts, what counts is the error beside what an open gate would let through.
    open_gate = np.minimum(abs(g), 4) * abs(u + (name == "swiglu_oai")) * (name != "relu2")
    assert (abs(actual - expected) <= 1e-5 * abs(expected) + 3e-7 * open_gate).all()


@pytest.mark.parametrize(("name", "parameters"), VARIANTS)
@pytest.mark.parametrize("weight_on_input", [False, True])
@pytest.mark.parametrize("case", ["int4", "bf16"])
def test_layers_with_biases(name, parameters, weight_on_input, case, backend, precision):
    layer = random_layer(case, bias=True, activation=name, parameters=parameters, weight_on_input=weight_on_input)
    experts = layer.experts(precision=precision, **backend)
    for tokens in (1, 24):
        assert layer.error(experts, *layer.batch(tokens)) <= TOLERANCE[precision]


@pytest.mark.parametrize("name", ["silu", "swiglu_oai", "swiglu_step"])
@pytest.mark.parametrize("tokens", [1, 24])
def test_the_clamp_is_not_dropped(name, tokens, backend, precision):
    layer = random_layer("mxfp4", activation=name, parameters={"limit": 7})
    x, ids, weights = layer.batch(tokens)
    actual = layer.experts(precision=precision, **backend)(8 * x, ids, weights)
    assert relative_error(actual, layer.expected(8 * x, ids, weights)) <= TOLERANCE[precision]
    layer.parameters = {"limit": np.inf}
    assert relative_error(actual, layer.expected(8 * x, ids, weights)) > 0.3


def test_interleaved_gate_and_up_rows_are_just_strides():
    layer = random_layer("mxfp4", bias=True, activation="swiglu_oai")
    gate, up = (
        {**layer.samples[name].arguments, "bias": layer.samples[name].extras["bias"]} for name in ("gate", "up")
    )
    fused = {name: torch.stack([gate[name], up[name]], dim=2).flatten(1, 2) for name in gate}
    views = {
        projection: layer.samples[projection].weight(**{name: tensor[:, first::2] for name, tensor in fused.items()})
        for first, projection in enumerate(("gate", "up"))
    }
    batch = layer.batch(7)
    assert same_bits(layer.experts(**views)(*batch), layer.experts()(*batch))
