"""What the current environment must already hold."""

import importlib.util
import shutil
import sys
from collections.abc import Sequence

FOR_EVERY_PART = ("torch", "numpy", "filelock", "gguf", "ninja", "pydantic", "pydantic_settings", "setuptools")
# Collecting the tests imports all of them, whichever then run.
FOR_TESTS = ("pytest", "hypothesis", "huggingface_hub", "prometheus_client", "rich", "safetensors", "typer")


def problem(modules: Sequence[str]) -> str | None:
    if not (missing := " ".join(module.replace("_", "-") for module in modules if not _is_there(module))):
        return None
    return (
        f"{sys.executable} lacks {missing}. Run `pip install {missing}`, or set PYTHON to another interpreter. With no "
        f"network, run `pip install --target FOLDER {missing}` on a machine with the same Python release, bring that "
        "folder, and put it on PYTHONPATH."
    )


def _is_there(module: str) -> bool:
    return bool(importlib.util.find_spec(module) or (module == "ninja" and shutil.which("ninja")))
