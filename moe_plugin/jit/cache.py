"""The cache of compiled libraries.

A library is `<name>-<hash of sources, flags and platform>/<hash of compiler>-<hash of contents>.so`. It is built in a
private folder, under a lock that the system releases when its holder dies, and renamed into place once whole.
"""

import contextlib
import errno
import functools
import hashlib
import itertools
import os
import platform
import re
import resource
import shlex
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from filelock import FileLock, Timeout

from moe_plugin.host.cores import default_threads
from moe_plugin.jit import includes, preludes, toolchain
from moe_plugin.util.errors import BuildError, MachineError
from moe_plugin.util.log import log
from moe_plugin.util.paths import nearest_existing

CACHE_VARIABLE = "MOE_PLUGIN_CACHE_DIR"
_LOCK_SECONDS = 900
# Without contraction, an operation rounds the same way in every kernel that it is inlined into.
COMMON_FLAGS = ("-std=c++20", "-O3", "-ffp-contract=off", "-fvisibility=hidden", "-pthread")

_PACKAGE = Path(__file__).resolve().parents[1]
# Inside the package once installed, beside it in a checkout.
SOURCE_ROOT = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"


@dataclass(frozen=True)
class Library:
    """The sources and flags of one native library. Subclasses build with other compilers."""

    name: str
    sources: tuple[str, ...]  # under SOURCE_ROOT
    flags: tuple[str, ...]
    prelude: preludes.Prelude | None = field(default=None, repr=False)

    suffix: ClassVar[str] = ".so"

    def inputs(self) -> tuple[str, ...]:
        """Return the files that the compiler is given. It finds the others through their includes."""
        return (*self.sources, *(name for flag, name in itertools.pairwise(self.flags) if flag == "-include"))

    def on_load(self) -> None:
        """Do whatever must follow the opening of the library, which happens once in a process."""

    def compiler(self) -> str | None:
        """Return the versions of the tools that build the library, or None if one is missing."""
        return toolchain.compiler_version()

    def missing_compiler(self) -> tuple[str, str]:
        """Return the problem and its remedy, for when `compiler` returns None."""
        return f"no C++ compiler: `{toolchain.compiler_command()}` does not run", toolchain.COMPILER_REMEDY

    def compile(self, folder: Path, own_flags: Sequence[str] = (), link_flags: Sequence[str] = ()) -> Path:
        """Build the library in a folder, with these further flags, and return its file."""
        sources = [SOURCE_ROOT / source for source in self.sources]
        flags = (*self.flags, *own_flags)
        return toolchain.compile_library(f"moe_{self.name}", sources, flags, SOURCE_ROOT, folder, link_flags)


def cache_root() -> Path:
    chosen = os.environ.get(CACHE_VARIABLE)
    try:
        if chosen:
            return Path(chosen).expanduser().absolute()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moe-plugin"
    except RuntimeError:
        raise MachineError(
            f"there is no home folder for the kernel cache. Set {CACHE_VARIABLE} to the full path of a writable folder."
        ) from None


def is_writable() -> bool:
    folder = nearest_existing(cache_root())
    return folder.is_dir() and os.access(folder, os.W_OK)


def require_execution() -> None:
    """Raise if the cache's file system does not allow libraries to be loaded from it."""
    if os.statvfs(nearest_existing(cache_root())).f_flag & os.ST_NOEXEC:
        raise MachineError(
            f"the kernel cache {cache_root()} is on a file system that is mounted noexec. "
            f"Set {CACHE_VARIABLE} to a folder that allows execution."
        )


def lack_of_memory(doing: str) -> MachineError:
    """Return the error for running out of memory, which names the limit to raise."""
    limits = {"ulimit -v": resource.RLIMIT_AS, "ulimit -d": resource.RLIMIT_DATA}
    capped = [name for name, limit in limits.items() if resource.getrlimit(limit)[0] != resource.RLIM_INFINITY]
    limit = f"this process's limit ({', '.join(capped)})" if capped else "the container's limit"
    return MachineError(f"there is too little memory to {doing}. Free some, or raise {limit}.")


def _digest(content: object) -> str:
    return hashlib.sha256(content if isinstance(content, bytes) else repr(content).encode()).hexdigest()[:16]


@functools.cache
def _sources_digest(library: Library) -> str:
    """Return a digest of the library's sources and of every header of ours that they include."""
    searched = (re.fullmatch("(?:-I|-iquote)(.+)", flag) for flag in shlex.split(" ".join(library.flags)))
    folders = [*(Path(match[1]) for match in searched if match), SOURCE_ROOT]
    return _digest(b"\0".join(includes.contents(library.inputs(), folders)))


def _folder(library: Library) -> Path:
    key = (_sources_digest(library), library, platform.machine(), os.confstr("CS_GNU_LIBC_VERSION"))
    return cache_root() / f"{library.name}-{_digest(key)}"


