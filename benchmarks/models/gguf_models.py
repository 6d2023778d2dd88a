"""Makes the Q4_K_M files that whole models are measured on, with llama.cpp's own converter and quantizer."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
import torch
import transformers

from local_server import GRANITE


@dataclass(frozen=True)
class GgufModel:
    original: str  # a name on Hugging Face, or a folder
    file: Path


def granite(folder: Path) -> GgufModel:
    model = GgufModel(GRANITE, folder / "granite-Q4_K_M.gguf")
    if not model.file.is_file():
        _convert(Path(hub.snapshot_download(GRANITE)), model.file, "--model-name", GRANITE.partition("/")[2])
    return model


def qwen_shape(folder: Path) -> GgufModel:
    """Return Qwen3-30B-A3B's layers with random weights: 12 of 48, with 32 experts of 128, and Granite's vocabulary."""
    original = folder / "qwen-shape"
    model = GgufModel(str(original), folder / "qwen-shape-Q4_K_M.gguf")
    if model.file.is_file():
        return model
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    config = transformers.Qwen3MoeConfig(
        vocab_size=len(tokenizer),
        hidden_size=2048,
        num_hidden_layers=12,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=32,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(original)
    tokenizer.save_pretrained(original)
    _convert(original, model.file)
    for path in original.glob("*.safetensors*"):
        path.unlink()
    return model


def _convert(original: Path, target: Path, *options: str) -> None:
    converter = Path(os.environ["LLAMA_CPP_SOURCE"], "convert_hf_to_gguf.py")
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        exact = Path(scratch, "bf16.gguf")
        rounded = Path(scratch, target.name)
        _run(sys.executable, converter, original, "--outtype", "bf16", "--outfile", exact, *options)
        _run("llama-quantize", exact, rounded, "Q4_K_M")
        rounded.rename(target)


def _run(*command: object) -> None:
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if result.returncode:
        sys.exit(result.stderr[-3000:])


MODELS: dict[str, Callable[[Path], GgufModel]] = {"granite": granite, "qwen-shape": qwen_shape}
