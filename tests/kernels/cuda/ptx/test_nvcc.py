"""The real toolchain, which needs no GPU."""

import ctypes
import json
import re

import pytest
import torch

from moe_plugin.backends.cuda.compiling import libraries, nvcc_failures, toolkit
from moe_plugin.jit import c_api, cache, includes
from moe_plugin.util.errors import BuildError, PluginError
from support.devices.nvcc_builds import (
    ARCHITECTURES,
    CODECS,
    RUNTIME_ARCHITECTURE,
    USUAL_CODECS,
    NvccBuild,
    architectures_of,
)
from support.selection import shares
from support.tools import lacking, python


@pytest.fixture(scope="module")
def nvcc():
    return toolkit.find_toolkit() or lacking("nvcc")


def test_every_kernel_compiles_without_spills(nvcc, exhaustive):
    """The runtime and a codec of each kind, each for the next architecture in turn.

    --exhaustive takes every codec, and the runtime for every architecture. ALL_ARCHITECTURES takes every product.
    """
    wanted = [libraries.runtime_library(number) for number in (ARCHITECTURES if exhaustive else [RUNTIME_ARCHITECTURE])]
    for codec in CODECS if exhaustive else USUAL_CODECS:
        wanted += [libraries.codec_library(number, codec) for number in architectures_of(codec)]
    builds = list(map(NvccBuild.of, wanted))
    cache.provide(builds)
    for library, build in zip(wanted, builds, strict=True):
        report = build.read("report.txt").decode()
        ptx = build.read("kernels.ptx").decode()
        name = library.name
        assert "warning" not in report, name
        targets = re.findall(r"entry function .* for 'sm_(\d+)'", report)
        assert targets == [str(library.compute_capability)] * ptx.count(".entry "), name
        assert f".target sm_{library.compute_capability}\n" in ptx, name
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, name
        assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", ptx), name
        if library.codec:
            assert len(targets) == 7, name
            assert re.search(r"mma\.sync\.aligned\.m16n8k(8|16|32)", ptx), name
            assert all(word in ptx for word in ("cp.async.cg", "cp.async.wait_group", "ldmatrix")), name
            assert re.search(r"ld\.global(\.nc)?\.(v4\.|v2\.[bu]64)", ptx), name


@pytest.mark.exhaustive
def test_build_needs_only_nvcc_and_what_it_builds_loads(nvcc, empty_cache):
    """The cache is its own, since a shared one may also hold what an engine's nvcc has built."""
    command = ("-m", "moe_plugin", "build", "--device", "cuda", "--arch", "8.9", "--arch", "sm_89", "--format", "mxfp4")
    paths = json.loads(python(*command, "--json").stdout)["libraries"]
    assert [path.split("/")[-2].split("-")[0] for path in paths] == ["sm_89", "sm_89_Mxfp4"]
    runtime, codec = map(ctypes.CDLL, paths)
    api = c_api.bind(runtime)
    assert ctypes.c_int.in_dll(codec, "moe_kernels").value == 1  # Encoding::kBytesBy32
    assert not hasattr(runtime, "cudaMalloc")
    assert json.loads(python(*command, "--json", CUDACXX="/no/such/nvcc").stdout)["libraries"] == paths
    if not torch.cuda.is_available():
        with pytest.raises(PluginError, match="CUDA failed while starting"):
            api.moe_cuda_create_workspace(api.WorkspaceSpec(), ctypes.c_void_p(), ctypes.c_bool())


def test_no_nvcc(empty_cache, monkeypatch):
    monkeypatch.setenv("CUDACXX", "/no/such/nvcc")
    with pytest.raises(BuildError, match=r"no nvcc of CUDA 12.2 or later, and .* lacks sm_80. Install CUDA .*CUDACXX"):
        cache.provide([libraries.runtime_library(80)])


@pytest.mark.parametrize(
    ("architecture", "message"),
    [(75, r"need sm_80 .* not sm_75. Use a newer GPU"), (999, "cannot compile for sm_999. Install a CUDA release")],
)
def test_an_unsupported_architecture(architecture, message, nvcc):
    with pytest.raises(BuildError, match=message):
        cache.provide([libraries.runtime_library(architecture)])


