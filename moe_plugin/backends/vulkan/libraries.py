"""What the back end compiles: a runtime, the shaders that every layer uses, and one for each codec."""

import dataclasses
import functools
import os
import shutil
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path

from moe_plugin.core.formats import FORMATS, Codec, Format
from moe_plugin.jit import cache
from moe_plugin.jit.cache import COMMON_FLAGS, SOURCE_ROOT, Library
from moe_plugin.util.checks import listed
from moe_plugin.util.errors import BuildError

SHADERS = SOURCE_ROOT / "vulkan/shaders"
_AHEAD_OF_TIME = "For an image without it, run `moe-plugin build --device vulkan` while building it."


def _sdk(folder: str) -> list[Path]:
    """Return a list with that folder of the Vulkan SDK, or an empty one if VULKAN_SDK is not set."""
    root = os.environ.get("VULKAN_SDK")
    return [Path(root) / folder] if root else []


def _glslc() -> str | None:
    return shutil.which("glslc", path=os.pathsep.join(map(str, [*_sdk("bin"), *os.get_exec_path()])))


@functools.cache
def _version(program: str) -> str | None:
    try:
        return subprocess.run([program, "--version"], capture_output=True, text=True, check=True, timeout=60).stdout
    except (OSError, subprocess.SubprocessError):
        return None


@dataclasses.dataclass(frozen=True)
class VulkanRuntime(Library):
    """The C++ runtime, which needs Vulkan's headers but does not link to its loader."""

    def compile(self, folder: Path, own_flags: Sequence[str] = (), link_flags: Sequence[str] = ()) -> Path:
        include_flags = [f"-I{path}" for path in _sdk("include")]
        try:
            return super().compile(folder, [*own_flags, *include_flags], [*link_flags, "-ldl"])
        except BuildError as error:
            if "vulkan_core.h" not in str(error):
                raise
            raise BuildError(
                "Vulkan's headers are missing. Install them (apt-get install libvulkan-dev, or dnf install "
                f"vulkan-headers) or set VULKAN_SDK. {_AHEAD_OF_TIME}"
            ) from error


@dataclasses.dataclass(frozen=True)
class Shader(Library):
    """A shader that is compiled to SPIR-V, which suits every device."""

    suffix = ".spv"

    def inputs(self) -> tuple[str, ...]:
        return (f"vulkan/shaders/{self.sources[0]}",)

    def compiler(self) -> str | None:
        program = _glslc()
        return _version(program) if program else None

    def missing_compiler(self) -> tuple[str, str]:
        return "there is no glslc", f"Install it (apt-get or dnf install glslc) or set VULKAN_SDK. {_AHEAD_OF_TIME}"

    def compile(self, folder: Path, own_flags: Sequence[str] = (), link_flags: Sequence[str] = ()) -> Path:
        output = folder / "shader.spv"
        command = [str(_glslc()), "--target-env=vulkan1.2", "-O", *self.flags, SHADERS / self.sources[0], "-o", output]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
        if result.returncode:
            raise BuildError(f"glslc could not compile {self.name}:\n{result.stderr[:1000]}\nInstall a newer glslc.")
        return output


RUNTIME = VulkanRuntime("vulkan", ("vulkan/runtime/library.cpp",), COMMON_FLAGS)
# The shaders that every layer uses, by name.
STAGES = {name: Shader(f"vulkan_{name}", (f"{name}.comp",), ()) for name in ("receive", "poison", "activate", "sum")}


def has_shader(format: Format) -> bool:
    return (SHADERS / "decoders" / Path(format.codec.header).name).with_suffix(".glsl").exists()


def codec_shader(codec: Codec) -> Shader:
    """Return the shader that multiplies that codec's weights. Raise ValueError if its format has none."""
    format = next(format for format in FORMATS.values() if codec in format.codecs)
    if not has_shader(format):
        others = listed(name for name, other in FORMATS.items() if has_shader(other))
        raise ValueError(f"format {format.name} has no Vulkan shader. Keep these experts on the CPU, or use {others}.")
    flags = [f"-D{codec.struct}"]
    if codec.codebook:  # block.glsl compiles it in if it is too long to pass as an argument
        codebook = codec.codebook()
        words = ",".join(f"{word}u" for word in memoryview(codebook).cast("I"))
        flags += [f"-DCODEBOOK_BYTES={len(codebook)}", f"-DCODEBOOK_WORDS={words}"]
    return Shader(f"vulkan_{codec.struct}", ("multiply.comp",), tuple(flags))


def needed_for(codecs: Iterable[Codec]) -> list[Library]:
    return [RUNTIME, *STAGES.values(), *map(codec_shader, codecs)]


@functools.cache
def code_of(shader: Shader) -> bytes:
    """Return a shader's SPIR-V, which is compiled if the cache lacks it."""
    return cache.provide([shader])[0].read_bytes()
