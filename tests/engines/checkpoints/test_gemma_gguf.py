"""Gemma-4's router scales each expert, and so does its GGUF file."""

import functools
import os

import gguf
import pytest
from safetensors.torch import load_file

from support.engines import engine
from support.engines.engine import BLOCK_TOLERANCE, ENGINE
from support.models import tiny_models
from support.models.gguf_files import write_gguf
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement


def converted(folder, path):
    """As llama.cpp's converter writes it."""
    source, tensors = load_file(folder / "model.safetensors"), {}
    for index in range(2):
        own = {name.partition(f"layers.{index}.")[2]: tensor.float().numpy() for name, tensor in source.items()}
        tensors[f"blk.{index}.ffn_down_exps.scale"] = own["router.per_expert_scale"]
        tensors[f"blk.{index}.ffn_gate_inp.weight"] = own["router.proj.weight"]
        for name in ("gate_up", "down"):
            data = gguf.quants.quantize(own[f"experts.{name}_proj"], gguf.GGMLQuantizationType.Q8_0)
            tensors[f"blk.{index}.ffn_{name}_exps.weight"] = (data, "Q8_0")
    return write_gguf(path, tensors, architecture="gemma4")


def _prepare_block(path):
    os.environ["MOE_PLUGIN_GGUF"] = str(path)
    return engine.offline.build_without_attention("gemma4")


@pytest.mark.exhaustive
def test_the_scale_is_applied_once(tiny, tmp_path):
    model = tiny("gemma4")
    path = converted(model.folder, tmp_path / "experts.gguf")
    dense = tiny_models.rewritten(
        model.folder, tmp_path / "dense", lambda all: {name: all[name] for name in all if ".experts." not in name}
    )
    if ENGINE == "vllm":
        assert disagreement(engine.run(dense, PROMPT, {"gguf": path}).logprobs, model.logprobs) <= AGREEMENT
    else:  # which has no attention for it on a CPU
        block = tiny_models.TinyModel(dense, model.logprobs, model.block)
        assert engine.block_error(block, prepare=functools.partial(_prepare_block, path)) <= BLOCK_TOLERANCE
