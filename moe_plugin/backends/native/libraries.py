"""Which libraries there are: one runtime, one for each tier, and one for each codec on each tier.

Only the runtime is linked to torch, and only the others use instructions beyond the baseline, so no such instruction
can run before the CPU has been checked.
"""

from collections.abc import Iterable

import torch

from moe_plugin.core.formats import Codec
from moe_plugin.host.tiers import Tier
from moe_plugin.jit import toolchain
from moe_plugin.jit.cache import COMMON_FLAGS, Library
from moe_plugin.jit.preludes import Prelude


class CpuRuntime(Library):
    """The library with the pool and the torch ops. Loading it tells torch's compiler the shapes of their results."""

    def on_load(self) -> None:
        torch.library.register_fake("moe_plugin::experts", lambda x, *_: x.new_empty(x.shape))
        torch.library.register_fake("moe_plugin::linear", lambda x, _, outputs: x.new_empty(x.shape[0], outputs))
        torch.library.register_fake(
            "moe_plugin::rows", lambda ids, _, columns: ids.new_empty(ids.shape[0], columns, dtype=torch.float32)
        )


RUNTIME_SOURCES = (
    "cpu/linear/linear.cpp",
    *(f"cpu/experts/{name}.cpp" for name in ("forward", "layer")),
    *(f"cpu/runtime/{name}.cpp" for name in ("pages", "process")),
    *(f"cpu/threads/{name}.cpp" for name in ("pool", "team", "topology")),
)
RUNTIME = CpuRuntime(
    "runtime",
    ("cpu/bindings/torch_op.cpp", "cpu/bindings/c_api.cpp", *RUNTIME_SOURCES),
    (*COMMON_FLAGS, toolchain.TORCH_TARGET_FLAG),
)


def _tier_flags(tier: Tier) -> tuple[str, ...]:
    return (*COMMON_FLAGS, *tier.flags, "-include", f"cpu/isa/{tier.name}.h")


def tier_library(tier: Tier) -> Library:
    return Library(tier.name, ("cpu/tier_library.cpp",), _tier_flags(tier))


def codec_library(tier: Tier, codec: Codec) -> Library:
    flags = (*_tier_flags(tier), "-include", f"formats/{codec.header}", f"-DMOE_CODEC={codec.struct}")
    prelude = Prelude(f"cpu/isa/{tier.name}.h", (*COMMON_FLAGS, *tier.flags))
    return Library(f"{tier.name}_{codec.struct}", ("cpu/codec_library.cpp",), flags, prelude=prelude)


def needed_for(tier: Tier, codecs: Iterable[Codec]) -> list[Library]:
    return [RUNTIME, tier_library(tier), *(codec_library(tier, codec) for codec in codecs)]
