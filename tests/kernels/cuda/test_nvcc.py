"""The real toolchain, which needs no GPU."""

import ctypes
import itertools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from moe_plugin.backends.cuda import libraries, toolkit
from moe_plugin.jit import c_api, cache
from moe_plugin.util.errors import BuildError, PluginError
from support import shares
from support.tools import lacking, python

ARCHITECTURES = (80, 86, 89, 90, 100, 120)


@pytest.fixture(scope="module")
def nvcc():
    return toolkit.find_toolkit() or lacking("nvcc")


def test_every_kernel_compiles_without_spills(nvcc, exhaustive, tmp_path):
    """The runtime and a codec of each kind, each for the next architecture in turn.

    --exhaustive takes every codec, and the runtime for every architecture. ALL_ARCHITECTURES takes every product.
    """

    def compile_one(job):
        library, architecture = job
        (folder := tmp_path / f"{library.name}-{architecture}").mkdir()
        flags = (*library.kernel_flags, "-Xptxas=-v", "-Werror=all-warnings", "--keep", f"--keep-dir={folder}")
        report = nvcc.compile(cache.SOURCE_ROOT / library.kernels, [architecture], flags, folder / "kernels.o")
        return report, next(folder.glob("*.ptx")).read_text()

    runtime, *codecs = libraries.needed_for(80, shares.CODECS)
    if "ALL_ARCHITECTURES" in os.environ:
        jobs = list(itertools.product([runtime, *codecs], ARCHITECTURES))
    elif exhaustive:
        jobs = [*itertools.product([runtime], ARCHITECTURES), *zip(codecs, itertools.cycle(ARCHITECTURES))]
    else:
        jobs = list(zip(libraries.needed_for(80, shares.one_of_each_kind(0)), itertools.cycle(ARCHITECTURES)))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as executor:
        for (library, architecture), (report, ptx) in zip(jobs, executor.map(compile_one, jobs), strict=True):
            kernels, name = 4 if library.definitions else 5, f"{library.name} for sm_{architecture}"
            assert re.findall(r"entry function .* for 'sm_(\d+)'", report) == [str(architecture)] * kernels
            assert f".target sm_{architecture}\n" in ptx, name
            assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", report)) == {"0"}, name
            assert not re.search(r"\b(atom|red)\.\S*f(16|32|64)", ptx), name
            if library.definitions:
                assert re.search(r"mma\.sync\.aligned\.m16n8k(8|16|32)", ptx), name
                assert all(word in ptx for word in ("cp.async.cg", "cp.async.wait_group", "ldmatrix")), name
                assert re.search(r"ld\.global(\.nc)?\.(v4\.|v2\.[bu]64)", ptx), name


def test_build_needs_only_nvcc_and_what_it_builds_loads(nvcc):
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


def test_no_nvcc(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDACXX", "/no/such/nvcc")
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))
    with pytest.raises(BuildError, match=r"no nvcc of CUDA 12 or later.* lacks sm_80. Install CUDA .*CUDACXX"):
        cache.provide([libraries.runtime_library(80)])


@pytest.mark.parametrize(
    ("architecture", "message"),
    [(75, r"need sm_80 .* not sm_75. Use a newer GPU"), (999, "cannot compile for sm_999. Install a CUDA release")],
)
def test_an_unsupported_architecture(architecture, message, nvcc):
    with pytest.raises(BuildError, match=message):
        cache.provide([libraries.runtime_library(architecture)])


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
        (script := tmp_path / folder / "bin/nvcc").parent.mkdir(parents=True)
        script.write_text(f"#!/bin/sh\necho 'release, V{version}'; echo {codes}\n")
        script.chmod(0o755)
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
