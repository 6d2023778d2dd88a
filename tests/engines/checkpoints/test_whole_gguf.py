"""Whole models from the files of llama.cpp's converter, through each real engine, against transformers."""

import functools
import re

import numpy as np
import pytest

from support.engines import engine
from support.engines.engine import ENGINE
from support.models import converted
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.selection.marks import exhaustive_row


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    @functools.cache
    def build(architecture):
        """Returns a folder with no weights, a file in mixed types, and transformers' logprobs for the file's values."""
        root = tmp_path_factory.mktemp(architecture)
        (root / "original").mkdir()
        original = converted.original(root / "original", architecture)
        converted.convert({root / "bf16.gguf": (original,)})
        path = converted.rewritten(root / "bf16.gguf", root / "mixed.gguf", converted.in_mixed_types)
        logprobs = converted.with_the_values_of(path, original, root / "rounded").logprobs
        (original / "model.safetensors").unlink()
        return original, path, logprobs

    return build


ROWS = [
    exhaustive_row("qwen3", {}),
    exhaustive_row("qwen3", {"pp": 2}),
    exhaustive_row("deepseek", {"tp": 2}, except_on="sglang"),
    exhaustive_row("granite", {"tp": 2}),
    *(exhaustive_row(name, {}) for name in ("glm", "mixtral")),
]
if ENGINE == "vllm":
    ROWS += [
        ("qwen3.5", {"tp": 2}),
        exhaustive_row("nemotron", {"tp": 2}),
        *(exhaustive_row(name, {}) for name in ("qwen3-next", "gpt-oss", "minimax-m2", "gemma4", "granite-hybrid")),
    ]


@pytest.mark.parametrize(("architecture", "ranks"), ROWS, ids=str)
def test_logprobs_agree(architecture, ranks, served):
    folder, path, expected = served(architecture)
    result = engine.run(folder, PROMPT, {"gguf": path, "precision": "precise"}, **ranks)
    kernels = re.findall(r"packed \d+ dense layers: kernel (\S+)/\w+/precise", result.log)
    assert len(kernels) == max(ranks.values(), default=1) and all("q5_0" in formats for formats in kernels)
    assert disagreement(result.logprobs, expected) <= AGREEMENT


@pytest.mark.exhaustive
def test_expanded_weights_agree(served):
    folder, path, expected = served("qwen3")
    result = engine.run(folder, PROMPT, {"gguf": path, "dense": "expand"})
    assert "kernel bfloat16/torch" in result.log
    assert disagreement(result.logprobs, expected) <= AGREEMENT


@pytest.mark.exhaustive
def test_rows_in_another_order_disagree(served, tmp_path):
    def reversed_queries(tensors):
        return converted.in_mixed_types({n: np.flip(t, 0).copy() if "attn_q." in n else t for n, t in tensors.items()})

    folder, path, expected = served("qwen3")
    wrong = converted.rewritten(path.with_name("bf16.gguf"), tmp_path / "wrong.gguf", reversed_queries)
    assert disagreement(engine.run(folder, PROMPT, {"gguf": wrong}).logprobs, expected) > 3 * AGREEMENT
