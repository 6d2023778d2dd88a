"""All that the back end asks of torch.cuda, and the runtime library for a device's architecture."""

import functools
import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from moe_plugin.backends.base import Backend
from moe_plugin.backends.cuda import libraries
from moe_plugin.core.formats import Codec
from moe_plugin.jit import loading
from moe_plugin.jit.cache import Library


class CudaDevice(Backend):
    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index, self.device, self.argument = index, torch.device("cuda", index), f"cuda:{index}"
        self.name, self.architecture = properties.name, 10 * properties.major + properties.minor
        self.label = f"sm_{self.architecture}"

    def copier(self, size: int) -> Callable[[], object]:
        both = torch.zeros(2, size, dtype=torch.uint8, device=self.device)
        return lambda: both[0].copy_(both[1])

    def libraries(self, codecs: Iterable[Codec]) -> Sequence[Library]:
        """The runtime, and then one for each codec."""
        return libraries.needed_for(self.architecture, codecs)

    @functools.cached_property
    def runtime(self) -> Any:
        return loading.api(self.libraries(())[0])

    def stream(self) -> int:
        return torch.cuda.current_stream(self.device).cuda_stream

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()  # the back end cannot use what torch keeps
        return torch.cuda.mem_get_info(self.device)[0]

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
