"""All that the back end asks of torch.cuda, and the runtime library for a device's compute capability."""

import functools
import gc
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from moe_plugin.backends.cuda.compiling import libraries
from moe_plugin.backends.engine_gpu import EngineGpu
from moe_plugin.core.formats import Codec
from moe_plugin.jit import loading
from moe_plugin.jit.cache import Library


class CudaDevice(EngineGpu):
    """The parts of the CUDA back end that deal with the device itself, and not with layers."""

    def __init__(self, index: int) -> None:
        properties = torch.cuda.get_device_properties(index)
        self.index = index
        self.device = torch.device("cuda", index)
        self.argument = f"cuda:{index}"
        self.name = properties.name
        self.compute_capability = 10 * properties.major + properties.minor
        self.label = f"sm_{self.compute_capability}"

    def copier(self, size: int) -> Callable[[], object]:
        both = torch.zeros(2, size, dtype=torch.uint8, device=self.device)
        return lambda: both[0].copy_(both[1])

    def libraries(self, codecs: Iterable[Codec]) -> Sequence[Library]:
        """Return the runtime's library, and then one for each codec."""
        return libraries.needed_for(self.compute_capability, codecs)

    @functools.cached_property
    def runtime(self) -> Any:
        """The functions, structures and constants of csrc/cuda/runtime/c_api.cpp."""
        return loading.api(self.libraries(())[0])

    @functools.cached_property
    def reproducible_tokens(self) -> int:
        """The most tokens in a batch whose outputs do not depend on each other. Such a batch never streams."""
        return self.runtime.constants["reproducible_tokens"]

    def stream(self) -> int:
        """Return the handle of torch's current stream."""
        return torch.cuda.current_stream(self.device).cuda_stream

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def free_bytes(self) -> int:
        torch.cuda.empty_cache()  # the back end cannot use what torch keeps
        return torch.cuda.mem_get_info(self.device)[0]

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.device)

    def capture(self, function: Callable[[], object]) -> Callable[[], None]:
        """Capture the function's work as a graph, and return what replays it."""
        graph = torch.cuda.CUDAGraph()
        was_collecting = gc.isenabled()
        gc.disable()  # destroying an older graph would ruin this one
        try:
            with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=torch.cuda.Stream(self.device)):
                function()
        finally:
            if was_collecting:
                gc.enable()
        return graph.replay
