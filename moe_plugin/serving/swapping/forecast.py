"""Predicts how many routes each expert will get in a step. It is arithmetic on counts, and knows nothing of devices.

Traffic may be steady, drift, jump or be mere noise. So the counts are remembered over three spans, and each span is
given the weight with which it has lately predicted the routes, by least squares over all layers and experts.
An expert's "lead" is how far its share of a layer's routes is above an even share.

Time is in tokens of one request. A step of a few tokens may be speculative decoding, and takes as many. A larger one is
a batch, whose requests all move slowly, so no step takes more than MOST_STEP_TOKENS.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

HALF_LIVES = np.array([8.0, 32.0, 128.0])
LOOK_AHEAD_HALF_LIFE = 4.0  # a span is judged on the next few tokens, since a swap comes too late for the very next
EVIDENCE_HALF_LIFE = 32.0
MOST_STEP_TOKENS = 4.0
PROMPT_TOKENS = 32.0  # a whole prompt predicts an answer as well as this many of the answer's first tokens do
SAVED_TOKENS = 16.0  # the scores of an earlier run count as this many tokens
STALE_SHARE = 1 / 3  # a span of whose leads less than this share comes true is from another topic

_KEPT = 0.5 ** (1 / HALF_LIVES)
_GROWTH = 1.25  # the most by which the usual size of a step grows in one step
_PROMPT_STEPS = 8  # more routes than those of so many steps, all at once, are a prompt's
_TRACE = np.float32(1e-12)  # a tiny number of routes that is added, so that no sum is zero or subnormal
_RIDGE = 0.05  # the spans resemble each other, and their weights would swing


class RouteRates(NamedTuple):
    """The expected routes of each expert, and how uncertain they are."""

    routes: np.ndarray  # in a step, by layer and expert
    noise: float  # the variance of a rate, divided by that rate


@dataclass(frozen=True)
class _Memory:
    """Counts of routes that fade at each span's rate."""

    sums: np.ndarray  # of routes, by span, layer and expert; those of a token's time add up to about 1
    tokens: np.ndarray  # that each span remembers
    covariance: np.ndarray  # of two spans' sums, over the mean of one token's

    def after(self, routes: np.ndarray, tokens: float, shrinkage: float = 1) -> Self:
        """Return the memory as if these routes had come token by token.

        They have been multiplied by `shrinkage`, and their noise with them.
        """
        kept = _KEPT**tokens
        weights = (1 - kept) / (1 - _KEPT) / tokens
        return type(self)(
            self.sums * _by_span(kept) + routes * _by_span(weights),
            self.tokens * kept + tokens * weights,
            self.covariance * np.outer(kept, kept) + np.outer(weights, weights) * tokens * shrinkage,
        )

    def shortest_alone(self) -> Self:
        """Return a memory in which every span has only what the shortest has."""
        first = [0] * len(HALF_LIVES)
        return type(self)(self.sums[first], self.tokens[first], self.covariance[np.ix_(first, first)])

    def leads(self, even: np.ndarray) -> np.ndarray:
        """Return how far each share is above an even one, by span, and then by layer and expert in one row."""
        return (self.sums / self.sums.sum(2, keepdims=True) - even).reshape(len(HALF_LIVES), -1)


class _SpanWeights:
    """The weight of each span, fitted by least squares in which old evidence fades."""

    def __init__(self, size: int) -> None:
        spans = len(HALF_LIVES)
        self.weights = np.full(spans, 1 / spans)
        # The two sides of the normal equations.
        self._products = np.zeros((spans, spans))
        self._matches = np.zeros(spans)
        # The leads of the latest steps, which the coming routes will be compared with.
        self._open_leads = np.zeros((spans, size), np.float32)
        self._open_products = np.zeros((spans, spans))
        self._latest = np.zeros((2, spans))  # matches and squares of the last few tokens, for each span by itself

    def learn(self, leads: np.ndarray, shares: np.ndarray, tokens: float) -> None:
        """Update the weights from the leads before some routes came, and each expert's share of those routes."""
        still_open = 0.5 ** (tokens / LOOK_AHEAD_HALF_LIFE)
        kept = 0.5 ** (tokens / EVIDENCE_HALF_LIFE)
        # Not with @, which would wake the threads of BLAS on the cores that the experts run on.
        self._open_leads = self._open_leads * still_open + (leads + _TRACE)
        products = np.einsum("ae,be->ab", leads, leads)
        self._open_products = self._open_products * still_open + products
        self._latest = self._latest * still_open + [np.einsum("ae,e->a", leads, shares.ravel()), np.diag(products)]
        self._products = self._products * kept + self._open_products * tokens
        self._matches = self._matches * kept + np.einsum("ae,e->a", self._open_leads, shares.ravel()) * tokens
        if np.diag(self._products).min() > _TRACE:
            self._solve()

    def has_topic_changed(self) -> bool:
        """Return whether the longest span has stopped predicting the routes, while the shortest still does."""
        predicted = self._latest[0] / np.maximum(self._latest[1], _TRACE)
        return bool(predicted[-1] < STALE_SHARE < predicted[0])

    def close(self) -> None:
        """Compare no further routes with the leads so far."""
        self._open_leads[:] = 0
        self._open_products[:] = 0

    def _solve(self) -> None:
        """Solve the normal equations, leaving out any span whose weight would be negative."""
        products = self._products + _RIDGE * np.diag(np.diag(self._products))
        matches = self._matches.copy()
        weights = np.linalg.solve(products, matches)
        while weights.min() < 0:
            worst = weights.argmin()
            products[worst] = products[:, worst] = matches[worst] = 0
            products[worst, worst] = 1
            weights = np.linalg.solve(products, matches)
        self.weights = weights


