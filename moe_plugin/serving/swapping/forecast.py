"""How many routes each expert will get in a step. It is arithmetic on counts, and knows nothing of devices.

Traffic may be steady, drift, jump or be mere noise. So the counts are remembered over three spans, and each span is
given the weight with which it has lately foretold the routes that came, by least squares over all layers and experts.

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
PROMPT_TOKENS = 32.0  # of an answer, that tell as much of the rest as a whole prompt does
SAVED_TOKENS = 16.0  # that the scores of an earlier run are worth
STALE_SHARE = 1 / 3  # of its leads: a span that foretells less than that is of another topic

_KEPT = 0.5 ** (1 / HALF_LIVES)
_GROWTH = 1.25  # of the usual step, from one to the next
_PROMPT_STEPS = 8  # more routes than those of so many steps, all at once, are a prompt's
_TRACE = np.float32(1e-12)  # of a route for each expert, so that no sum is zero or subnormal
_RIDGE = 0.05  # the spans resemble each other, and their weights would swing


class Rates(NamedTuple):
    routes: np.ndarray  # in a step, by layer and expert
    noise: float  # the variance of a rate, divided by that rate


@dataclass(frozen=True)
class _Memory:
    sums: np.ndarray  # of routes, by span, layer and expert; those of a token's time add up to about 1
    tokens: np.ndarray  # that each span remembers
    covariance: np.ndarray  # of two spans' sums, over the mean of one token's

    def after(self, routes: np.ndarray, tokens: float, shrinkage: float = 1) -> Self:
        """As if the routes had come token by token. They were multiplied by `shrinkage`, and their noise with them."""
        kept = _KEPT**tokens
        weights = (1 - kept) / (1 - _KEPT) / tokens
        return type(self)(
            self.sums * _by_span(kept) + routes * _by_span(weights),
            self.tokens * kept + tokens * weights,
            self.covariance * np.outer(kept, kept) + np.outer(weights, weights) * tokens * shrinkage,
        )

    def shortest_alone(self) -> Self:
        first = [0] * len(HALF_LIVES)
        return type(self)(self.sums[first], self.tokens[first], self.covariance[np.ix_(first, first)])

    def leads(self, even: np.ndarray) -> np.ndarray:
        """How far each share is above an even one, by span, and then by layer and expert in one row."""
        return (self.sums / self.sums.sum(2, keepdims=True) - even).reshape(len(HALF_LIVES), -1)


class _Weighing:
    """The least squares, with old evidence fading."""

    def __init__(self, size: int) -> None:
        spans = len(HALF_LIVES)
        self.weights = np.full(spans, 1 / spans)
        self._products, self._matches = np.zeros((spans, spans)), np.zeros(spans)  # the normal equations
        # The leads of the latest steps, which the coming routes will be held against.
        self._open_leads, self._open_products = np.zeros((spans, size), np.float32), np.zeros((spans, spans))
        self._latest = np.zeros((2, spans))  # matches and squares of the last few tokens, for each span by itself

    def learn(self, leads: np.ndarray, shares: np.ndarray, tokens: float) -> None:
        """Takes the leads from before some routes came, and each expert's share of those."""
        still_open, kept = 0.5 ** (tokens / LOOK_AHEAD_HALF_LIFE), 0.5 ** (tokens / EVIDENCE_HALF_LIFE)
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
        """Whether the longest span has stopped foretelling the routes, while the shortest does."""
        foretold = self._latest[0] / np.maximum(self._latest[1], _TRACE)
        return bool(foretold[-1] < STALE_SHARE < foretold[0])

    def close(self) -> None:
        self._open_leads[:], self._open_products[:] = 0, 0

    def _solve(self) -> None:
        """A span whose weight would be negative is left out."""
        products, matches = self._products + _RIDGE * np.diag(np.diag(self._products)), self._matches.copy()
        while (weights := np.linalg.solve(products, matches)).min() < 0:
            worst = weights.argmin()
            products[worst] = products[:, worst] = matches[worst] = 0
            products[worst, worst] = 1
        self.weights = weights


