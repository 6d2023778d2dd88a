"""The cache of compiled libraries, under the conditions that break caches."""

import multiprocessing
import os
import shutil
import signal
import time
from types import SimpleNamespace

import pytest

from moe_plugin.backends.cpu import selection
from moe_plugin.backends.native import libraries
from moe_plugin.core.formats import FORMATS
from moe_plugin.host import tiers
from moe_plugin.jit import cache, preludes, toolchain
from moe_plugin.util.errors import BuildError
from support.oracle import random_layer
from support.tools import python, run

LIBRARY = libraries.tier_library(tiers.TIERS["portable"])
USE = """
import torch
from moe_plugin import Experts, Weight
weight = Weight("bf16", torch.eye(8, dtype=torch.bfloat16)[None])
experts = Experts(up=weight, down=weight, activation="relu2")
print(experts(torch.full((1, 8), 3.0), torch.tensor([[0]]), torch.ones(1, 1)).sum())
"""


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path / "kernel cache"))
    return cache.cache_root()


@pytest.fixture
def wrapped_compiler(tmp_path, monkeypatch):
    """Runs a line of shell before each compilation."""

    def install(line):
        script = tmp_path / "g++"
        script.write_text(
            f'#!/bin/sh\ncase " $* " in *" -c "*) {line};; esac\nexec {toolchain.compiler_command()} "$@"\n'
        )
        script.chmod(0o755)
        monkeypatch.setenv("CXX", str(script))

    return install


def start_providing(output):
    """In a session of its own. It is forked, since importing torch again would take longer than the build."""

    def provide():
        os.setsid()
        output.write_text(str(cache.provide([LIBRARY])))

    (process := multiprocessing.get_context("fork").Process(target=provide, daemon=True)).start()
    return process


def test_a_killed_build_leaves_nothing_in_the_way(empty_cache, wrapped_compiler, tmp_path):
    marker = tmp_path / "compiling"
    wrapped_compiler(f"[ -e {marker} ] || {{ echo $$ > {marker}; exec sleep 600; }}")
    victim = start_providing(tmp_path / "paths")
    while not (marker.exists() and marker.read_text()):
        assert victim.is_alive()
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.join()
    try:
        assert list(empty_cache.glob("*/building-*"))
        (path,) = cache.provide([LIBRARY])  # while the dead build's compiler is still running
    finally:
        os.kill(int(marker.read_text()), signal.SIGKILL)
    assert path.exists() and not list(empty_cache.glob("*/building-*"))


def test_four_ranks_at_once_compile_once(empty_cache, wrapped_compiler, tmp_path):
    wrapped_compiler(f"echo x >> {tmp_path}/count")
    ranks = [start_providing(tmp_path / f"paths-{rank}") for rank in range(4)]
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert len({path.read_text() for path in tmp_path.glob("paths-*")}) == 1
    assert (tmp_path / "count").read_text() == "x\n"


def test_compiling_is_announced_once_and_a_damaged_library_is_built_again(empty_cache, log):
    (path,) = cache.provide([LIBRARY])
    assert cache.provide([LIBRARY]) == [path]
    assert log.messages == [f"moe-plugin: compiling portable into {empty_cache} (first use only)"]
    (path.parent / "cut").write_bytes(path.read_bytes()[:5000])
    (path.parent / "cut").replace(path)
    assert cache.provide([LIBRARY])[0].stat().st_size > 5000


def test_the_key_covers_sources_flags_and_compiler(monkeypatch):
    compiler = toolchain.compiler_version()
    cache.provide([LIBRARY])
    assert cache.find(LIBRARY, compiler)
    assert not cache.find(LIBRARY, "another compiler")
    assert not cache.find(cache.Library(LIBRARY.name, LIBRARY.sources, (*LIBRARY.flags, "-g")), compiler)
    monkeypatch.setattr(cache, "_sources_digest", lambda _: "edited")
    assert not cache.find(LIBRARY, compiler)


def test_a_cache_that_cannot_be_written_says_what_to_set(monkeypatch):
    monkeypatch.setenv(cache.CACHE_VARIABLE, "/proc/moe-plugin")  # not even root can write there
    with pytest.raises(BuildError, match=r"cannot write the kernel cache .* Set MOE_PLUGIN_CACHE_DIR"):
        cache.provide([LIBRARY])