class Forecast:
    """Observes the routes of a model's layers, and predicts those of the next steps."""

    def __init__(self, experts: Sequence[int], saved: np.ndarray | None = None) -> None:
        """Start from the number of experts in each layer, and any scores of an earlier run, by layer and expert."""
        spans = len(HALF_LIVES)
        exists = np.arange(max(experts)) < np.array(experts)[:, None]
        even = (exists / exists.sum(1, keepdims=True)).astype(np.float32)
        self._even = even
        self._memory = _Memory(np.stack([even * _TRACE] * spans), np.full(spans, _TRACE), np.zeros((spans, spans)))
        if saved is not None and saved.any():
            shares = (saved / np.maximum(saved.sum(1, keepdims=True), _TRACE)).astype(np.float32)
            self._memory = self._memory.after(SAVED_TOKENS * shares, SAVED_TOKENS)
        self._leads = self._memory.leads(even)
        self._span_weights = _SpanWeights(even.size)
        self._top_k = 1
        self._step_size = 1.0  # the tokens in a usual step, of all its requests

    def is_prompt(self, routes: np.ndarray, top_k: int, steps: int) -> bool:
        """Return whether these routes are far more than that many usual steps would bring."""
        return _step_size_of(routes, top_k, steps) > _PROMPT_STEPS * self._step_size

    def observe(self, routes: np.ndarray, top_k: int, steps: int = 1) -> None:
        """Learn from the routes of that many steps, by layer and expert."""
        size = _step_size_of(routes, top_k, steps)
        if not size:
            return
        new = routes.astype(np.float32)
        is_prompt = self.is_prompt(routes, top_k, steps)
        self._top_k = top_k
        # It falls at once and rises slowly, so that no prompt is taken for the usual step.
        self._step_size = min(size, self._step_size * _GROWTH**steps)
        if is_prompt:
            self._span_weights.close()  # a new request says nothing of how the last went on
        else:
            self._span_weights.learn(self._leads, new * (len(new) / new.sum()), steps * self._step_tokens)
        if self._span_weights.has_topic_changed():
            self._memory = self._memory.shortest_alone()
            self._span_weights = _SpanWeights(self._even.size)
        self._memory = self._remembering(self._memory, new, self._even, top_k, steps)
        self._leads = self._memory.leads(self._even)

    def rates(self) -> RouteRates:
        return self._rates_of(self._memory, self._leads, self._even, self._top_k)

    def rates_after_prompt(self, layer: int, routes: np.ndarray, top_k: int) -> RouteRates:
        """Return one layer's rates as they will be once these routes have been observed."""
        even = self._even[layer, None]
        new = np.zeros_like(self._even[layer, None])
        new[0, : len(routes)] = routes
        memory = replace(self._memory, sums=self._memory.sums[:, layer, None])
        memory = self._remembering(memory, new, even, top_k, 1)
        return self._rates_of(memory, memory.leads(even), even, top_k)

    def lasting_routes(self) -> np.ndarray:
        """Return each expert's routes per token, over the longest span."""
        return np.maximum(self._leads[-1].reshape(self._even.shape) + self._even, 0) * self._top_k

    @property
    def _step_tokens(self) -> float:
        """The time that a usual step takes, in tokens of one request."""
        return min(max(self._step_size, 1), MOST_STEP_TOKENS)

    def _remembering(self, memory: _Memory, routes: np.ndarray, even: np.ndarray, top_k: int, steps: int) -> _Memory:
        """Return the memory with these routes added.

        A prompt counts as the first tokens of its answer would, beside those of a batch's other requests.
        """
        total = max(float(routes.sum(1).max()), 1)
        brought = total / top_k / self._step_size  # in steps
        counted = min(brought, max(PROMPT_TOKENS / max(self._step_size, 1), steps))
        tokens = counted * self._step_tokens
        return memory.after(routes * (tokens / total) + even * _TRACE, tokens, counted / brought)

    def _rates_of(self, memory: _Memory, leads: np.ndarray, even: np.ndarray, top_k: int) -> RouteRates:
        weights = self._span_weights.weights
        shares = even + np.einsum("a,ae->e", weights.astype(np.float32), leads).reshape(even.shape)
        noise = (weights / memory.tokens) @ memory.covariance @ (weights / memory.tokens) * self._step_tokens
        return RouteRates(np.maximum(shares, 0) * (self._step_size * top_k), float(noise))


def _step_size_of(routes: np.ndarray, top_k: int, steps: int) -> float:
    """Return the tokens in a step. It goes by the busiest layer, since a running step has not reached them all."""
    return float(routes.sum(1).max()) / top_k / steps


def _by_span(values: np.ndarray) -> np.ndarray:
    """Return one value for each span, shaped to multiply an array by span, layer and expert."""
    return values.astype(np.float32)[:, None, None]
