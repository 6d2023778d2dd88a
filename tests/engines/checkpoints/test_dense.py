"""--moe-dense through each real engine, against transformers."""

import re

import pytest

from support.engines import engine
from support.engines.engine import ENGINE
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.selection.marks import exhaustive_row

ON_BOTH = [("qwen3", 1), exhaustive_row("qwen3", 2), exhaustive_row("deepseek", 1), exhaustive_row("glm", 1)]
ON_VLLM = [exhaustive_row(name, 1) for name in ("gpt-oss", "nemotron", "qwen3.5", "gemma4", "minimax-m2")]


@pytest.mark.parametrize(("architecture", "ranks"), ON_BOTH + (ON_VLLM if ENGINE == "vllm" else []))
def test_logprobs_agree(architecture, ranks, tiny):
    model = tiny(architecture)
    result = engine.run(model.folder, PROMPT, moe={"dense": "int8", "precision": "precise"}, tp=ranks)
    counts = re.findall(r"packed (\d+) dense layers: kernel \S*int8\S*/precise", result.log)
    assert len(counts) == ranks and min(map(int, counts)) >= 3
    assert disagreement(result.logprobs, model.logprobs) <= AGREEMENT
