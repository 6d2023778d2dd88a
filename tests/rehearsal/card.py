"""The made-up card: what it says of itself, and who holds its memory."""

import functools
import math
from collections import Counter
from types import SimpleNamespace

import torch

from moe_plugin.util.log import format_bytes

# By architecture: a card that has it, its multiprocessors, and the KiB of shared memory that a block may ask for.
MODELS = {
    80: ("A100", 108, 163),
    86: ("GeForce RTX 3090", 82, 99),
    89: ("GeForce RTX 4090", 128, 99),
    90: ("H100", 132, 227),
    100: ("B200", 148, 227),
    120: ("GeForce RTX 5090", 170, 99),
    "gfx1100": ("Radeon RX 7900 XTX", 48, 64),  # for an engine on ROCm
}

CONTEXT, KERNELS = "CUDA context (assumed)", "kernels and handles (assumed)"
DENSE, KV_CACHE, BUFFERS, GRAPHS = "dense weights", "KV cache", "engine's buffers", "graphs"
LORA = "LoRA adapters"
# Only a real driver could tell these. Kernels load as they are first used, which is after the weights.
ASSUMED_BYTES = {CONTEXT: 512 << 20, KERNELS: 512 << 20}
_ROUNDING = 512  # of torch's allocator


def architecture_of(text):
    return int(text) if text.isdigit() else text


class Card:
    """Torch's allocator is modelled as one that never fragments, and keeps what is freed until someone needs it."""

    def __init__(self, architecture, total_bytes=24 << 30):
        name, processors, shared_kib = MODELS[architecture]
        self.architecture, self.is_amd = architecture, isinstance(architecture, str)
        major, minor = divmod(int(architecture[3:-1]) if self.is_amd else architecture, 10)
        self.properties = SimpleNamespace(
            name=f"{'AMD' if self.is_amd else 'NVIDIA'} {name} on paper",
            major=major,
            minor=minor,
            total_memory=total_bytes,
            multi_processor_count=processors,
            shared_memory_per_block=48 << 10,
            shared_memory_per_block_optin=shared_kib << 10,
            shared_memory_per_multiprocessor=(shared_kib + 1) << 10,
            max_threads_per_multi_processor=1536,
            regs_per_multiprocessor=1 << 16,
            L2_cache_size=64 << 20,
            warp_size=32,
            gcnArchName=architecture if self.is_amd else "",
            **dict.fromkeys(("is_integrated", "pci_bus_id", "pci_domain_id", "pci_device_id", "uuid"), 0),
        )
        self.purpose = BUFFERS  # of the tensors that are made from now on
        self.tensors = Counter()  # bytes, by purpose
        self.outside_torch = Counter({CONTEXT: ASSUMED_BYTES[CONTEXT]})
        self.allocated = self.peak = self.reserved = self._most_buffers = 0
        self.torch_limit = math.inf
        self.is_capturing, self._before_capture = False, 0
        self.events = Counter()  # such as graphs captured, for the report
        self.emulator = None  # its controls; the plugin's native code allocates there

    @property
    def total_bytes(self):
        return self.properties.total_memory

    @property
    def free_bytes(self):
        return self._for_torch() - self.reserved

    @property
    def activation_bytes(self):
        """The most that a step has needed beside what lasts."""
        return self._most_buffers - self.tensors[BUFFERS]

    def _for_torch(self):
        return self.total_bytes - self.outside_torch.total() - (self.emulator.device_bytes if self.emulator else 0)

    def allocate(self, size):
        """For a tensor. Returns what gives the bytes back."""
        size, purpose = -(-size // _ROUNDING) * _ROUNDING, self.purpose
        self._require(size, min(self._for_torch(), self.torch_limit))
        self._change(purpose, size)
        if self.is_capturing:
            self._grow_graph_pool(self.allocated - self._before_capture)
        return lambda: self._change(purpose, -size)

    def take(self, purpose, size):
        """From the driver, past torch. A negative size gives back."""
        self._require(size, self._for_torch())
        self.outside_torch[purpose] += size
        self._settle()

    def charge(self, owner, method, purpose):
        """The tensors that this method of the engine's makes are for that purpose."""
        stock = getattr(owner, method)

        @functools.wraps(stock)
        def charged(*args, **kwargs):
            before, self.purpose = self.purpose, purpose
            try:
                return stock(*args, **kwargs)
            finally:
                self.purpose = before

        setattr(owner, method, charged)

    def load_kernels(self):
        self.take(KERNELS, ASSUMED_BYTES[KERNELS] - self.outside_torch[KERNELS])

    def empty_cache(self):
        self.reserved = self.allocated
        self._settle()

    def begin_capture(self):
        self.is_capturing, self._before_capture = True, self.allocated

    def end_capture(self):
        self.is_capturing = False
        self.events["graphs captured"] += 1

    def _grow_graph_pool(self, needed):
        """Graphs share a pool, which keeps the most that any of them needed."""
        if needed > self.outside_torch[GRAPHS]:
            self.take(GRAPHS, needed - self.outside_torch[GRAPHS])

    def _require(self, size, room):
        if size > 0 and self.allocated + size > room:
            raise torch.OutOfMemoryError(
                f"CUDA out of memory: {format_bytes(size)} more is wanted, and the card has "
                f"{format_bytes(max(room - self.allocated, 0))} left"
            )

    def _change(self, purpose, size):
        self.tensors[purpose] += size
        self.allocated += size
        if self.allocated > self.peak:
            self.peak = self.allocated
        if size > 0:
            self._most_buffers = max(self._most_buffers, self.tensors[BUFFERS])
            self._settle()

    def _settle(self):
        room = self._for_torch()
        self.reserved = min(max(self.reserved, self.allocated), room)
        if self.emulator:
            self.emulator.capacity = self.total_bytes - self.outside_torch.total() - self.reserved