def test_a_compiler_behind_a_launcher(empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", command := f"env LC_ALL=C {toolchain.compiler_command()}")
    assert cache.provide([LIBRARY])[0].exists() and os.environ["CXX"] == command


def test_a_compiler_is_the_same_by_any_name_but_not_with_other_flags(monkeypatch):
    def version(command):
        monkeypatch.setenv("CXX", command)
        return toolchain.compiler_version()

    assert version("g++") == version("env g++") == version(os.path.realpath(shutil.which("g++"))) != version("g++ -g")
    assert version("") == version("c++")


def test_a_read_only_cache_serves_another_compiler(monkeypatch):
    built = cache.provide([LIBRARY])[0]
    monkeypatch.setattr(toolchain, "compiler_version", lambda: "another compiler")
    monkeypatch.setattr(cache, "is_writable", lambda: False)
    assert cache.provide([LIBRARY])[0].parent == built.parent
    assert not cache.find(LIBRARY, "another compiler")


@pytest.mark.parametrize(
    ("printed", "message"),
    [
        ("fatal error: cannot write x.s: No space left on device", "Free some space, or set MOE_PLUGIN_CACHE_DIR"),
        ("virtual memory exhausted: Cannot allocate memory", "too little memory to compile"),
        ("c++: fatal error: Killed signal terminated program cc1plus", "too little memory to compile"),
    ],
)
def test_a_machine_that_is_short_of_room_is_named_and_no_other_tier_is_tried(
    printed, message, empty_cache, wrapped_compiler, monkeypatch, tmp_path
):
    wrapped_compiler(f"echo x >> {tmp_path}/count; echo '{printed}' >&2; exit 1")
    monkeypatch.setattr(selection, "_check", lambda *_: cache.provide([LIBRARY]))
    with pytest.raises(BuildError, match=message):
        selection.first_sound_tier(None, tuple(tiers.TIERS.values()), None)
    assert (tmp_path / "count").read_text() == "x\n"


def test_a_cache_that_forbids_execution_is_named(empty_cache, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_flag=os.ST_NOEXEC))
    with pytest.raises(BuildError, match=r"mounted noexec\. Set MOE_PLUGIN_CACHE_DIR"):
        cache.provide([LIBRARY])


def test_no_home_folder_says_what_to_set(monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", cache.CACHE_VARIABLE):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with pytest.raises(BuildError, match=r"no home folder .* Set MOE_PLUGIN_CACHE_DIR"):
        cache.provide([LIBRARY])


def test_no_compiler_says_what_to_install(empty_cache):
    result = python("-c", USE, check=False, CXX="/no/such/compiler")
    assert result.returncode == 1
    assert "no C++ compiler" in result.stderr and "apt-get install g++" in result.stderr


def test_a_cache_built_elsewhere_needs_no_compiler_and_is_not_written_to(tmp_path):
    for path in cache.provide(
        libraries.needed_for(tiers.candidate_tiers()[0], [random_layer("bf16").samples["up"].weight()._encoding.codec])
    ):
        (tmp_path / path.parent.name).mkdir()
        shutil.copy(path, tmp_path / path.parent.name)
    before = sorted(tmp_path.rglob("*"))
    result = python("-c", USE, CXX="/no/such/compiler", MOE_PLUGIN_CACHE_DIR=tmp_path)
    assert (result.stdout, sorted(tmp_path.rglob("*"))) == ("tensor(72.)\n", before)


def test_a_tier_that_the_toolchain_cannot_build_falls_back_with_a_warning(monkeypatch, tmp_path, log):
    layer = random_layer("int4")
    layer.experts(isa="portable")
    monkeypatch.setenv(cache.CACHE_VARIABLE, str(tmp_path))
    future = tiers.Tier("future", flags=("-mno-such-extension",))
    monkeypatch.setattr(selection, "candidate_tiers", lambda isa: [future, tiers.TIERS["portable"]])
    assert layer.experts().kernel == "int4/portable/fast"
    assert "using the slower portable kernels" in log.text and "no-such-extension" in log.text


def test_the_compiler_takes_the_precompiled_header():
    library = libraries.codec_library(tiers.TIERS["portable"], FORMATS["bf16"].codecs[0])
    with preludes.precompiled(library.prelude, cache.SOURCE_ROOT) as flags:
        source = cache.SOURCE_ROOT / library.sources[0]
        command = ("g++", *library.flags, *flags, "-fPIC", f"-I{cache.SOURCE_ROOT}", "-E", "-fpch-preprocess", source)
        assert "pch_preprocess" in run(*command).stdout
