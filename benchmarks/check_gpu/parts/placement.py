"""The server's mover on a graph of hybrid layers: made-up routes that change topic, and then a prompt."""

import dataclasses
import statistics
import time
from collections.abc import Iterator
from typing import cast

import numpy as np
import torch

from check_gpu import workloads
from check_gpu.findings import Figure, Finding, Problem
from check_gpu.sizes import Sizes
from moe_plugin.backends.base import Options, Split
from moe_plugin.backends.building import pack_and_build
from moe_plugin.backends.cpu.selection import configure
from moe_plugin.backends.cuda.backend import CudaBackend
from moe_plugin.backends.cuda.experts import CudaLayer
from moe_plugin.backends.usage import Usage
from moe_plugin.serving.swapping.mover import Mover
from replay import traffic
from replay.machine import Machine, replay

STEP_TOKENS = (1, 4)
_BURST_TOKENS, _ANSWER_TOKENS = 12, 8
_EVERY_EXPERT = 1e-6  # routes at which one breaks even


@dataclasses.dataclass(frozen=True)
class _Stretch:
    """Some steps."""

    usage: Usage
    seconds: float  # the median, of a whole step
    movers_seconds: list[float]
    last_layer: list[torch.Tensor]  # its outputs, and the inputs, ids and weights that gave them

    @property
    def hit_rate(self) -> float:
        return 100 * self.usage.gpu_routes / self.usage.routes


def run(gpu: CudaBackend, sizes: Sizes) -> Iterator[Finding]:
    server = _Server(gpu, sizes)
    yield Figure("layers, with a quarter of their experts on the GPU", len(server.layers))
    for step_tokens in STEP_TOKENS:
        yield from server.change_topic(step_tokens)
    yield from server.take_prompt()


