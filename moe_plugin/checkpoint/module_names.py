"""Matches modules against the lists of them that quantization configs hold."""

import fnmatch
import functools
import re
from collections.abc import Iterable

# Checkpoints and engines wrap a language model in different ways, so names are compared without their wrappers.
_WRAPPERS = re.compile(r"^\^?((language_model|model|backbone)\\?\.)+")
# What the planner or an engine may call these parts of a checkpoint's names.
_RENAMED = {"block_sparse_moe": "mlp", "feed_forward": "mlp", "ffn": "mlp", "experts.gate_up_proj": "experts"}
_RENAMED |= {"experts.down_proj": "experts", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_RENAMABLE = re.compile(rf"\b({'|'.join(map(re.escape, _RENAMED))})\b")
# Step's checkpoints stack their experts as moe.up_proj, and Gemma's have them directly under a layer.
_STACKED, _UNDER_A_LAYER = re.compile(r"\.moe(\.(gate|up|down)_proj|\.?\*|\.?$)"), re.compile(r"(?<=[\d*]\.)experts\b")


class ModuleNames:
    """Each pattern is a name, a run of its words, a glob, or a regular expression after `re:`."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self._runs: set[str] = set()
        self._expressions: list[tuple[re.Pattern[str], str]] = []  # with the wrapper that each expects
        self.tells_experts_apart = False
        for pattern in patterns:
            is_expression = pattern.startswith("re:")
            bare = _WRAPPERS.sub("", pattern.removeprefix("re:"))
            self.tells_experts_apart |= bool(re.search(r"[\d\[]|\\d" if is_expression else r"experts\.[\d\[]", bare))
            for name in _renamings(bare, is_expression):
                wrapper = "" if re.match(r"\^?\w", name) or bare != pattern.removeprefix("re:") else "model."
                if is_expression:
                    self._expressions.append((re.compile(name.replace("language_model", "model")), wrapper))
                elif "*" in name:
                    globs = f"{fnmatch.translate(name)}|{fnmatch.translate(f'{name}.*')}"
                    self._expressions.append((re.compile(globs), wrapper))
                else:
                    self._runs.add(name.strip("."))

    def __contains__(self, module: str) -> bool:
        bare, runs = _spellings(module)
        return not self._runs.isdisjoint(runs) or any(each.match(wrapper + bare) for each, wrapper in self._expressions)


def _renamings(pattern: str, is_expression: bool) -> set[str]:
    renamed = _RENAMABLE.sub(lambda match: _RENAMED[match[0]], pattern)
    if is_expression:
        return {pattern, renamed}
    stacked = (_STACKED.sub(rf".{block}.experts.*\1", pattern).rstrip(".") for block in ("moe", "mlp"))
    return {pattern, renamed, *stacked, _UNDER_A_LAYER.sub("moe.experts", renamed)}


@functools.lru_cache(maxsize=1)  # since every list of a config is asked about a module in turn
def _spellings(module: str) -> tuple[str, list[str]]:
    """A run that starts with `layers` counts only at the start, since a draft's layers are numbered afresh."""
    words = (bare := _WRAPPERS.sub("", module)).split(".")
    starts = (start for start, word in enumerate(words) if start == 0 or word != "layers")
    return bare, [".".join(words[start : end + 1]) for start in starts for end in range(start, len(words))]
