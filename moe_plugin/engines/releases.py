"""The releases of each engine that are tested: the current one, and the one before it."""

import re

from moe_plugin.engines.base import Engine

_PREVIOUS = {"vllm": "0.35.0", "sglang": "0.5.23"}


def tested(engine: Engine) -> tuple[str, str]:
    return _PREVIOUS[engine.distribution], engine.tested_version


def is_tested(engine: Engine, version: str) -> bool:
    """Return whether a version is a tested release. A suffix for the build, such as +rocm700 or .post1, is ignored."""
    return any(re.match(rf"{re.escape(release)}\b", version) for release in tested(engine))
