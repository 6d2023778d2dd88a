"""Runs a contender in a process of its own, which is stopped between its turns so that it cannot spin in another's."""

import itertools
import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch

from peers.workload import Call, UnsupportedError, Workload

CHECKED_ROWS = 4
_TURN_SECONDS = 0.05
_LONG_SECONDS = 0.2  # below this, three calls are made, so that one hiccup cannot decide a turn


class Layer(Protocol):
    kernel: str

    def bind(self, x: torch.Tensor, weights: torch.Tensor) -> Call: ...


class Contender:
    def __init__(self, name: str, build: Callable[[], Layer], workload: Workload) -> None:
        self.name = name
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, build, workload))
        self._process.start()
        theirs.close()
        self.kernel: str | None = self._ask("kernel")  # None if it does not have the format

    def start(self, tokens: int) -> torch.Tensor:
        """Runs a new batch once, and returns the first rows of its output."""
        return torch.from_numpy(self._ask("start", tokens))

    def take_turn(self) -> float:
        """The median seconds of a call."""
        return self._ask("take_turn")

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _ask(self, *request: object) -> Any:
        assert self._process.pid
        try:
            os.kill(self._process.pid, signal.SIGCONT)
            self._pipe.send(request)
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            self.close()
            raise SystemExit(f"error: {self.name} died with status {self._process.exitcode}") from error
        os.kill(self._process.pid, signal.SIGSTOP)
        return answer


class _Runner:
    def __init__(self, build: Callable[[], Layer], workload: Workload) -> None:
        self._build, self._workload = build, workload

    def kernel(self) -> str | None:
        try:
            self._layer = self._build()
        except UnsupportedError:
            return None
        return self._layer.kernel

    def start(self, tokens: int) -> object:
        x, routes, weights = self._workload.batch(tokens)
        self._waking = self._layer.bind(x[:1], weights[:1])
        self._waking.ids.copy_(routes[0][:1])
        self._call, self._routes = self._layer.bind(x, weights), itertools.cycle(routes)
        self._time_call()
        return self._call.output()[:CHECKED_ROWS].double().numpy()

    def take_turn(self) -> float:
        self._waking.run()  # untimed, as the first call after a stop can be very slow
        seconds = [self._time_call()]
        while sum(seconds) < _TURN_SECONDS or (len(seconds) < 3 and sum(seconds) < _LONG_SECONDS):
            seconds.append(self._time_call())
        return statistics.median(seconds)

    def _time_call(self) -> float:
        self._call.ids.copy_(next(self._routes))
        start = time.perf_counter()
        self._call.run()
        return time.perf_counter() - start


def _serve(pipe: Connection, build: Callable[[], Layer], workload: Workload) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # some peers print a good deal
    runner = _Runner(build, workload)
    while True:
        method, *arguments = pipe.recv()
        pipe.send(getattr(runner, method)(*arguments))
