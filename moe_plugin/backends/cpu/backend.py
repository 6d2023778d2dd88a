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
    title, is_gpu, build_option, argument = "CPU", False, "--isa", "cpu"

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
        kernels = (each for name in targets or buildable for each in libraries.needed_for(tiers.TIERS[name], codecs))
        return [*kernels, native.LIBRARY]

    def libraries(self, codecs: Iterable[Codec]) -> Sequence[Library]:
        return libraries.needed_for(tiers.candidate_tiers()[0], codecs)

    def prepare(self, config: LayerConfig, split: Split = Split.FIXED) -> CpuBuilder:
        """Its kernels were checked when the config's tier was chosen."""
        return CpuBuilder(self, config, split)

    def free_bytes(self) -> int:
        return memory.available_bytes()


BACKEND, _opened = CpuBackend, functools.cache(CpuBackend)