def find(library: Library, compiler: str | None) -> Path | None:
    """Return the library's file in the cache, or None if there is no intact one from that compiler.

    With no compiler, as in an image that was built ahead of time, the work of any compiler will do.
    """
    try:
        prefix = "" if compiler is None else f"{_digest(compiler)}-"
        for path in sorted(_folder(library).glob(f"{prefix}*{library.suffix}")):
            # Loading a damaged library could crash the process.
            if path.stem.endswith(_digest(path.read_bytes())):
                return path
    except OSError:
        pass
    return None


def provide(libraries: Sequence[Library]) -> list[Path]:
    """Return the libraries' files, after compiling those that the cache lacks."""
    return [path for _, alike in itertools.groupby(libraries, type) for path in _provide(list(alike))]


def _provide(libraries: Sequence[Library]) -> list[Path]:
    """Do what `provide` does, for libraries that all have one compiler."""
    compiler = libraries[0].compiler()
    paths = {}
    missing = []
    for library in dict.fromkeys(libraries):
        path = _usable(library, compiler)
        if path:
            paths[library] = path
        else:
            missing.append(library)
    if missing:
        paths |= _build_all(missing, compiler)
    return [paths[library] for library in libraries]


def _build_all(libraries: Sequence[Library], compiler: str | None) -> dict[Library, Path]:
    """Compile the libraries in parallel, and return their files."""
    names = libraries[0].name if len(libraries) == 1 else f"{len(libraries)} libraries"
    if compiler is None:
        problem, remedy = libraries[0].missing_compiler()
        raise BuildError(f"{problem}, and {cache_root()} lacks {names}. {remedy}")
    paths: dict[Library, Path] = {}
    with _naming_the_cause():
        cache_root().mkdir(parents=True, exist_ok=True)
        require_execution()
        log.info("compiling %s into %s (first use only)", names, cache_root())
        with toolchain.as_one_program(cache_root()), ThreadPoolExecutor(min(default_threads(), 8)) as executor:
            for batch, flags in _batches(libraries):
                built = executor.map(functools.partial(_build, compiler=compiler, flags=flags), batch)
                paths.update(zip(batch, built, strict=True))
    return paths


def _usable(library: Library, compiler: str | None) -> Path | None:
    """Return the library's cached file. Where nothing can be built, as in a read-only image, any compiler's will do."""
    path = find(library, compiler)
    if path or is_writable():
        return path
    return find(library, None)


@contextlib.contextmanager
def _naming_the_cause() -> Iterator[None]:
    """Turn a lock's timeout or an OSError into a MachineError that gives the cause and the remedy."""
    try:
        yield
    except Timeout as error:
        raise MachineError(
            f"another process has held {error.lock_file} for {_LOCK_SECONDS} s. "
            f"End it, or set {CACHE_VARIABLE} to another folder."
        ) from error
    except OSError as error:
        if error.errno == errno.ENOMEM:
            raise lack_of_memory("compile kernels") from error
        if error.errno == errno.EFBIG:
            raise MachineError("the limit on a file's size is too low to compile kernels. Raise ulimit -f.") from error
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise MachineError(
                f"cannot write the kernel cache {cache_root()} or the compiler's temporary files ({error.strerror}). "
                f"Free some space, or set {CACHE_VARIABLE} and TMPDIR to folders that have room."
            ) from error
        raise MachineError(
            f"cannot write the kernel cache {cache_root()} ({error.strerror}). "
            f"Set {CACHE_VARIABLE} to a writable folder."
        ) from error


def _batches(libraries: Sequence[Library]) -> Iterator[tuple[list[Library], Sequence[str]]]:
    """Yield groups of libraries, each with the flags for its precompiled header.

    Those hold until the next group is asked for.
    """
    counts = Counter(library.prelude for library in libraries)
    shared = [prelude for prelude, count in counts.items() if prelude and count >= preludes.MIN_LIBRARIES]
    yield [library for library in libraries if library.prelude not in shared], ()
    for prelude in shared:
        with preludes.precompiled(prelude, SOURCE_ROOT) as flags:
            yield [library for library in libraries if library.prelude == prelude], flags


def _build(library: Library, compiler: str, flags: Sequence[str]) -> Path:
    """Return the library's file, compiling it unless another process has done so meanwhile."""
    folder = _folder(library)
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock", timeout=_LOCK_SECONDS):
        return find(library, compiler) or _compile_into(folder, library, compiler, flags)


def _compile_into(folder: Path, library: Library, compiler: str, flags: Sequence[str]) -> Path:
    """Compile a library privately, and then rename it into its folder, whose lock the caller holds."""
    for abandoned in folder.glob("building-*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix="building-", dir=folder, ignore_cleanup_errors=True) as private:
        try:
            built = library.compile(Path(private), flags)
        except BuildError as error:  # of nvcc or glslc too
            toolchain.raise_if_short_of_room(str(error))
            raise
        return built.replace(folder / f"{_digest(compiler)}-{_digest(built.read_bytes())}{library.suffix}")
