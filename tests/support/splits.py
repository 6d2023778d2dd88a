"""Layers that are split between a GPU and the CPU, and graphs of them."""

import ctypes
import math

import torch

Forward = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)


def split(layer, held, break_even_routes=math.inf, **options):
    """It streams only if told to, and not as the measured rates would have it."""
    experts = layer.experts(device="cuda", device_experts=held, **options)
    experts._layer.break_even_routes = break_even_routes
    return experts


def intercept(layer, before):
    """Has the host thread call `before` ahead of the CPU's share."""
    stock = Forward((native := layer.host.native).forward)
    layer.interception = Forward(lambda *arguments: (before(), stock(*arguments))[1])
    native.forward = ctypes.cast(layer.interception, ctypes.c_void_p).value


def padded_batch(layer, tokens, top_k=2, seed=0):
    """Which rows are padding depends on the seed. The first never is."""
    x, ids, weights = layer.batch(tokens, top_k, seed=seed)
    padding = (torch.arange(tokens) + seed) % 3 == 0
    padding[0] = False
    ids[padding], weights[padding], x[padding] = -1, math.nan, math.nan
    return x, ids, weights


class Graph:
    def __init__(self, gpu, experts, batch):
        self._gpu, self._inputs = gpu, [tensor.to(gpu.device, copy=True) for tensor in batch]
        self.replay = gpu.capture(lambda: setattr(self, "output", experts(*self._inputs)))

    def __call__(self, *batch):
        for tensor, values in zip(self._inputs, batch, strict=True):
            tensor.copy_(values)
        self.replay()
        self._gpu.synchronize()
        return self.output.cpu().clone()
