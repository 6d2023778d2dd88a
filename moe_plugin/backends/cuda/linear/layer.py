"""A linear layer whose packed weights a CUDA device reads, from its own memory or from pinned RAM."""

import ctypes
import functools
import math
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from typing import Any

import torch

from moe_plugin.backends.base import Layer, Options
from moe_plugin.backends.cuda import lifetime
from moe_plugin.backends.cuda.device import CudaDevice
from moe_plugin.backends.cuda.linear.sections import LinearLayout, Section
from moe_plugin.backends.gpu.linear import GpuLinear
from moe_plugin.backends.packing.matrix import layout_fields
from moe_plugin.core.formats import STEP_COLUMNS
from moe_plugin.core.weight import Weight
from moe_plugin.host.tiers import Tier
from moe_plugin.jit import loading
from moe_plugin.jit.c_api import array, matrix
from moe_plugin.util.rounding import round_up

SLAB_BYTES = 32 << 20
_SLAB_ROWS = 128  # a slab has a multiple of these, which suits the tiles of torch's matmul


class CudaLinear(GpuLinear):
    """A layer whose calls go to torch's current stream. It keeps no scratch, so several streams may call it at once.

    Batches of up to `most_tokens` take our kernels. For larger ones, torch multiplies slabs that our kernel decodes.
    """

    packed: torch.Tensor | None  # None if the bytes are in RAM

    def __init__(
        self,
        gpu: CudaDevice,
        weights: Sequence[Weight],
        tier: Tier,
        options: Options,
        most_tokens: int,
        in_ram: bool = False,
    ) -> None:
        layout = LinearLayout(gpu, weights, tier)
        super().__init__(layout.inputs, layout.outputs, gpu.device)
        self.most_tokens = most_tokens
        self.nbytes = layout.nbytes
        formats = dict.fromkeys(weight._format.name for weight in weights)
        self.kernel = f"{'+'.join(formats)}/{gpu.label}{'' if most_tokens or in_ram else '+torch'}/{options.precision}"
        self._gpu = gpu
        self._layout = layout
        self._poisons = options.poison or Layer.always_poisons
        self._padded_inputs = round_up(self.inputs, STEP_COLUMNS)

        loading.load(gpu.libraries(section.encoding.codec for section in layout.sections))  # all at once
        runtime = gpu.runtime
        sections = [self._native_section(section) for section in layout.sections]
        self._spec = runtime.CudaLinearSpec(
            sections=array(runtime.SectionSpec, sections),
            section_count=len(sections),
            device=gpu.index,
            outputs=self.outputs,
            precise=options.precision == "precise",
        )
        row_bytes = c_int64()
        runtime.moe_cuda_linear_scratch(self._spec, row_bytes)
        self._scratch_row_bytes = row_bytes.value

        self._mapped_address = 0
        target = self._pin() if in_ram else torch.empty(self.nbytes, dtype=torch.uint8, device=self.device)
        layout.pack(weights, options, target)
        self.register_buffer("packed", None if in_ram else target, persistent=False)

    def _native_section(self, section: Section) -> Any:
        _, library = self._gpu.libraries([section.encoding.codec])
        return self._gpu.runtime.SectionSpec(
            kernels=loading.kernel_table(library),
            layout=layout_fields(section.encoding, self.outputs, self.inputs),
            tile_bytes=section.tile_bytes,
            tiles_offset=section.tiles_offset,
            places_offset=section.places_offset,
            codebook_offset=section.codebook_offset,
            places_on_host=section.places.ctypes.data,
            tiles=len(section.places),
        )

    def _pin(self) -> torch.Tensor:
        """Return pinned RAM that kernels can read. torch's own would be rounded up to a power of two."""
        gpu = self._gpu
        memory = c_void_p()
        for_host = c_void_p()
        for_device = c_void_p()
        gpu.runtime.moe_cuda_map_memory(gpu.index, self.nbytes, memory, for_host, for_device)
        lifetime.free_with(self, gpu, functools.partial(gpu.runtime.moe_cuda_unmap_memory, gpu.index, memory))
        assert for_host.value and for_device.value
        self._mapped_address = for_device.value
        return torch.frombuffer((ctypes.c_uint8 * self.nbytes).from_address(for_host.value), dtype=torch.uint8)

    def _address(self) -> int:
        packed = self.packed
        if packed is None:
            return self._mapped_address
        if packed.device != self.device:
            raise ValueError(f"this linear layer was built for {self.device}, and cannot be moved to {packed.device}")
        return packed.data_ptr()

    def _empty(self, rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
        tensor = torch.empty(rows, columns, dtype=dtype, device=self.device)
        return tensor.fill_(math.nan if dtype.is_floating_point else 255) if self._poisons else tensor

    def multiply(self, x: torch.Tensor) -> torch.Tensor:
        tokens = x.shape[0]
        out = self._empty(tokens, self.outputs, x.dtype)
        if tokens > self.most_tokens:
            self._multiply_slabs(x, out)
        elif tokens:
            runtime = self._gpu.runtime
            encoded_rows = round_up(tokens, runtime.constants["encoded_row_multiple"])
            scratch = self._empty(encoded_rows, self._scratch_row_bytes, torch.uint8)
            address = self._address()
            bias_offset = self._layout.bias_offset
            bias = None if bias_offset is None else address + bias_offset
            inputs = matrix(runtime, x)
            stream = self._gpu.stream()
            runtime.moe_cuda_linear(
                self._spec, address, bias, inputs, tokens, scratch.data_ptr(), out.data_ptr(), stream
            )
        return out

    def _multiply_slabs(self, x: torch.Tensor, out: torch.Tensor) -> None:
        """Decode the weights a slab of rows at a time, and have torch multiply each into its columns of `out`."""
        row_bytes = self._padded_inputs * x.element_size()
        height = min(max(SLAB_BYTES // row_bytes // _SLAB_ROWS, 1) * _SLAB_ROWS, self.outputs)
        slab = self._empty(height, self._padded_inputs, x.dtype)
        address = self._address()
        slab_type = self._gpu.runtime.dtypes[x.dtype]
        stream = self._gpu.stream()
        bias = None
        if self._layout.bias_offset is not None:
            assert self.packed is not None, "a layer in RAM is an embedding"
            bias = self.packed[self._layout.bias_offset :].view(torch.float32).to(x.dtype)
        x = x.detach()
        for first in range(0, self.outputs, height):
            count = min(height, self.outputs - first)
            self._gpu.runtime.moe_cuda_decode_slab(
                self._spec, address, first, count, slab.data_ptr(), slab_type, stream
            )
            weights = slab[:count, : self.inputs].T
            if bias is None:
                torch.mm(x, weights, out=out[:, first : first + count])
            else:
                torch.addmm(bias[first : first + count], x, weights, out=out[:, first : first + count])

    def look_up(self, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return the rows. An id that names none gets NaN, since an error would have to wait for the GPU."""
        count = ids.shape[0]
        out = self._empty(count, self._padded_inputs, dtype)
        if count:
            runtime = self._gpu.runtime
            native_ids = matrix(runtime, ids)
            out_type = runtime.dtypes[dtype]
            stream = self._gpu.stream()
            runtime.moe_cuda_decode_rows(
                self._spec, self._address(), native_ids, count, out.data_ptr(), out_type, stream
            )
        return out[:, : self.inputs].contiguous()
