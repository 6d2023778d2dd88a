"""The check at start of a CUDA device. It runs what a server will: decode, prefill, streaming and a replayed graph."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator

import torch

from moe_plugin.backends.base import LayerConfig, Split
from moe_plugin.backends.building import pack_and_build
from moe_plugin.backends.checks.experts import CHECK_TOKENS, ExpertsChoice, check_for
from moe_plugin.backends.checks.tolerance import FailedCheckError
from moe_plugin.backends.cuda import workspace
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.cuda.experts import CudaBuilder, CudaLayer
from moe_plugin.backends.cuda.modes import Mode
from moe_plugin.backends.gpu.check import check_kernels, experts_for_check
from moe_plugin.backends.packing.experts import describe
from moe_plugin.jit.c_api import array
from moe_plugin.util.errors import BuildError, LostDeviceError, OutOfMemoryError

_LARGE_TOKENS = 5 * CHECK_TOKENS  # which take the large shape of block, and reach into each quarter of it
_BREAK_EVEN_ROUTES = 4  # with which the batches stream some experts, and leave others to the CPU
_REMEDY = "point CUDACXX at another nvcc, and report it with the output of `moe-plugin selftest --device cuda`"


def check_mode(gpu: CudaDevice, like: LayerConfig, split: Split, mode: Mode) -> None:
    """Raise FailedCheckError if such a layer would give a wrong number in that mode, or could not be launched."""
    prepare = functools.partial(_prepare, gpu, mode)
    parts = (gpu.reproducible_tokens, _LARGE_TOKENS) if mode.is_pipelined else (gpu.reproducible_tokens,)
    with failing_on_any_error(gpu, "--moe-prefill-kernel plain"):
        check_kernels(like, split, prepare, parts, _REMEDY)
        _check_graph(gpu, like, split, mode)


@contextlib.contextmanager
def failing_on_any_error(gpu: CudaDevice, safer_setting: str) -> Iterator[None]:
    """Turn an error of a launch into a failed check. If CUDA cannot go on, the error advises that setting."""
    try:
        yield
    except (FailedCheckError, BuildError, OutOfMemoryError):
        raise
    except RuntimeError as error:  # ours or torch's
        _require_usable_context(gpu, error, safer_setting)
        raise FailedCheckError(f"{gpu.name} failed its start-up check: {error}") from error


def _prepare(gpu: CudaDevice, mode: Mode, config: LayerConfig, split: Split) -> CudaBuilder:
    """Return a builder with a small workspace and scratch of its own, so that no failure affects a real layer."""
    sizes = workspace.Sizes(config.experts, config.width, config.layout.up.rows, workspace.MAX_TOP_K)
    if split is not Split.NONE:
        sizes = dataclasses.replace(sizes, hand_off_tokens=_LARGE_TOKENS, load_bytes=config.expert_bytes)
    break_even = math.inf if split is Split.HAND_OFF_ONLY else _BREAK_EVEN_ROUTES
    private = workspace.Workspace(gpu, sizes, mode.hand_off_method)
    return CudaBuilder(gpu, config, split, private, mode.is_pipelined, break_even)


def _check_graph(gpu: CudaDevice, like: LayerConfig, split: Split, mode: Mode) -> None:
    """Replay two layers that share a hand-off. Each call has other tokens, so the answer to another call is wrong.

    Nothing is poisoned but the outputs, since that would put nodes between those that a server's graph has.
    """
    check = check_for(ExpertsChoice.of(like, like.options))
    config = describe(check.definition, like.tier, dataclasses.replace(like.options, poison=False))
    builder = _prepare(gpu, mode, config, split)
    layers = [
        pack_and_build(builder, check.definition, experts_for_check(config.experts, split, first)) for first in (0, 1)
    ]

    calls = []
    inputs = []  # which must outlast the replays
    outputs: list[torch.Tensor] = []
    expected = []
    # A kernel signals the CPU for the smaller batch, and the stream does for the larger.
    for tokens in (3, gpu.reproducible_tokens + 1):
        for layer in layers:
            assert isinstance(layer, CudaLayer)
            batch = check.batch(check.dtypes[0], tokens, first=sum(len(out) for out in outputs))
            x, ids, weights = (tensor.to(gpu.device) for tensor in batch[:3])
            outputs.append(torch.full_like(x, math.nan))
            expected.append(batch.expected)
            inputs.append((x, ids, weights))
            calls.append(layer.native_call(x, ids, weights, outputs[-1]))
    gpu.synchronize()
    gpu.runtime.moe_cuda_replay_twice(array(gpu.runtime.LayerCall, calls), len(calls))
    check.compare(layers[0], torch.cat(outputs).cpu(), torch.cat(expected), "in a replayed graph", _REMEDY)


def _require_usable_context(gpu: CudaDevice, cause: RuntimeError, safer_setting: str) -> None:
    """Raise LostDeviceError if CUDA refuses all further work, the engine's too, as it does after some faults."""
    try:
        gpu.synchronize()
    except RuntimeError:
        raise LostDeviceError(
            f"a kernel faulted in the start-up check, and CUDA cannot go on in this process: {cause} Start again with "
            f"{safer_setting}, or failing that with CUDACXX set to another nvcc, and report it."
        ) from cause
