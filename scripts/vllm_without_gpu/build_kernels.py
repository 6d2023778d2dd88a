"""Compile vLLM's own AVX2 kernels from its source release, which its CUDA wheel leaves out.

Usage: python build_kernels.py UNPACKED_SOURCE OUTPUT_LIBRARY
"""

import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch
from ninja import BIN_DIR, Writer

# What the standalone CPU runner calls, under csrc/cpu. The slowest to compile come first.
# An older release may lack some of them.
UNITS = [
    "cpu_attn",
    "cpu_fused_moe",
    "sgl-kernels/fla",
    "torch_bindings",
    "activation",
    "block_table",
    "cpu_isa",
    "dynamic_4bit_int_moe_cpu",
    "fp8_quant",
    "input_batch",
    "layernorm",
    "mamba_cpu",
    "mla_decode",
    "pos_encoding",
    "sampling_kernels",
    "spec_decode_utils",
    "topk_topp_exact",
    "utils",
]
HEAD_SIZES = [64, 128]  # each one costs about half a minute of compile time


def trim_attention(kernels: Path) -> None:
    spec = importlib.util.spec_from_file_location("dispatch", kernels / "generate_cpu_attn_dispatch.py")
    assert spec is not None and spec.loader is not None
    generator = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(generator)
    vars(generator).update(HEAD_DIMS_32=HEAD_SIZES, HEAD_DIMS_16=[], ISA_FOR_FP8=[])
    generator.main()


def drop_onednn(kernels: Path) -> None:
    """oneDNN is a separate download. Without its ops, vLLM's dense layers use torch's."""
    bindings = kernels / "torch_bindings.cpp"
    before, heading, after = bindings.read_text().partition("// Quantization\n#if ")
    if not heading:
        sys.exit(f"{bindings} has no oneDNN section: this script does not know this vLLM release")
    bindings.write_text(before + heading + after.replace("defined(__AVX2__)", "0", 1))


def write_build_file(source: Path, library: Path) -> None:
    torch_root = Path(torch.__file__).parent
    includes = [
        source / "csrc",
        source / "csrc/cpu",
        torch_root / "include",
        torch_root / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    ]
    defines = [
        "NDEBUG",
        "TORCH_EXTENSION_NAME=_C",
        "VLLM_CPU_EXTENSION",
        "VLLM_NUMA_DISABLED",
        "VLLM_STANDALONE_CPU_MRV2",
    ]
    flags = ["-std=gnu++20 -O2 -w -fPIC -fopenmp -mavx2 -mf16c"]
    flags += [f"-D{name}" for name in defines] + [f"'-I{path}'" for path in includes]
    (source / "torch.h").write_text("#include <torch/all.h>\n#include <torch/library.h>\n")
    with (source / "build.ninja").open("w") as file:
        ninja = Writer(file)
        ninja.variable("cxx", ["g++", *flags])
        ninja.rule("header", "$cxx -x c++-header $in -o $out", description="torch's headers")
        ninja.rule("compile", "$cxx -include torch.h -c $in -o $out", description="$in")
        libraries = f"'-L{torch_root}/lib' -ltorch -ltorch_cpu -lc10"
        ninja.rule("link", f"$cxx -shared $in {libraries} -o $out", description="$out")
        ninja.build("torch.h.gch", "header", "torch.h")
        units = [unit for unit in UNITS if (source / f"csrc/cpu/{unit}.cpp").exists()]
        for unit in units:
            ninja.build(f"{unit}.o", "compile", f"csrc/cpu/{unit}.cpp", implicit="torch.h.gch")
        ninja.build(str(library), "link", [f"{unit}.o" for unit in units])


def main(source: Path, library: Path) -> None:
    trim_attention(source / "csrc/cpu")
    drop_onednn(source / "csrc/cpu")
    write_build_file(source, library)
    subprocess.run([Path(BIN_DIR) / "ninja", "-C", source], check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
