"""Matches modules against the lists of them that quantization configs hold."""

import fnmatch
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

EXPRESSION = "re:"
WHOLE_NAME = "name:"

# Checkpoints and engines wrap a language model in different ways, so names are compared without their wrappers.
_WRAPPERS = re.compile(r"^((language_model|model|backbone)\.)+")
# In an expression they become one, "model", which is then put before a bare name.
_WRAPPER_WORD = re.compile(r"\b(language_model|backbone)\b")
_OUTER_WRAPPERS = re.compile(r"(\bmodel\\?\.|(?<=\.\*)\\\.)+(?=model\b)")
# What the planner or an engine may call these parts of a checkpoint's names.
_RENAMED = {"block_sparse_moe": "mlp", "feed_forward": "mlp", "ffn": "mlp", "experts.gate_up_proj": "experts"}
_RENAMED |= {"experts.down_proj": "experts", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_RENAMABLE = re.compile(rf"\b({'|'.join(map(re.escape, _RENAMED))})\b")
# Step's checkpoints stack their experts as moe.up_proj, and Gemma's have them directly under a layer.
_STACKED = re.compile(r"\.moe(\.(gate|up|down)_proj|\.?\*|\.?$)")
_UNDER_A_LAYER = re.compile(r"(?<=[\d*]\.)experts\b")
_GLOB = re.compile(r"[*?\[]")
_NUMBER = re.compile(r"[0-9]+")
_LAYER_IN_A_PATTERN = re.compile(r"layers\\?\.[0-9]+")  # a regular expression escapes the dot
_NUMBERS_IN_A_KEY = 2  # a layer's and an expert's


class _Expression(NamedTuple):
    """A compiled pattern, with its position in the list."""

    position: int
    compiled: re.Pattern[str]
    wrapper: str  # what it expects before a bare name


class ModuleNames:
    """A list of patterns for modules.

    A pattern is a run of a name's words, a glob, a whole name after `name:`, or a regular expression after `re:`.
    A config may have one for each matrix, so expressions are filed under the numbers that they spell out, and a module
    is tried only against those whose numbers it has.
    """

    def __init__(self, patterns: Iterable[str]) -> None:
        # These two give the position of the first pattern that is such a run of words, or such a name.
        self._runs: dict[str, int] = {}
        self._whole_names: dict[str, int] = {}
        self._expressions: dict[tuple[str, ...], list[_Expression]] = defaultdict(list)
        self.may_number_experts = False  # if not, a pattern can tell experts apart only by their count of digits
        for position, pattern in enumerate(patterns):
            self.may_number_experts |= bool(_NUMBER.search(_LAYER_IN_A_PATTERN.sub("", pattern)))
            if pattern.startswith(EXPRESSION):
                self._add_expression(position, pattern.removeprefix(EXPRESSION))
            else:
                self._add_name(position, pattern.removeprefix(WHOLE_NAME), pattern.startswith(WHOLE_NAME))

    def __contains__(self, module: str) -> bool:
        return self.first_match(module) is not None

    def first_match(self, module: str) -> int | None:
        """Return the position of the first pattern that names a module."""
        bare = _WRAPPERS.sub("", module)
        positions = [self._runs[run] for run in _runs_of(bare) if run in self._runs] if self._runs else []
        if bare in self._whole_names:
            positions.append(self._whole_names[bare])
        keys = _keys_of(bare) if self._expressions else set()
        for key in keys:
            for position, compiled, wrapper in self._expressions.get(key, ()):
                if compiled.match(wrapper + bare):
                    positions.append(position)
                    break
        return min(positions, default=None)

    def _add_expression(self, position: int, text: str) -> None:
        text = _OUTER_WRAPPERS.sub("", _WRAPPER_WORD.sub("model", text))
        if "|" in text:  # each alternative may start in its own way
            wrappers = {"", "model."}
        elif re.match(r"\^?model\b", text):
            wrappers = {"model."}
        else:
            wrappers = {_expected_wrapper(text)}
        for spelling in {text, _renamed(text)}:
            for wrapper in wrappers:
                self._file(_Expression(position, re.compile(spelling), wrapper), _required_numbers(spelling))

    def _add_name(self, position: int, text: str, is_whole: bool) -> None:
        for name in _renamings(_WRAPPERS.sub("", text)):
            if _GLOB.search(name):
                globs = re.compile(f"{fnmatch.translate(name)}|{fnmatch.translate(f'{name}.*')}")
                numbers = _NUMBER.findall(re.sub(r"\[.*\]", "*", name))
                self._file(_Expression(position, globs, _expected_wrapper(text)), numbers)
            elif is_whole and not name.endswith(".experts"):  # which checkpoints stack, and engines build, as one
                self._whole_names.setdefault(name, position)
            else:
                self._runs.setdefault(name.strip("."), position)

    def _file(self, expression: _Expression, numbers: list[str]) -> None:
        """Keep an expression under the first of the numbers that a name needs to match it."""
        self._expressions[tuple(numbers[:_NUMBERS_IN_A_KEY])].append(expression)


def _expected_wrapper(pattern: str) -> str:
    """Return what to put before a bare name. A pattern that starts with a wildcard may count on a wrapper."""
    return "" if re.match(r"\^?\w", pattern) else "model."


def _renamed(pattern: str) -> str:
    return _RENAMABLE.sub(lambda match: _RENAMED[match[0]], pattern)


def _renamings(name: str) -> set[str]:
    """Return a name in every spelling that a checkpoint, an engine or the planner may give it."""
    renamed = _renamed(name)
    stacked = (_STACKED.sub(rf".{block}.experts.*\1", name).rstrip(".") for block in ("moe", "mlp"))
    return {name, renamed, *stacked, _UNDER_A_LAYER.sub("moe.experts", renamed)}


def _required_numbers(expression: str) -> list[str]:
    """Return runs of digits that any name which matches must have, in their order. It may leave some out."""
    if re.search(r"\\[0-9xuUN]|\(\?[a-z#]|\[\^?\]", expression):  # rare syntax, which the steps below would misread
        return []
    outline = re.sub(r"\\.", "_", expression)
    outline = re.sub(r"\[[^\]]*\]", "_", outline)
    outline = re.sub(r"\{[0-9,]*\}", "?", outline)
    groups = 1
    while groups:
        outline, groups = re.subn(r"\([^()]*\)", "_", outline)
    if "|" in outline:
        return []
    return _NUMBER.findall(re.sub(r"[0-9][?*+]", "_", outline))


def _keys_of(name: str) -> set[tuple[str, ...]]:
    """Return every key under which an expression that matches the name may be filed."""
    keys: set[tuple[str, ...]] = {()}
    pieces = [
        (start, stop)
        for number in _NUMBER.finditer(name)
        for start, stop in itertools.combinations(range(number.start(), number.end() + 1), 2)
    ]
    for start, stop in pieces:
        keys.add((name[start:stop],))
        keys.update((name[start:stop], name[later:end]) for later, end in pieces if later >= stop)
    return keys


def _runs_of(name: str) -> Iterator[str]:
    """Yield each run of words. One that starts with `layers` must start the name, as a draft numbers its own afresh."""
    words = name.split(".")
    for start, word in enumerate(words):
        if start == 0 or word != "layers":
            yield from itertools.accumulate(words[start:], lambda run, next_word: f"{run}.{next_word}")
