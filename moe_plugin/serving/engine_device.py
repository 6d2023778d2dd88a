"""What an engine tells the plugin of the device on which it runs the rest of the model."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from moe_plugin.util.budget import Needs

WITHOUT_CUDA_KERNELS = (
    "CUDA graphs are off, the CPU runs every expert, and every MoE layer waits for its copies to and from the CPU, "
    "because %s"
)


@dataclass
class DraftVram:
    """VRAM that a model leaves for the experts of its draft, which is loaded after it, and their format there."""

    size: int = 0
    format: str | None = None  # that 16-bit ones are rounded to, so that they are no larger than the model's


@dataclass(frozen=True)
class EngineDevice:
    """How the engine runs the rest of the model."""

    is_cuda: bool = False
    is_rocm: bool = False  # then a Vulkan device is likely to be its own card
    uses_graphs: bool = False
    max_batch_tokens: int | None = None
    needs: Callable[[], Needs] = dict  # what it will yet allocate on its GPU, once the model is declared
    needs_whole_cache: bool = False  # it does not start with less KV cache than that
    flags_for_room: str = ""  # those to lower, so that it needs less
    draft_layers: Callable[[], int] = int  # that have experts
    ram_needs: Callable[[], Needs] = dict  # what it will yet take of RAM, beside its weights
    takes_free_ram: bool = False  # for its KV cache, so the experts' RAM must be in use by then
    draft_vram: DraftVram = field(default_factory=DraftVram)
    is_batch_invariant: bool = False  # a request's numbers must not depend on its batch
    dtype: torch.dtype | None = None  # of its activations
    turn_off_graphs: Callable[[], None] = lambda: None  # while the model loads; every rank then captures none

    @property
    def is_on_gpu(self) -> bool:
        return self.is_cuda or self.is_rocm
