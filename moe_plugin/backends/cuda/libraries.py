"""The libraries for one GPU architecture: a runtime, and one for each codec. None of their sources includes torch."""

import dataclasses
import functools
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from moe_plugin.backends.cuda import toolkit
from moe_plugin.core.formats import Codec
from moe_plugin.jit import toolchain
from moe_plugin.jit.cache import COMMON_FLAGS, SOURCE_ROOT, Library
from moe_plugin.util.errors import BuildError
from moe_plugin.util.log import log

RUNTIME_SOURCES = tuple(
    f"cuda/runtime/{name}.cpp"
    for name in (
        *("c_api", "forward", "layer", "workspace"),
        *("hand_off/doorbell", "hand_off/host_worker", "hand_off/outbox", "hand_off/probe"),
        *("memory/pinned_memory", "memory/resources", "memory/sleep", "streaming/ring"),
    )
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CudaLibrary(Library):
    """nvcc compiles its kernels, and cpp_extension compiles the rest and links."""

    architecture: int
    kernels: str
    codec: Codec | None = dataclasses.field(default=None, repr=False)

    @property
    def definitions(self) -> tuple[str, ...]:
        codec = self.codec
        return (f"-DMOE_CODEC={codec.struct}", f'-DMOE_CODEC_HEADER="formats/{codec.header}"') if codec else ()

    def inputs(self) -> tuple[str, ...]:
        return (*self.sources, self.kernels, *([f"formats/{self.codec.header}"] if self.codec else []))

    @property
    def kernel_flags(self) -> tuple[str, ...]:
        return (f"-I{SOURCE_ROOT}", "-DMOE_DEVICE_CODE", *self.definitions)

    def compiler(self) -> str | None:
        host = super().compiler()
        nvccs = " or ".join(map(str, toolkit.toolkits_to_try(self.architecture)))
        return f"{host}, {nvccs}" if host and nvccs else None

    def missing_compiler(self) -> tuple[str, str]:
        if toolkit.find_toolkit():
            return super().missing_compiler()
        return toolkit.describe_lack(), toolkit.REMEDY

    def compile(self, folder: Path, own_flags: Sequence[str] = (), link_flags: Sequence[str] = ()) -> Path:
        found, kernels = self._compile_kernels(folder)
        compiling = (*own_flags, *found.include_flags)
        linking = (*link_flags, str(kernels), *found.link_flags)
        return super().compile(folder, list(map(shlex.quote, compiling)), list(map(shlex.quote, linking)))

    def _compile_kernels(self, folder: Path) -> tuple[toolkit.Toolkit, Path]:
        """Returns the first toolkit that can compile the kernels, and their object file."""
        kernels = folder / "kernels.o"
        failures: list[str] = []
        for found in toolkit.toolkits_to_try(self.architecture):
            if self.architecture not in found.architectures:
                raise BuildError(
                    f"{found} cannot compile for sm_{self.architecture}. Install a CUDA release that can, and point "
                    f"{toolkit.NVCC_VARIABLE} at its nvcc."
                )
            try:
                found.compile(SOURCE_ROOT / self.kernels, [self.architecture], self.kernel_flags, kernels)
            except BuildError as error:
                toolchain.raise_if_short_of_room(str(error))  # another nvcc would fare no better
                failures.append(str(error))
                continue
            if failures:
                _warn_once(f"using {found}, at {found.nvcc}, since {failures[0]}")
            return found, kernels
        raise BuildError("\n".join(failures))


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def check_architecture(architecture: int) -> None:
    if architecture < toolkit.OLDEST_ARCHITECTURE:
        raise BuildError(
            f"the CUDA kernels need sm_{toolkit.OLDEST_ARCHITECTURE} (Ampere) or later, not sm_{architecture}. "
            "Use a newer GPU, or keep the experts on the CPU."
        )


def runtime_library(architecture: int) -> CudaLibrary:
    check_architecture(architecture)
    return CudaLibrary(
        f"sm_{architecture}",
        RUNTIME_SOURCES,
        COMMON_FLAGS,
        architecture=architecture,
        kernels="cuda/kernels/layer_kernels.cu",
    )


def codec_library(architecture: int, codec: Codec) -> CudaLibrary:
    return CudaLibrary(
        f"sm_{architecture}_{codec.struct}",
        ("cuda/kernels/codec_table.cpp",),
        COMMON_FLAGS,
        architecture=architecture,
        kernels="cuda/kernels/codec_kernels.cu",
        codec=codec,
    )


def needed_for(architecture: int, codecs: Iterable[Codec]) -> list[CudaLibrary]:
    return [runtime_library(architecture), *(codec_library(architecture, codec) for codec in codecs)]
