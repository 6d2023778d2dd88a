"""The CPU as a back end."""

import functools
from collections.abc import Iterable, Sequence

from moe_plugin.backends.base import Backend, LayerConfig, Split
from moe_plugin.backends.cpu.experts import CpuBuilder
from moe_plugin.backends.native import libraries
from moe_plugin.core.formats import Codec
from moe_plugin.host import memory, tiers
from moe_plugin.jit.cache import Library
from moe_plugin.storage.store import native
from moe_plugin.util.checks import check_choice


class CpuBackend(Backend):
    title = "CPU"
    is_gpu = False
    build_option = "--isa"
    argument = "cpu"

    def __init__(self) -> None:
        self.name = tiers.cpu_name()

    @staticmethod
    def open(index: int | None = None) -> "CpuBackend":
        return _opened()

    @staticmethod
    def libraries_for(targets: Sequence[str], codecs: Sequence[Codec]) -> Sequence[Library]:
        buildable = [name for name, tier in tiers.TIERS.items() if tier.builds_here]
        for name in targets:
            check_choice("--isa", name, buildable)
        chosen = [tiers.TIERS[name] for name in targets or buildable]
        kernels = [library for tier in chosen for library in libraries.needed_for(tier, codecs)]
        return [*kernels, native.LIBRARY]

    def libraries(self, codecs: Iterable[Codec]) -> Sequence[Library]:
        return libraries.needed_for(tiers.candidate_tiers()[0], codecs)

    def prepare(self, config: LayerConfig, split: Split = Split.FIXED) -> CpuBuilder:
        """Return a builder. The kernels were checked already, when the config's tier was chosen."""
        return CpuBuilder(self, config, split)

    def free_bytes(self) -> int:
        return memory.available_bytes()


BACKEND = CpuBackend
_opened = functools.cache(CpuBackend)
