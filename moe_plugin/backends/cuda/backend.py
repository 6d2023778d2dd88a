"""An NVIDIA GPU as a back end, with its checked kernels, its workspaces, and the rates that decide on streaming."""

import dataclasses
import functools
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import cast

import torch

from moe_plugin.backends.base import Layer, LayerConfig, Options, Split
from moe_plugin.backends.checks.experts import ExpertsChoice
from moe_plugin.backends.cuda import check, diagnosis, modes, pinning, rates, sleep, workspace
from moe_plugin.backends.cuda.compiling import libraries
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.cuda.experts import CudaBuilder, CudaLayer
from moe_plugin.backends.cuda.linear.choice import LinearChooser
from moe_plugin.backends.cuda.workspace import Sizes, Workspace
from moe_plugin.backends.linear import PackedLinear
from moe_plugin.core.formats import Codec
from moe_plugin.core.weight import Weight
from moe_plugin.jit import loading
from moe_plugin.jit.cache import Library
from moe_plugin.util.errors import PluginError
from moe_plugin.util.findings import Finding

_TIMED_ROUTES = 64  # to each expert


class CudaBackend(CudaDevice):
    """One NVIDIA GPU. It has a workspace for each shape of experts, and one scratch that they all share."""

    title = "CUDA"
    build_option = "--arch"
    planned_bytes = staticmethod(workspace.planned_bytes)
    page_table_bytes = staticmethod(pinning.page_table_bytes)

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._workspaces: weakref.WeakValueDictionary[object, Workspace] = weakref.WeakValueDictionary()
        self._checked: dict[object, modes.Mode] = {}
        self._timings: dict[LayerConfig, tuple[float, float]] = {}  # seconds for an expert's copy and for a route
        self._linears = LinearChooser(self)

    @staticmethod
    def open(index: int | None = None) -> "CudaBackend":
        """Return the back end of that GPU, or without an index that of torch's current device."""
        if torch.version.hip:  # which calls AMD's GPUs cuda too
            raise PluginError(f"no CUDA device: torch is built for ROCm. {diagnosis.ON_ROCM}")
        if not torch.cuda.is_available():
            cause = (
                "torch sees none. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
                if torch.version.cuda
                else f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
            )
            raise PluginError(f"no CUDA device: {cause}, or keep the experts on the CPU.")
        if index is not None and index >= torch.cuda.device_count():
            count = torch.cuda.device_count()
            raise PluginError(f"no CUDA device cuda:{index}: torch sees {count}. Use an index below that.")
        opened = _opened(torch.cuda.current_device() if index is None else index)
        libraries.check_compute_capability(opened.compute_capability)
        return opened

    @staticmethod
    def libraries_for(targets: Sequence[str], codecs: Sequence[Codec]) -> Sequence[Library]:
        if not (targets or torch.cuda.is_available()):
            raise ValueError("--arch: there is no GPU here to go by, so name one, such as --arch 89 for an RTX 4090")
        names = targets or [CudaBackend.open(index).label for index in range(torch.cuda.device_count())]
        for name in names:
            if not re.fullmatch(r"(sm_?)?[0-9]{1,2}\.?[0-9]", name.lower()):
                raise ValueError(f"--arch: expected a compute capability such as 80, 8.9 or sm_120, got {name!r}")
        needed: list[Library] = []
        for name in names:
            compute_capability = int(re.sub(r"\D", "", name))
            needed += libraries.needed_for(compute_capability, codecs)
        return needed

    @staticmethod
    def examine() -> Iterator[Finding]:
        yield diagnosis.gpu(CudaBackend.open)
        if not torch.version.hip:
            yield diagnosis.nvcc()

    def prepare(self, config: LayerConfig, split: Split) -> CudaBuilder:
        if self.is_capturing():
            raise PluginError("experts cannot be built while a CUDA graph is being captured. Build them first.")
        codecs = [] if split is Split.HAND_OFF_ONLY else [codec for codec in config.codecs if codec]
        loading.load(self.libraries(codecs))
        self.runtime.moe_cuda_allow_sleep(config.options.may_sleep)
        mode = self._checked_mode(config, split)
        shared = self._workspace_for(Sizes.of(config, split), mode.hand_off_method)
        builder = CudaBuilder(self, config, split, shared, mode.is_pipelined, failed_check=mode.failed_check)
        if split in (Split.NONE, Split.HAND_OFF_ONLY):
            return builder
        if config not in self._timings:
            self._timings[config] = _time_copy_and_route(dataclasses.replace(builder, split=Split.FIXED))
        copy_seconds, route_seconds = self._timings[config]
        break_even = rates.break_even(copy_seconds, route_seconds)
        return dataclasses.replace(builder, break_even_routes=break_even, route_seconds=route_seconds)

    def keeps_packed(self, weights: Sequence[Weight], options: Options, in_ram: bool = False) -> bool:
        return self._linears.keeps_packed(weights, options, in_ram)

    def build_linear(self, weights: Sequence[Weight], options: Options, in_ram: bool = False) -> PackedLinear:
        return self._linears.build(weights, options, in_ram)

    def options_on_host(self, options: Options) -> Options:
        """Return options that leave room for the engine's thread, which spins while it waits for CUDA.

        A worker that shared that thread's CPU would stall a layer for a time slice. Sharing its core slows both by
        less, which matters only in the short calls of decoding.
        """
        if options.threads:
            return options
        threads = options.cores.threads_beside_a_busy_one
        idle = threads - options.cores.threads_beside_a_busy_core
        return dataclasses.replace(options, threads=threads, threads_are_default=True, idle_while_decoding=idle)

    def pinnable_bytes(self, options: Options) -> int:
        return pinning.pinned.left(pinning.limit_of(options))

    def finish_loading(self) -> None:
        pinning.pinned.leave_head_room()

    def before_step(self) -> None:
        """Raise the error of a hand-off that failed in a replayed graph, and wake the host threads for the next."""
        for shared in list(self._workspaces.values()):
            self.runtime.moe_cuda_expect_work(shared.handle)

    def sleep(self, layers: Sequence[Layer]) -> int:
        return sleep.release(self, cast(Sequence[CudaLayer], layers))

    def wake(self, layers: Sequence[Layer]) -> None:
        sleep.restore(self, cast(Sequence[CudaLayer], layers))

    def _workspace_for(self, sizes: Sizes, hand_off_method: str) -> Workspace:
        """Return the workspace for those sizes. A new one shares the scratch of those that are alive."""
        key = (sizes, hand_off_method)
        shared = self._workspaces.get(key)
        if shared is None:
            any_other = next(iter(self._workspaces.values()), None)
            shared = Workspace(self, sizes, hand_off_method, shares_scratch_with=any_other)
            self._workspaces[key] = shared
        return shared

    def _checked_mode(self, like: LayerConfig, split: Split) -> modes.Mode:
        """Return the fastest mode that passes the check at start, which runs once for each kind of layer."""
        split = Split.FIXED if split is Split.ADAPTING else split  # they run the same kernels
        allowed = modes.allowed_modes(like, split)
        key = ExpertsChoice.of(like, like.options), like.tier, split, allowed
        if key not in self._checked:
            self._checked[key] = modes.first_sound_mode(allowed, functools.partial(self._check_kernels, like, split))
        return self._checked[key]

    def _check_kernels(self, like: LayerConfig, split: Split, mode: modes.Mode) -> None:
        check.check_mode(self, like, split, mode)


def _time_copy_and_route(builder: CudaBuilder) -> tuple[float, float]:
    """Return the seconds that it takes to copy an expert to the GPU, and to run a route on the CPU.

    They are timed on blank experts, so that both are known before any weight is read.
    """
    config = builder.config
    count = rates.timed_experts(config.expert_bytes, config.experts)
    blank = config.allocate(range(count))
    for bank in blank.banks:
        bank.commit()
    layer = builder.build(blank, blank, [])
    assert layer.host
    ids = torch.arange(count, device="cpu").expand(_TIMED_ROUTES, count)
    x = torch.ones(_TIMED_ROUTES, config.layout.up.columns, dtype=torch.float32, device="cpu")
    weights = x[:, :1].expand_as(ids)
    compute = functools.partial(layer.host, x, ids, weights)
    copy_seconds = layer.copy_seconds(count)
    route_seconds = rates.least_seconds(compute) / (count * _TIMED_ROUTES)
    return copy_seconds, route_seconds


BACKEND = CudaBackend
_opened = functools.cache(CudaBackend)
