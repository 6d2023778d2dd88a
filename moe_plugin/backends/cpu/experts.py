"""A layer that runs on the CPU, by itself or as the CPU's share of a GPU's layer."""

from collections.abc import Sequence
from ctypes import c_void_p

import torch

from moe_plugin.backends.base import Layer, LayerBuilder
from moe_plugin.backends.native import runtime
from moe_plugin.backends.packing.experts import to_native
from moe_plugin.backends.usage import Usage
from moe_plugin.core.routes import RouteFilter
from moe_plugin.storage.packed import PackedExperts


class CpuBuilder(LayerBuilder):
    """Builds layers for the CPU, which needs no preparing."""

    def build(self, on_host: PackedExperts, to_upload: PackedExperts, device_experts: Sequence[int]) -> "CpuLayer":
        return CpuLayer(self, on_host)


class CpuLayer(Layer):
    """Runs packed experts on the CPU. Its ids are slots. In a whole layer, an expert's slot is its id."""

    def __init__(self, builder: LayerBuilder, packed: PackedExperts) -> None:
        super().__init__(builder, packed, [], is_stored=packed.cache is not None)
        config = self.config
        experts = to_native(packed)
        api = runtime.for_layer(config.options)
        self._api = api
        codecs = tuple(runtime.codec_kernels(config.tier, codec) for codec in config.codecs)
        spec = api.CpuLayerSpec(
            tier=runtime.tier_kernels(config.tier),
            kernels=codecs,
            experts=experts,
            computation=self._computation(api),
            threads=config.options.thread_count,
            idle_while_decoding=config.options.idle_while_decoding,
        )
        self.native = api.HostLayer()  # through which a GPU's runtime calls the layer
        self._work = c_void_p()
        api.moe_create_layer(spec, self.native, self._work)
        runtime.destroy_with(self, api.moe_destroy_layer, self.native.handle, needs=(packed, experts))
        self._handle_tensor = torch.tensor([self.native.handle], device="cpu")
        self._op = torch.ops.moe_plugin.experts.default

    def _forward(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, route_filter: RouteFilter
    ) -> torch.Tensor:
        return self._op(x, route_filter.apply(ids), weights, self._handle_tensor)

    def usage(self) -> Usage:
        done = self._api.WorkDone()
        self._api.moe_read_work(self._work, done)
        return Usage(
            cpu_routes=done.routes,
            inactive_routes=done.inactive_routes,
            cpu_bytes=done.bytes,
            cpu_nanoseconds=done.nanoseconds,
            **self.on_host.disk_usage(),
        )