def fake_nvcc(root, version, codes="sm_80 sm_89", when_compiling="exit 1"):
    """Writes a script that answers the plugin's questions as an nvcc would, and returns its path."""
    script = root / "bin/nvcc"
    script.parent.mkdir(parents=True)
    script.write_text(
        f"""#!/bin/sh
        case $1 in
        --version) echo 'release, V{version}' ;;
        --list-gpu-code) echo {codes} ;;
        --dryrun) ;;
        *) {when_compiling} ;;
        esac
        """
    )
    script.chmod(0o755)
    return script


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "cache"))


@pytest.fixture
def tiny_library(tmp_path, empty_cache):
    """A library that compiles quickly. Its kernel includes every system header that the real ones do."""
    headers = set()
    for library in libraries.needed_for(89, shares.CODECS):
        for_nvcc = [name for name in library.inputs() if name not in library.sources]
        for text in includes.contents(for_nvcc, [cache.SOURCE_ROOT]):
            headers.update(re.findall(r"#include <.*>", text.decode()))
    assert "#include <cuda_fp16.h>" in headers
    (tmp_path / "tiny.cu").write_text("\n".join([*sorted(headers), "__global__ void nothing() {}"]))
    (tmp_path / "tiny.cpp").touch()
    return libraries.CudaLibrary(
        "tiny", (str(tmp_path / "tiny.cpp"),), (), compute_capability=89, kernels=str(tmp_path / "tiny.cu")
    )


@pytest.fixture
def new_glibc(monkeypatch, tmp_path):
    """Adds to <math.h> the declarations of glibc 2.42 that CUDA 13.0 and 13.1 disagree with."""
    header = tmp_path / "include/bits/math-vector.h"
    header.parent.mkdir(parents=True)
    header.write_text(
        """#include_next <bits/math-vector.h>
        #ifdef __USE_GNU
        extern "C" double rsqrt(double) noexcept(true);
        extern "C" float rsqrtf(float) noexcept(true);
        #endif
        """
    )
    monkeypatch.setenv("CPATH", str(tmp_path / "include"))


def test_nvcc_compiles_against_a_new_glibc(nvcc, tiny_library, new_glibc, monkeypatch, tmp_path):
    source = cache.SOURCE_ROOT / tiny_library.kernels
    nvcc.compile(source, [89], [], tmp_path / "tiny.o")
    if nvcc.version < (13, 2):  # the negative control
        monkeypatch.setattr(toolkit, "_FLAGS", [flag for flag in toolkit._FLAGS if flag != "-U_GNU_SOURCE"])
        with pytest.raises(BuildError, match=r"(?s)rsqrt.*cannot read the system's C or C\+\+ headers"):
            nvcc.compile(source, [89], [], tmp_path / "tiny.o")


