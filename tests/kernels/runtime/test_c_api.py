"""The ctypes forms that a library's own description gives."""

import ctypes

import pytest

from moe_plugin.backends.native import libraries
from moe_plugin.core.activation import ACTIVATIONS
from moe_plugin.core.formats import STEP_COLUMNS, TILE_ROWS
from moe_plugin.jit import c_api, cache, loading
from moe_plugin.storage.store import budget
from moe_plugin.util.errors import BuildError, PluginError
from support.tools import run

SOURCE = """
#include <stdexcept>
#include "common/c_api.h"
struct Inner { bool flag; double values[2]; };
struct Outer { int16_t small; Inner inner; const char* text; };
enum class Colour { kRed, kGreen };
MOE_TABLE(numbers, {"green", Colour::kGreen}, {"large", size_t{3} << 40}, {"negative", -2});
MOE_STRUCT(Inner, flag, values);
MOE_STRUCT(Outer, FIELDS);
MOE_API(moe_sum, const Outer* outer, float more, double* sum) {
  return moe::error_of([&] {
    if (outer->text) throw std::runtime_error(outer->text);
    *sum = outer->small + outer->inner.flag + outer->inner.values[1] + more;
  });
}
"""


def compile_with(folder, fields="small, inner, text", prefix=""):
    (folder / "api.cpp").write_text(SOURCE.replace("FIELDS", fields).replace("struct Outer", f"struct {prefix} Outer"))
    command = ("g++", *cache.COMMON_FLAGS, "-O0", "-shared", "-fPIC", f"-I{cache.SOURCE_ROOT}", folder / "api.cpp")
    return run(*command, "-o", folder / "api.so", check=False).returncode == 0 and ctypes.CDLL(str(folder / "api.so"))


def test_structures_arguments_results_and_errors_cross(tmp_path):
    api = c_api.bind(compile_with(tmp_path))
    api.moe_sum(api.Outer(-3, (True, (0, 0.5))), 10, total := ctypes.c_double())
    assert total.value == 8.5
    assert api.numbers == {"green": 1, "large": 3 << 40, "negative": -2}
    with pytest.raises(PluginError, match=r"^it failed$"):
        api.moe_sum(api.Outer(text=b"it failed"), 0, total)
    with pytest.raises(AttributeError):
        api.Outer(misspelt=1)


def test_a_field_that_is_left_out_does_not_compile(tmp_path):
    assert not compile_with(tmp_path, "small, inner")


@pytest.mark.parametrize(
    "changes", [{"fields": "inner, small, text"}, {"prefix": "alignas(64)"}], ids=["order", "size"]
)
def test_a_layout_that_ctypes_would_not_match_is_refused(changes, tmp_path):
    with pytest.raises(BuildError, match="lays out Outer"):
        c_api.bind(compile_with(tmp_path, **changes))


def test_what_python_must_know_before_compiling_agrees_with_the_runtime():
    api = loading.api(libraries.RUNTIME)
    assert api.constants["tile_rows"] == TILE_ROWS
    assert api.constants["step_columns"] == STEP_COLUMNS
    assert api.constants["most_bytes_of_rows"] == budget.MOST_BYTES_OF_ROWS
    assert api.activations.keys() == ACTIVATIONS.keys()