class Forecast:
    def __init__(self, experts: Sequence[int], saved: np.ndarray | None = None) -> None:
        """Takes the number of experts in each layer, and any scores of an earlier run, by layer and expert."""
        spans, exists = len(HALF_LIVES), np.arange(max(experts)) < np.array(experts)[:, None]
        self._even = even = (exists / exists.sum(1, keepdims=True)).astype(np.float32)
        self._memory = _Memory(np.stack([even * _TRACE] * spans), np.full(spans, _TRACE), np.zeros((spans, spans)))
        if saved is not None and saved.any():
            shares = (saved / np.maximum(saved.sum(1, keepdims=True), _TRACE)).astype(np.float32)
            self._memory = self._memory.after(SAVED_TOKENS * shares, SAVED_TOKENS)
        self._leads, self._weighing = self._memory.leads(even), _Weighing(even.size)
        self._top_k, self._step_size = 1, 1.0  # the second is the tokens in a usual step, of all its requests

    def is_prompt(self, routes: np.ndarray, top_k: int, steps: int) -> bool:
        return _step_size_of(routes, top_k, steps) > _PROMPT_STEPS * self._step_size

    def observe(self, routes: np.ndarray, top_k: int, steps: int = 1) -> None:
        """Takes the routes of that many steps, by layer and expert."""
        if not (size := _step_size_of(routes, top_k, steps)):
            return
        new, is_prompt = routes.astype(np.float32), self.is_prompt(routes, top_k, steps)
        # It falls at once and rises slowly, so that no prompt is taken for the usual step.
        self._top_k, self._step_size = top_k, min(size, self._step_size * _GROWTH**steps)
        if is_prompt:
            self._weighing.close()  # a new request says nothing of how the last went on
        else:
            self._weighing.learn(self._leads, new * (len(new) / new.sum()), steps * self._step_tokens)
        if self._weighing.has_topic_changed():
            self._memory, self._weighing = self._memory.shortest_alone(), _Weighing(self._even.size)
        self._memory = self._remembering(self._memory, new, self._even, top_k, steps)
        self._leads = self._memory.leads(self._even)

    def rates(self) -> Rates:
        return self._rates_of(self._memory, self._leads, self._even, self._top_k)

    def rates_after_prompt(self, layer: int, routes: np.ndarray, top_k: int) -> Rates:
        """Those of one layer, as they will be once these routes have been observed."""
        even, new = self._even[layer, None], np.zeros_like(self._even[layer, None])
        new[0, : len(routes)] = routes
        own = replace(self._memory, sums=self._memory.sums[:, layer, None])
        own = self._remembering(own, new, even, top_k, 1)
        return self._rates_of(own, own.leads(even), even, top_k)

    def lasting_routes(self) -> np.ndarray:
        """Each expert's routes a token, over the longest span."""
        return np.maximum(self._leads[-1].reshape(self._even.shape) + self._even, 0) * self._top_k

    @property
    def _step_tokens(self) -> float:
        return min(max(self._step_size, 1), MOST_STEP_TOKENS)

    def _remembering(self, memory: _Memory, routes: np.ndarray, even: np.ndarray, top_k: int, steps: int) -> _Memory:
        """A prompt counts as its first tokens of an answer would, beside those of a batch's other requests."""
        total = max(float(routes.sum(1).max()), 1)
        brought = total / top_k / self._step_size  # in steps
        counted = min(brought, max(PROMPT_TOKENS / max(self._step_size, 1), steps))
        tokens = counted * self._step_tokens
        return memory.after(routes * (tokens / total) + even * _TRACE, tokens, counted / brought)

    def _rates_of(self, memory: _Memory, leads: np.ndarray, even: np.ndarray, top_k: int) -> Rates:
        weights = self._weighing.weights
        shares = even + np.einsum("a,ae->e", weights.astype(np.float32), leads).reshape(even.shape)
        noise = (weights / memory.tokens) @ memory.covariance @ (weights / memory.tokens) * self._step_tokens
        return Rates(np.maximum(shares, 0) * (self._step_size * top_k), float(noise))


def _step_size_of(routes: np.ndarray, top_k: int, steps: int) -> float:
    """By the busiest layer, since a step that is still running has not reached them all."""
    return float(routes.sum(1).max()) / top_k / steps


def _by_span(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float32)[:, None, None]
