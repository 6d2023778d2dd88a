"""Layers of random weights, and what they should compute, in float64 numpy."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from moe_plugin import Activation, Experts, Linear
from support import formats

TOLERANCE = {"fast": 2e-2, "precise": 5e-3}


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _silu(g, u, limit=np.inf):
    return np.minimum(g, limit) * _sigmoid(np.minimum(g, limit)) * np.clip(u, -limit, limit)


def _swiglu_oai(g, u, alpha=1.702, limit=7):
    return np.minimum(g, limit) * _sigmoid(alpha * np.minimum(g, limit)) * (np.clip(u, -limit, limit) + 1)


def _swiglu_step(g, u, limit=7):
    return np.minimum(g * _sigmoid(g), limit) * np.clip(u, -limit, limit)


def _situ(g, u, beta=4, linear_beta=25):
    return beta * np.tanh(g / beta) * _sigmoid(g) * linear_beta * np.tanh(u / linear_beta)


ACTIVATIONS = {
    "silu": _silu,
    "gelu": lambda g, u: g * np.vectorize(math.erfc)(-g / math.sqrt(2)) / 2 * u,
    "gelu_tanh": lambda g, u: g * (1 + np.tanh(math.sqrt(2 / math.pi) * (g + 0.044715 * g**3))) / 2 * u,
    "swiglu_oai": _swiglu_oai,
    "situ": _situ,
    "relu2": lambda g, u: np.maximum(u, 0) ** 2,
    "swiglu_step": _swiglu_step,
}


@dataclass
class Layer:
    samples: dict  # by projection
    activation: str = "silu"
    parameters: dict | None = None
    weight_on_input: bool = False

    def experts(self, **options):
        weights = {name: sample.weight() for name, sample in self.samples.items()}
        activation = Activation(self.activation, **self.parameters or {})
        return Experts(**{**weights, **options}, activation=activation, weight_on_input=self.weight_on_input)

    def batch(self, tokens, top_k=2, dtype=torch.float32, seed=0):
        experts, _, width = self.samples["up"].values.shape
        rng = np.random.default_rng(seed)
        ids = rng.random((tokens, experts)).argsort(axis=1)[:, :top_k]
        x, weights = rng.standard_normal((tokens, width)), rng.uniform(0.25, 1, ids.shape)
        return torch.from_numpy(x).to(dtype), torch.from_numpy(ids).contiguous(), torch.from_numpy(weights).float()

    def expected(self, x, ids, weights):
        x, ids, weights = x.double().numpy(), ids.numpy(), weights.double().numpy()
        out = np.zeros_like(x)
        for expert in range(len(self.samples["up"].values)):
            tokens, slots = np.nonzero(ids == expert)
            if len(tokens):
                weight = weights[tokens, slots, None]
                before, after = (weight, 1) if self.weight_on_input else (1, weight)
                gate = self._project("gate", expert, before * x[tokens]) if "gate" in self.samples else None
                up = self._project("up", expert, before * x[tokens])
                hidden = ACTIVATIONS[self.activation](gate, up, **self.parameters or {})
                np.add.at(out, tokens, after * self._project("down", expert, hidden))
        return out

    def error(self, experts, *batch):
        return relative_error(experts(*batch), self.expected(*batch))

    def _project(self, name, expert, inputs):
        sample = self.samples[name]
        bias = sample.extras["bias"][expert].double().numpy() if "bias" in sample.extras else 0
        return inputs @ sample.matrix(expert).T + bias


def random_layer(case, experts=4, width=256, intermediate=256, *, bias=False, seed=0, **options):
    """`case` is a row of the table of formats, or one for each of gate, up and down. Values stay near one."""
    cases = dict(zip(("gate", "up", "down"), [case] * 3 if isinstance(case, str) else case, strict=True))
    if options.get("activation") == "relu2":
        del cases["gate"]
    samples, rng = {}, np.random.default_rng(seed)
    for index, (name, projection_case) in enumerate(cases.items()):
        shape = (experts, width, intermediate) if name == "down" else (experts, intermediate, width)
        samples[name] = sample = formats.sample(projection_case, shape, seed=3 * seed + index)
        size = np.sqrt(np.square(sample.values).sum(axis=2).mean()) or 1
        sample.extras["global_scale"] = torch.from_numpy(rng.uniform(0.8, 1.2, experts) / size).float()
        if bias:
            sample.extras["bias"] = torch.from_numpy(rng.standard_normal(shape[:2]) / 2).bfloat16()
    return Layer(samples, **options)


@dataclass
class Dense:
    """The matrices of a linear layer."""

    samples: list

    def weights(self):
        return [sample.weight() for sample in self.samples]

    def linear(self, **options):
        return Linear(self.weights(), **options)

    @property
    def matrix(self):
        return np.concatenate([sample.matrix(0) for sample in self.samples])

    def inputs(self, tokens):
        columns = self.samples[0].values.shape[2]
        return torch.from_numpy(np.random.default_rng(0).standard_normal((tokens, columns))).float()

    def expected(self, x):
        outputs = []
        for sample in self.samples:
            bias = sample.extras["bias"][0].double().numpy() if "bias" in sample.extras else 0
            outputs.append(x.double().numpy() @ sample.matrix(0).T + bias)
        return np.concatenate(outputs, axis=1)

    def error(self, linear, x):
        return relative_error(linear(x), self.expected(x))


def random_dense(cases, rows, columns, *, bias=False, seed=0):
    """Has a matrix for each case, with that many rows. Values stay near one."""
    samples = []
    rng = np.random.default_rng(seed)
    for index, (case, count) in enumerate(zip(cases, rows, strict=True)):
        sample = formats.sample(case, (1, count, columns), seed=len(cases) * seed + index)
        size = np.sqrt(np.square(sample.values).sum(axis=2).mean()) or 1
        sample.extras["global_scale"] = torch.tensor([1 / size]).float()
        if bias:
            sample.extras["bias"] = torch.from_numpy(rng.standard_normal((1, count)) / 2).bfloat16()
        samples.append(sample)
    return Dense(samples)


def relative_error(actual, expected):
    """Infinite if anything is NaN, so that no comparison can let that pass."""
    error = np.linalg.norm(actual.double().numpy() - expected) / np.linalg.norm(expected)
    return math.inf if math.isnan(error) else error


def same_bits(a, b):
    return a.dtype == b.dtype and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
