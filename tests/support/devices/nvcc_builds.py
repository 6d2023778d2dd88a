"""Kernels as nvcc compiles them with the product's flags. One build serves both ptxas's checks and the interpreter."""

import dataclasses
import itertools
import os
import zipfile

from moe_plugin.backends.cuda.compiling import toolkit
from moe_plugin.core.formats import FORMATS
from moe_plugin.jit import cache
from support.selection import shares

ARCHITECTURES = (80, 86, 89, 90, 100, 120)
RUNTIME_ARCHITECTURE = 120  # the only one for which the runtime is compiled by default
USUAL_CODECS = shares.one_of_each_kind(0)
_RECODED = [format.recoded_codec for format in FORMATS.values() if format.recoded_codec]
CODECS = list(dict.fromkeys([*USUAL_CODECS, *shares.CODECS, *_RECODED]))
# Starting with the second gives fp8 sm_89, from which on it has an instruction of its own.
_TURNS = dict(zip(CODECS, itertools.islice(itertools.cycle(ARCHITECTURES), 1, None), strict=False))


def architectures_of(codec):
    """Returns the architectures to compile a codec for: the next in turn, or all if ALL_ARCHITECTURES is set."""
    return ARCHITECTURES if "ALL_ARCHITECTURES" in os.environ else (_TURNS[codec],)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NvccBuild(cache.Library):
    """An archive of one source's `kernels.o`, its `kernels.ptx` and the `report.txt` of ptxas.

    The object file holds the PTX beside the machine code, with the lines of source, and uncompressed.
    """

    architecture: int
    named_by_macros: tuple = ()
    products_flags: tuple = toolkit._FLAGS  # here so that a change of them is a change of the cache's key

    suffix = ".zip"

    @classmethod
    def of(cls, library):
        """Returns the build of a CudaLibrary's kernels."""
        return cls(
            f"nvcc_{library.name}",
            (library.kernels,),
            library.kernel_flags,
            architecture=library.compute_capability,
            named_by_macros=(f"formats/{library.codec.header}",) if library.codec else (),
        )

    def inputs(self):
        return (*self.sources, *self.named_by_macros)

    def compiler(self):
        return f"{super().compiler()}, {toolkit.find_toolkit(self.architecture)}"

    def compile(self, folder, own_flags=(), link_flags=()):
        virtual = f"compute_{self.architecture}"
        with_ptx = (f"-gencode=arch={virtual},code={virtual}", "--no-compress", "-lineinfo")
        flags = (*self.flags, *with_ptx, "-Xptxas=-v", "--keep", f"--keep-dir={folder}")
        nvcc = toolkit.find_toolkit(self.architecture)
        report = nvcc.compile(cache.SOURCE_ROOT / self.sources[0], [self.architecture], flags, folder / "kernels.o")
        (ptx,) = folder.glob("*.ptx")
        with zipfile.ZipFile(folder / "build.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            archive.write(folder / "kernels.o", "kernels.o")
            archive.write(ptx, "kernels.ptx")
            archive.writestr("report.txt", report)
        return folder / "build.zip"

    def read(self, name):
        """Returns the bytes of one file in the archive."""
        (path,) = cache.provide([self])
        with zipfile.ZipFile(path) as archive:
            return archive.read(name)
