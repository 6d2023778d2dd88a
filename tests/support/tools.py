import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
ENGINE = "sglang" if any(metadata.distributions(name="sglang")) else "vllm"  # that this environment's tests use


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed")


def require(program):
    if shutil.which(program) is None:
        lacking(program)
    return program


def llama_cpp_source():
    """The scripts fetch it."""
    return Path(os.environ.get("LLAMA_CPP_SOURCE") or lacking("llama.cpp's source"))


def run(*command, check=True, cwd=None, **environment):
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | {k: str(v) for k, v in environment.items()},
    )
    assert not check or result.returncode == 0, result.stdout + result.stderr
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
