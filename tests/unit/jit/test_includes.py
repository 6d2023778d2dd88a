"""A library's key follows the files that it really includes."""

import pytest

from moe_plugin.backends.cuda.compiling import libraries as cuda
from moe_plugin.backends.native import libraries as cpu
from moe_plugin.backends.vulkan import libraries as vulkan
from moe_plugin.core.formats import FORMATS
from moe_plugin.host.tiers import TIERS
from moe_plugin.jit import cache, includes
from moe_plugin.storage.store import native

INT4 = FORMATS["int4"].codec


def read_by(library):
    contents = set(includes.contents(library.inputs(), [cache.SOURCE_ROOT]))
    files = (path for path in cache.SOURCE_ROOT.rglob("*") if path.is_file())
    return {str(path.relative_to(cache.SOURCE_ROOT)) for path in files if path.read_bytes() in contents}


@pytest.mark.parametrize(
    ("library", "read", "unread"),
    [
        (
            cpu.codec_library(TIERS["avx2"], INT4),
            "formats/int4.h cpu/isa/vectors.h",
            "cpu/threads/pool.cpp formats/fp8.h",
        ),
        (cpu.RUNTIME, "cpu/threads/pool.h common/c_api.h", "formats/int4.h cpu/kernels/matmul.h"),
        (cuda.codec_library(80, INT4), "formats/int4.h cuda/kernels/product/many_tokens.h", "cuda/runtime/layer.cpp"),
        (vulkan.codec_shader(INT4), "vulkan/shaders/decoders/int4.glsl", "vulkan/shaders/sum.comp"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_what_a_library_reads(library, read, unread):
    files = read_by(library)
    assert files >= set(read.split()) and files.isdisjoint(unread.split())


def test_every_source_file_is_in_some_key():
    codecs = [codec for format in FORMATS.values() for codec in (*format.codecs, format.recoded_codec) if codec]
    every = [*(each for tier in TIERS.values() for each in cpu.needed_for(tier, codecs)), *cuda.needed_for(80, codecs)]
    every += [*vulkan.needed_for([INT4]), native.LIBRARY]
    contents = includes.contents({name for each in every for name in each.inputs()}, [cache.SOURCE_ROOT])
    assert [path for path in cache.SOURCE_ROOT.rglob("*.*") if path.read_bytes() not in contents] == []


def test_a_header_in_a_folder_that_a_flag_names_changes_the_key(tmp_path):
    def key(folder, text):
        (header := tmp_path / folder / "immintrin.h").parent.mkdir()
        header.write_text(text)
        flags = (f"-I'{header.parent}'", "-include", "cpu/isa/avx2.h")
        return cache._sources_digest(cache.Library("test", ("cpu/tier_library.cpp",), flags))

    assert key("one folder", "// a") == key("another", "// a") != key("a third", "// b")
