"""The libraries for one compute capability: a runtime, and one for each codec. No source of theirs includes torch."""

import dataclasses
import functools
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from moe_plugin.backends.cuda.compiling import toolkit
from moe_plugin.core.formats import Codec
from moe_plugin.jit import toolchain
from moe_plugin.jit.cache import COMMON_FLAGS, SOURCE_ROOT, Library
from moe_plugin.util.errors import BuildError
from moe_plugin.util.log import log

RUNTIME_SOURCES = (
    "cuda/runtime/c_api.cpp",
    "cuda/runtime/forward.cpp",
    "cuda/runtime/layer.cpp",
    "cuda/runtime/workspace.cpp",
    "cuda/runtime/hand_off/doorbell.cpp",
    "cuda/runtime/hand_off/host_worker.cpp",
    "cuda/runtime/hand_off/outbox.cpp",
    "cuda/runtime/hand_off/probe.cpp",
    "cuda/runtime/memory/pinned_memory.cpp",
    "cuda/runtime/memory/resources.cpp",
    "cuda/runtime/memory/sleep.cpp",
    "cuda/runtime/streaming/ring.cpp",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CudaLibrary(Library):
    """A library with CUDA kernels. nvcc compiles those, and cpp_extension compiles the rest and links."""

    compute_capability: int
    kernels: str  # the source that nvcc compiles
    codec: Codec | None = dataclasses.field(default=None, repr=False)

    @property
    def definitions(self) -> tuple[str, ...]:
        """The macros that tell the kernels' source which codec to compile."""
        if not self.codec:
            return ()
        return (f"-DMOE_CODEC={self.codec.struct}", f'-DMOE_CODEC_HEADER="formats/{self.codec.header}"')

    def inputs(self) -> tuple[str, ...]:
        codec_headers = [f"formats/{self.codec.header}"] if self.codec else []
        return (*self.sources, self.kernels, *codec_headers)

    @property
    def kernel_flags(self) -> tuple[str, ...]:
        return (f"-I{SOURCE_ROOT}", "-DMOE_DEVICE_CODE", *self.definitions)

    def compiler(self) -> str | None:
        host = super().compiler()
        nvccs = " or ".join(map(str, toolkit.toolkits_to_try(self.compute_capability)))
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
        """Return the first toolkit that can compile the kernels, and their object file."""
        kernels = folder / "kernels.o"
        failures: list[str] = []
        for found in toolkit.toolkits_to_try(self.compute_capability):
            if self.compute_capability not in found.compute_capabilities:
                raise BuildError(
                    f"{found} cannot compile for sm_{self.compute_capability}. Install a CUDA release that can, and "
                    f"point {toolkit.NVCC_VARIABLE} at its nvcc."
                )
            try:
                found.compile(SOURCE_ROOT / self.kernels, [self.compute_capability], self.kernel_flags, kernels)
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


def check_compute_capability(compute_capability: int) -> None:
    """Raise BuildError if the GPU is too old for the kernels."""
    if compute_capability < toolkit.OLDEST_COMPUTE_CAPABILITY:
        raise BuildError(
            f"the CUDA kernels need sm_{toolkit.OLDEST_COMPUTE_CAPABILITY} (Ampere) or later, "
            f"not sm_{compute_capability}. Use a newer GPU, or keep the experts on the CPU."
        )


def runtime_library(compute_capability: int) -> CudaLibrary:
    check_compute_capability(compute_capability)
    return CudaLibrary(
        f"sm_{compute_capability}",
        RUNTIME_SOURCES,
        COMMON_FLAGS,
        compute_capability=compute_capability,
        kernels="cuda/kernels/layer_kernels.cu",
    )


def codec_library(compute_capability: int, codec: Codec) -> CudaLibrary:
    return CudaLibrary(
        f"sm_{compute_capability}_{codec.struct}",
        ("cuda/kernels/codec_table.cpp",),
        COMMON_FLAGS,
        compute_capability=compute_capability,
        kernels="cuda/kernels/codec_kernels.cu",
        codec=codec,
    )


def needed_for(compute_capability: int, codecs: Iterable[Codec]) -> list[CudaLibrary]:
    """Return the runtime's library, and then one for each codec."""
    return [runtime_library(compute_capability), *(codec_library(compute_capability, codec) for codec in codecs)]