class _Server:
    def __init__(self, gpu: CudaBackend, sizes: Sizes) -> None:
        self._gpu, self._sizes, self._definition = gpu, sizes, workloads.int4_layer(sizes.shape)
        builder = gpu.prepare(configure(self._definition, Options(batch_tokens=sizes.prompt_tokens)), Split.ADAPTING)
        self._held, self._generator = sizes.shape.experts // 4, np.random.default_rng(0)
        built = [pack_and_build(builder, self._definition, range(self._held)) for _ in range(sizes.adapting_layers)]
        self.layers = cast(list[CudaLayer], built)
        self._attend, self._mover = workloads.attention(gpu, sizes, sizes.attention_us), Mover(self.layers)

    def _topic(self, tokens: int) -> np.ndarray:
        shape = self._sizes.shape
        return traffic.topic(self._generator, (tokens, len(self.layers), shape.top_k), shape.experts)

    def _batch(self, routes: np.ndarray) -> list[torch.Tensor]:
        """Inputs, ids by token and layer, and weights."""
        tokens, _, top_k = routes.shape
        x = torch.randn(tokens, self._sizes.shape.width).bfloat16()
        return [each.to(self._gpu.device) for each in (x, torch.from_numpy(routes).int(), torch.rand(tokens, top_k))]

    def _step(self) -> None:
        (x, ids, weights), self._outputs = self._inputs, []
        for index, layer in enumerate(self.layers):
            self._attend()
            self._outputs.append(layer(x, ids[:, index], weights))

    def _capture(self, tokens: int) -> None:
        self._gpu.synchronize()
        self._mover.pause()
        self._inputs = self._batch(self._topic(tokens))
        self._step()
        self._gpu.synchronize()
        self._replay = self._gpu.capture(self._step)

    def _usage(self) -> Usage:
        return sum((layer.usage() for layer in self.layers), Usage(swaps=self._mover.swaps))

    def _serve(self, routes: np.ndarray, moves: bool = True) -> _Stretch:
        before, whole, movers, outputs = self._usage(), [], [], []
        x, ids, weights = batch = self._batch(routes)
        for parts in zip(*(each.split(len(self._inputs[0])) for each in batch), strict=True):
            for tensor, part in zip(self._inputs, parts, strict=True):
                tensor.copy_(part)
            start = time.perf_counter()
            self._gpu.before_step()
            if moves:
                self._mover.step()
            movers.append(time.perf_counter() - start)
            self._replay()
            outputs.append(self._outputs[-1].to("cpu", copy=True))  # which waits for the step, and not for the uploads
            whole.append(time.perf_counter() - start)
        last_layer = [torch.cat(outputs), x, ids[:, -1], weights]
        return _Stretch(self._usage() - before, statistics.median(whole), movers, last_layer)

    def _errors(self, name: str, *last_layer: torch.Tensor) -> list[Problem]:
        failed = [Problem(f"{name}: an upload failed, and the log says why")] * bool(self._mover.failures)
        return failed + workloads.errors(name, self._definition, *last_layer)

    def change_topic(self, step_tokens: int) -> Iterator[Finding]:
        name, span = f"{step_tokens} a step", self._sizes.recovery_tokens
        self._capture(step_tokens)
        old, new = self._topic(4 * span), self._topic(4 * span)
        self._serve(old)
        self._mover.pause()
        fixed = self._serve(new[:span], moves=False)
        burst = self._serve(new[:_BURST_TOKENS])
        yield from self._errors(name, *burst.last_layer)
        self._serve(new[_BURST_TOKENS:span])
        recovered, settled = self._serve(new[span : 2 * span]), self._serve(new[2 * span :])
        self._mover.pause()
        still = self._serve(new[2 * span :], moves=False)

        machine, experts = Machine(self.layers[0].expert_bytes), self._sizes.shape.experts
        modelled = replay(np.concatenate([old, new]), experts, self._held, machine, step_tokens).hits[-2 * span :]
        yield Figure(f"{name}, routes on the GPU once settled", settled.hit_rate, "%")
        yield _share(f"{name}, of those in the replay", settled.hit_rate, 100 * modelled.mean() / new[0].size, 95)
        yield _share(f"{name}, of those, {span} tokens after a change", recovered.hit_rate, settled.hit_rate, 90)
        yield Figure(f"{name}, uploads", 100 * settled.usage.swaps / settled.usage.routes, "% of routes", at_most=6)
        yield Figure(f"{name}, uploads in the burst", burst.usage.swaps / len(burst.movers_seconds), "a step")
        busy, quiet = (each.usage.cpu_bytes_per_second for each in (burst, fixed))
        yield _share(f"{name}, the CPU's rate in the burst, of that with no uploads", busy, quiet, 90)
        yield Figure(
            f"{name}, a step in the burst, over one that moves nothing", burst.seconds / fixed.seconds, "times", 1
        )
        yield Figure(
            f"{name}, a settled step, over one that moves nothing", settled.seconds / still.seconds, "times", 1.1
        )
        yield Figure(f"{name}, a step with the last topic's experts", fixed.seconds * 1e3, "ms")
        yield Figure(f"{name}, a settled step", settled.seconds * 1e3, "ms")
        yield Figure(f"{name}, the mover's part of it", statistics.mean(settled.movers_seconds) * 1e3, "ms")
        yield Figure(f"{name}, the mover's longest call in the burst", max(burst.movers_seconds) * 1e3, "ms")

    def take_prompt(self) -> Iterator[Finding]:
        tokens, kept = self._sizes.prompt_tokens, self._mover.kept
        routes = self._topic(tokens + _ANSWER_TOKENS)
        x, ids, weights = self._inputs = self._batch(routes[:tokens])
        for layer in self.layers:
            layer.break_even_routes = _EVERY_EXPERT
        self._mover.step()
        self._step()
        yield from self._errors("a prompt", self._outputs[-1], x, ids[:, -1], weights)
        slots = self._held * len(self.layers)
        yield Figure("a prompt's streamed experts that stay", 100 * (self._mover.kept - kept) / slots, "% of slots")
        self._capture(1)
        answer = self._serve(routes[tokens:])
        yield Figure(f"routes on the GPU in the {_ANSWER_TOKENS} tokens after it", answer.hit_rate, "%")
        yield from self._errors("after a prompt", *answer.last_layer)


def _share(name: str, part: float, whole: float, at_least: float) -> Figure:
    return Figure(name, 100 * part / whole if whole else 0, "%", at_least=at_least)
