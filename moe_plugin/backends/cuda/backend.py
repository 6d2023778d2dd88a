"""An NVIDIA GPU as a back end, with its checked kernels, its workspaces, and the rates that decide on streaming."""

import dataclasses
import functools
import os
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import cast

import torch

from moe_plugin.backends import gpu
from moe_plugin.backends.base import Layer, LayerConfig, Options, Split
from moe_plugin.backends.cuda import diagnosis, libraries, pinning, rates, sleep, workspace
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.cuda.layer import REPRODUCIBLE_TOKENS, CudaBuilder, CudaLayer
from moe_plugin.backends.cuda.workspace import Sizes, Workspace
from moe_plugin.backends.kernel_check import CHECK_TOKENS, KernelChoice, WrongResultError
from moe_plugin.core.formats import FORMATS, Codec
from moe_plugin.jit import loading
from moe_plugin.jit.cache import Library
from moe_plugin.util.checks import check_choice
from moe_plugin.util.errors import PluginError
from moe_plugin.util.findings import Finding
from moe_plugin.util.log import log

_TIMED_ROUTES = 64  # to each expert
_LARGE_CHECK_TOKENS = 5 * CHECK_TOKENS  # which take the large tile, and reach into each quarter of it
_KERNEL_VARIABLE = "MOE_PLUGIN_PREFILL_KERNEL"
_REMEDY = "point CUDACXX at another nvcc, and report it with the output of `moe-plugin selftest --device cuda`"


