"""Packed dense layers in each engine's CUDA-mode Python. See tests/rehearsal."""

import re

import pytest
import torch

from support.engines.engine import ENGINE
from support.engines.rehearsals import CONTEXT, MTP_FLAGS, rehearse
from support.models import converted, tiny_blocks
from support.models.servable_configs import write_servable
from support.models.tiny_models import save

FEW_GRAPHS = {
    "vllm": "--max-num-seqs 2 --max-cudagraph-capture-size 4",
    "sglang": "--max-running-requests 2 --cuda-graph-max-bs-prefill 4",
}[ENGINE]
FLAGS = f"--moe-placement hybrid --moe-dense int8 {CONTEXT} 256 {FEW_GRAPHS}"
# A rehearsal cannot give SGLang pinned memory for its table of n-grams.
FOR_QWEN3_8 = {
    "vllm": "--language-model-only",
    "sglang": """--json-model-override-args '{"language_model_only": true}' --no-ple-offload-embedding""",
}[ENGINE]
VOCABULARY = 8192
WIDTH = 2048
ATTENTION = (5120 + 4096) * WIDTH  # weights


@pytest.fixture
def folder(tmp_path):
    return write_servable(tmp_path / "qwen3", "qwen3", 1, vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2)


def budgeted(report):
    return float(re.search(r"([\d.]+) MiB dense weights yet to load", report.log)[1]) * 2**20


@pytest.mark.exhaustive(except_on="vllm")
def test_quantized_layers_are_captured_and_budgeted_and_the_embedding_is_in_ram(folder):
    report = rehearse(folder, FLAGS)
    assert re.search(r"packed 4 dense layers: kernel \S*int8\S*/sm_89/fast", report.log)
    assert report.events["packed dense layers captured"] >= 2 and report.events["packed embeddings captured"] >= 1
    assert report.log.index("dense layers in int8 decode") < report.log.index("room for experts")
    packed = (ATTENTION + VOCABULARY * WIDTH) * 34 / 32
    assert budgeted(report) == pytest.approx(packed, rel=0.03)
    rest = report.vram["dense weights"] - packed  # rotary tables, norms and the router
    assert 0 <= rest < 2 * VOCABULARY * WIDTH


@pytest.mark.exhaustive
def test_a_gguf_files_types_are_checked_before_the_budget_is_made(tmp_path):
    (tmp_path / "original").mkdir()
    original = converted.original(tmp_path / "original", "qwen3")
    converted.convert({tmp_path / "bf16.gguf": (original,)})
    path = converted.rewritten(tmp_path / "bf16.gguf", tmp_path / "mixed.gguf", converted.in_mixed_types)
    report = rehearse(original, f"--moe-placement hybrid --moe-gguf {path} {CONTEXT} 256 {FEW_GRAPHS}")
    assert report.log.rindex("times as fast as expanded ones") < report.log.index("room for experts")
    assert re.search(r"packed \d+ dense layers: kernel \S*q5_0\S*/sm_89/fast", report.log)
    assert report.events["packed dense layers captured"] > 0


@pytest.mark.exhaustive
def test_qwen3_8_loads_every_weight_from_its_file(tmp_path):
    """Neither engine can run it on a CPU."""
    original = converted.original(tmp_path / "original", "qwen3.8")
    converted.convert({tmp_path / "bf16.gguf": (original,)})
    path = converted.rewritten(tmp_path / "bf16.gguf", tmp_path / "mixed.gguf", converted.in_mixed_types)
    save(original, {"nothing": torch.zeros(1)})
    tiny_blocks.wrap_qwen3_8(original)
    flags = f"--moe-placement cpu --moe-gguf {path} {CONTEXT} 256 {FOR_QWEN3_8}"
    report = rehearse(original, flags, only_loads=1)
    assert len(report.packed) == 2
    assert re.search(r"packed \d+ dense layers: kernel \S*q5_0\S*/sm_89/fast", report.log)


@pytest.mark.exhaustive
def test_a_draft_shares_the_packed_head_and_the_embedding_in_ram(tmp_path):
    folder = write_servable(tmp_path / "glm", "glm", 2, moe_intermediate_size=128)
    report = rehearse(folder, f"{FLAGS} {MTP_FLAGS}")
    plain = rehearse(folder, FLAGS)
    table = 2 * 151552 * 4096
    assert report.vram["dense weights"] - plain.vram["dense weights"] < table / 2
    assert report.events["packed embeddings captured"] > plain.events["packed embeddings captured"]


@pytest.mark.exhaustive
def test_packed_layers_take_lora_adapters_and_replay_after_sleep(folder):
    others = {
        "vllm": "--enable-sleep-mode",
        "sglang": "--enable-memory-saver --enable-weights-cpu-backup --lora-target-modules qkv_proj o_proj",
    }[ENGINE]
    report = rehearse(folder, f"{FLAGS} --enable-lora --max-lora-rank 16 {others}")
    assert report.events["packed dense layers captured"] >= 2 and report.events["graphs replayed"] > 0
    assert report.vram["LoRA adapters"] > 0 and report.asleep is not None
