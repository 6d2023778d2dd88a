"""A CUDA device. This is all that the back end asks of torch.cuda."""

import ctypes
import functools
import gc
from collections.abc import Callable, Iterable, Sequence

import torch

from moe_plugin.cuda import abi, libraries, pinning, preparation
from moe_plugin.device.interface import Device, Prepared, Split, Target
from moe_plugin.errors import PluginError
from moe_plugin.formats import Codec
from moe_plugin.layer_definition import LayerDefinition
from moe_plugin.native import abi as native_abi
from moe_plugin.native import libraries as native
from moe_plugin.native.cache import Library


class Gpu(Device):
    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index, self.device = index, torch.device("cuda", index)
        self.name, self.architecture = properties.name, 10 * properties.major + properties.minor

    @property
    def argument(self) -> str:
        return f"cuda:{self.index}"

    @property
    def label(self) -> str:
        return f"sm_{self.architecture}"

    def copier(self, size: int) -> Callable[[], object]:
        both = torch.zeros(2, size, dtype=torch.uint8, device=self.device)
        return lambda: both[0].copy_(both[1])

    def prepare(self, definition: LayerDefinition, target: Target, split: Split) -> Prepared:
        return preparation.prepare(self, definition, target, split)

    def libraries(self, codecs: Iterable[Codec]) -> Sequence[Library]:
        """The runtime, and then one for each codec."""
        return libraries.needed_for(self.architecture, codecs)

    @functools.cached_property
    def runtime(self) -> ctypes.CDLL:
        opened = native.opened(self.libraries(())[0])
        native_abi.declare(opened, abi.SIGNATURES)
        return opened

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()  # the back end cannot use what torch keeps
        return torch.cuda.mem_get_info(self.device)[0]

    def cost_of_host_experts(self, host_bytes: int) -> int:
        return pinning.page_table_bytes(min(host_bytes, pinning.ledger().left))

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Returns what replays the function's work as a graph."""
        graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
        gc.disable()  # destroying an older graph would ruin this one
        try:
            with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=torch.cuda.Stream(self.device)):
                function()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay


_opened = functools.cache(Gpu)


def open_gpu(index: int | None = None) -> Gpu:
    """By default, torch's current device."""
    if not torch.cuda.is_available() or torch.version.hip:
        cause = (
            "torch sees none. Check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
            if torch.version.cuda
            else f"torch {torch.__version__} was built without CUDA. Install a CUDA build"
        )
        raise PluginError(f"no CUDA device: {cause}, or keep the experts on the CPU.")
    if index is not None and index >= (count := torch.cuda.device_count()):
        raise PluginError(f"no CUDA device cuda:{index}: torch sees {count}. Use an index below that.")
    gpu = _opened(torch.cuda.current_device() if index is None else index)
    libraries.check_architecture(gpu.architecture)
    return gpu