class CudaBackend(CudaDevice):
    title, has_graphs, build_option = "CUDA", True, "--arch"
    planned_bytes, page_table_bytes = staticmethod(workspace.planned_bytes), staticmethod(pinning.page_table_bytes)

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._workspaces: weakref.WeakValueDictionary[object, Workspace] = weakref.WeakValueDictionary()
        self._checked: dict[object, bool] = {}
        self._timings: dict[LayerConfig, tuple[float, float]] = {}

    @staticmethod
    def open(index: int | None = None) -> "CudaBackend":
        """Without an index, it opens torch's current device."""
        if torch.version.hip:  # which calls AMD's GPUs cuda too
            raise PluginError(f"no CUDA device: torch is built for ROCm. {diagnosis.ON_ROCM}")
        if not torch.cuda.is_available():
            cause = (
                "torch sees none. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
                if torch.version.cuda
                else f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
            )
            raise PluginError(f"no CUDA device: {cause}, or keep the experts on the CPU.")
        if index is not None and index >= (count := torch.cuda.device_count()):
            raise PluginError(f"no CUDA device cuda:{index}: torch sees {count}. Use an index below that.")
        opened = _opened(torch.cuda.current_device() if index is None else index)
        libraries.check_architecture(opened.architecture)
        return opened

    @staticmethod
    def libraries_for(targets: Sequence[str], codecs: Sequence[Codec]) -> Sequence[Library]:
        if not (targets or torch.cuda.is_available()):
            raise ValueError("--arch: there is no GPU here to go by, so name one, such as --arch 89 for an RTX 4090")
        names = targets or [CudaBackend.open(index).label for index in range(torch.cuda.device_count())]
        for name in names:
            if not re.fullmatch(r"(sm_?)?[0-9]{1,2}\.?[0-9]", name.lower()):
                raise ValueError(f"--arch: expected a compute capability such as 80, 8.9 or sm_120, got {name!r}")
        return [each for name in names for each in libraries.needed_for(int(re.sub(r"\D", "", name)), codecs)]

    @staticmethod
    def examine() -> Iterator[Finding]:
        yield diagnosis.gpu(CudaBackend.open)
        if not torch.version.hip:
            yield diagnosis.nvcc()

    def prepare(self, config: LayerConfig, split: Split) -> CudaBuilder:
        if self.is_capturing():
            raise PluginError("experts cannot be built while a CUDA graph is being captured. Build them first.")
        loading.load(self.libraries(filter(None, config.codecs)))
        self.runtime.moe_cuda_allow_sleep(config.options.may_sleep)
        is_pipelined = self._may_pipeline(config, split)
        key = Sizes.of(config, split), workspace.way_of(config.options)
        shared = self._workspaces[key] = self._workspaces.get(key) or Workspace(self, *key)
        if split is Split.NONE:
            return CudaBuilder(self, config, split, shared, is_pipelined)
        if config not in self._timings:
            self._timings[config] = _time_copy_and_route(CudaBuilder(self, config, Split.FIXED, shared, is_pipelined))
        copy_seconds, route_seconds = self._timings[config]
        break_even = rates.break_even(copy_seconds, route_seconds)
        return CudaBuilder(self, config, split, shared, is_pipelined, break_even, route_seconds)

    def options_on_host(self, options: Options) -> Options:
        """Leave room for the engine's thread, which spins while it waits for CUDA.

        One of ours that shared its CPU would stall a layer for a time slice. Sharing its core slows both by less,
        which matters only in the short calls of decoding.
        """
        if options.threads:
            return options
        threads = options.cores.threads_beside_a_busy_one
        idle = threads - options.cores.threads_beside_a_busy_core
        return dataclasses.replace(options, threads=threads, idle_while_decoding=idle)

    def pinnable_bytes(self, options: Options) -> int:
        return pinning.pinned.left(pinning.limit_of(options))

    def finish_loading(self) -> None:
        pinning.pinned.leave_head_room()

    def before_step(self) -> None:
        """Raises what has failed in a replayed graph, and wakes the threads for the next."""
        for each in list(self._workspaces.values()):
            self.runtime.moe_cuda_expect_work(each.handle)

    def sleep(self, layers: Sequence[Layer]) -> int:
        return sleep.release(self, cast(Sequence[CudaLayer], layers))

    def wake(self, layers: Sequence[Layer]) -> None:
        sleep.restore(self, cast(Sequence[CudaLayer], layers))

    def _may_pipeline(self, like: LayerConfig, split: Split) -> bool:
        """Checks the kernels, once. The plain one is the last resort, so a failure of its check is an error."""
        wanted = like.options.prefill_kernel or os.environ.get(_KERNEL_VARIABLE) or "auto"
        check_choice(_KERNEL_VARIABLE, wanted, ("auto", "pipelined", "plain"))
        if wanted == "auto" and like.options.precision == "precise" and FORMATS["fp16"].codec in like.codecs:
            wanted = "plain"  # whose TF32 holds an fp16 weight at once, and keeps 22 bits of an input to bf16's 16
        key = KernelChoice.of(like, like.options.precision), like.tier, split is Split.NONE, wanted
        if key not in self._checked:
            try:
                self._check_kernels(like, split, is_pipelined=wanted != "plain")
                self._checked[key] = wanted != "plain"
            except WrongResultError as error:
                if wanted != "auto":
                    raise
                self._check_kernels(like, split, is_pipelined=False)
                self._checked[key] = False
                log.warning("prompts will take the plain kernel, which is slower, since when pipelined, %s", error)
        return self._checked[key]

    def _check_kernels(self, like: LayerConfig, split: Split, is_pipelined: bool) -> None:
        """Checks decode and prefill, and with a share for the CPU also the hand-off and streaming."""

        def prepare(config: LayerConfig, split: Split) -> CudaBuilder:
            sizes = Sizes(config.experts, config.layout.up.columns, config.layout.up.rows, workspace.MAX_TOP_K)
            if split is not Split.NONE:
                sizes = dataclasses.replace(sizes, hand_off_tokens=_LARGE_CHECK_TOKENS, load_bytes=config.expert_bytes)
            own = Workspace(self, sizes, workspace.way_of(config.options))
            return CudaBuilder(self, config, split, own, is_pipelined, break_even_routes=4)

        parts = (REPRODUCIBLE_TOKENS, _LARGE_CHECK_TOKENS) if is_pipelined else (REPRODUCIBLE_TOKENS,)
        gpu.check_kernels(like, split, prepare, parts, _REMEDY)


def _time_copy_and_route(builder: CudaBuilder) -> tuple[float, float]:
    """Times them on blank experts, so that both are known before any weight is read."""
    config = builder.config
    blank = config.allocate(range(count := rates.timed_experts(config.expert_bytes, config.experts)))
    for bank in blank.banks:
        bank.commit()
    layer = builder.build(blank, blank, [])
    assert layer.host
    ids = torch.arange(count, device="cpu").expand(_TIMED_ROUTES, count)
    x = torch.ones(_TIMED_ROUTES, config.layout.up.columns, dtype=torch.float32, device="cpu")
    compute = functools.partial(layer.host, x, ids, x[:, :1].expand_as(ids))
    return layer.copy_seconds(count), rates.least_seconds(compute) / (count * _TIMED_ROUTES)


BACKEND, _opened = CudaBackend, functools.cache(CudaBackend)
