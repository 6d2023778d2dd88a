"""Whole models from the files of llama.cpp's converter, through each real engine, against transformers."""

import functools
import re

import numpy as np
import pytest
import torch

from support.engines import engine, rehearsals
from support.engines.engine import ENGINE
from support.models import converted, drafts
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement, save
from support.selection.marks import exhaustive_row

QWEN_LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2}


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


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        exhaustive_row("glm", {}, except_on="sglang"),
        exhaustive_row("qwen3.5", QWEN_LAYERS),
        exhaustive_row("qwen3-next", QWEN_LAYERS),
    ],
)
def test_a_draft_loads_the_files_mtp_layer_and_packs_it_as_the_models_last(family, changes, tmp_path):
    """The engine's CUDA mode loads it. The original has no weights to offer."""
    whole = converted.original(tmp_path / "whole", family, **changes)
    model = drafts.with_the_last_layer_as_a_draft(whole, tmp_path / "model", family)
    converted.convert({folder / "bf16.gguf": (folder,) for folder in (whole, model)})
    files = {}
    for folder in (whole, model):
        files[folder] = converted.rewritten(folder / "bf16.gguf", folder / "mixed.gguf", converted.in_mixed_types)
        save(folder, {"nothing": torch.zeros(1)})
    expected = rehearsals.packed_on_cuda(whole, "bfloat16", gguf=files[whole])
    assert rehearsals.packed_on_cuda(model, "bfloat16", rehearsals.MTP_FLAGS, gguf=files[model]) == expected
    assert len(set(expected)) == len(expected) >= 2