@pytest.mark.parametrize("version", ["11.8.89", "12.0.140", "12.1.105"])
def test_an_nvcc_that_is_too_old_is_named_and_not_run(version, empty_cache, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDACXX", str(fake_nvcc(tmp_path, version)))
    with pytest.raises(BuildError, match=rf"no nvcc of CUDA 12.2 or later \({tmp_path}/bin/nvcc is nvcc {version}\)"):
        cache.provide([libraries.runtime_library(80)])


def test_the_next_nvcc_is_tried_when_one_cannot_compile(nvcc, tiny_library, log, monkeypatch, tmp_path):
    version = ".".join(map(str, nvcc.version))
    broken = fake_nvcc(tmp_path / "broken", version, when_compiling="echo 'error: unsupported GNU version!'; exit 1")
    monkeypatch.setattr(toolkit, "_candidates", lambda: [str(broken), nvcc.nvcc])
    (path,) = cache.provide([tiny_library])
    assert re.search(rf"(?s)using {nvcc}, at {nvcc.nvcc}, since .*{broken}.*Point CXX", log.text)
    assert cache.find(tiny_library, tiny_library.compiler()) == path


def test_the_error_names_each_nvcc_that_was_tried(empty_cache, monkeypatch, tmp_path):
    candidates = [
        fake_nvcc(tmp_path / "first", "12.4.1"),
        fake_nvcc(tmp_path / "too new for the driver", "13.0.2"),
        fake_nvcc(tmp_path / "for other GPUs", "12.6.1", codes="sm_90"),
        fake_nvcc(tmp_path / "second", "12.2.0"),
        tmp_path / "second/../first/bin/nvcc",
    ]
    monkeypatch.setattr(toolkit, "_candidates", lambda: map(str, candidates))
    monkeypatch.setattr(toolkit, "driver_release", lambda: (12, 8))
    with pytest.raises(BuildError) as raised:
        cache.provide([libraries.runtime_library(80)])
    assert re.findall(r"nvcc (\S+), at .* could not compile", str(raised.value)) == ["12.4.1", "12.2.0"]


@pytest.mark.parametrize(
    ("printed", "cause"),
    [
        ("host_config.h:143:2: error: #error -- unsupported GNU version! gcc versions later than 12", "Point CXX"),
        ("gcc: No such file or directory\nnvcc fatal   : Failed to preprocess host compiler properties.", "Install g"),
        ("<command-line>: fatal error: cuda_runtime.h: No such file or directory", "is missing"),
        ("sh: 1: /opt/cuda/bin/../nvvm/bin/cicc: not found", "is missing"),
        ("ptxas k.ptx, line 9; fatal   : Unsupported .version 9.2; current version is '9.0'", "different releases"),
        ("/usr/include/c++/15/type_traits(554): error: type name is not allowed", "the system's C or C++ headers"),
        ("csrc/cuda/kernels/product/lanes.h(110): error: calling a __device__ function", "report this error"),
    ],
)
def test_a_failure_is_explained(printed, cause):
    *quoted, remedy = nvcc_failures.explain(printed).splitlines()
    assert quoted == [f"  {printed.splitlines()[-1]}"]
    assert cause in remedy


@pytest.mark.parametrize(
    ("torchs", "driver", "architecture", "root"),
    [
        ("13.0", None, None, "site/nvidia/cu13"),
        ("12.9", None, None, "home"),
        ("11.8", None, None, "home"),
        ("12.8", (13, 0), 89, "home"),
        ("12.8", (13, 0), 120, "site/nvidia/cu12"),  # 12.4 does not know Blackwell
        ("12.8", (13, 0), 110, "site/nvidia/cu13"),
        ("13.0", (12, 8), 120, "site/nvidia/cu12"),  # the driver would refuse 13
        ("13.0", (13, 0), 89, "site/nvidia/cu13"),  # and 13.2 is newer than the driver
    ],
)
def test_the_nvcc_that_suits_is_chosen(torchs, driver, architecture, root, tmp_path, monkeypatch):
    for folder, (version, codes) in {
        "home": ("12.4.1", "sm_89"),
        "path": ("13.2.0" if driver else "11.8.0", "sm_89"),
        "site/nvidia/cu12": ("12.8.1", "sm_89 sm_120"),
        "site/nvidia/cu13": ("13.0.2", "sm_89 sm_110 sm_120"),
    }.items():
        fake_nvcc(tmp_path / folder, version, codes)
    monkeypatch.delenv("CUDACXX", raising=False)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PATH", str(tmp_path / "path/bin"))
    monkeypatch.setattr("sys.path", [str(tmp_path / "site")])
    monkeypatch.setattr(torch.version, "cuda", torchs)
    monkeypatch.setattr(toolkit, "driver_release", lambda: driver)
    assert toolkit.find_toolkit(architecture).root == tmp_path / root


def test_no_cuda_device():
    result = python("-m", "moe_plugin", "selftest", "--device", "cuda", check=False, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1 and re.match(
        "moe-plugin: error: no CUDA device: .* keep the experts on the CPU", result.stderr
    )
