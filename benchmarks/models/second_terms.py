"""What second terms cost on Granite's real activations, beside a build of the same kernels that has none.

Run it with scripts/with-vllm. The experts are Granite's own, rounded to int4.
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from divergence import Block
from local_server import GRANITE
from moe_plugin import Experts
from moe_plugin.backends.native import libraries
from moe_plugin.jit import cache
from record_routes import texts

TOKENS = 512
_SOURCE = "cpu/codec_library.cpp"
_WITH = ".encode_refined = refining_encoder<Codec>()"
_WITHOUT = ".encode_refined = nullptr"


def inputs_of_layers() -> tuple[list[torch.Tensor], int]:
    """Return each layer's inputs for some prose and some code, and the model's top-k."""
    model: Any = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    tokenizer, inputs = AutoTokenizer.from_pretrained(GRANITE), []
    for layer in model.model.layers:
        layer.block_sparse_moe.register_forward_pre_hook(lambda _, given: inputs.append(given[0].flatten(0, 1)))
    model.model(torch.cat([tokenizer(text, return_tensors="pt").input_ids[:, : TOKENS // 2] for text in texts()[:2]]))
    return inputs, model.config.num_experts_per_tok


def without_second_terms(block: Block, source: Path) -> Experts:
    stock = libraries.codec_library

    def library(*arguments: Any) -> cache.Library:
        return dataclasses.replace(stock(*arguments), sources=(str(source),))

    with patch.object(libraries, "codec_library", library):
        return Experts(**block.parts)  # type: ignore[arg-type]


def seconds(experts: Experts, batch: tuple[torch.Tensor, ...], tokens: int) -> float:
    """Return the time for some calls of that size."""
    calls = list(zip(*(tensor.split(tokens) for tensor in batch), strict=True))[:: max(TOKENS // tokens // 32, 1)]
    start = time.perf_counter()
    for call in calls:
        experts(*call)
    return time.perf_counter() - start


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=6)
    rounds = parser.parse_args().rounds
    inputs, top_k = inputs_of_layers()
    checkpoint = Path(hf_hub_download(GRANITE, "model.safetensors"))
    totals = {tokens: [0.0, 0.0] for tokens in (1, 4, 64, TOKENS)}
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder) / "codec_library.cpp"
        text = (cache.SOURCE_ROOT / _SOURCE).read_text()
        assert _WITH in text
        source.write_text(text.replace(_WITH, _WITHOUT))
        for index, x in enumerate(inputs):
            block = Block(checkpoint, index, top_k)
            logits, ids = (x @ block.router.T).topk(top_k)
            batch = x.bfloat16(), ids, logits.softmax(-1)
            pair = Experts(**block.parts), without_second_terms(block, source)  # type: ignore[arg-type]
            for tokens, total in totals.items():
                times: list[list[float]] = [[], []]
                for side in (0, 1, 1, 0) * rounds:  # so that each follows itself as often as the other
                    times[side].append(seconds(pair[side], batch, tokens))
                for side in (0, 1):
                    total[side] += statistics.median(times[side])
    for tokens, (ours, without) in totals.items():
        print(f"{pair[0].kernel}, {tokens} tokens: second terms cost {ours / without - 1:.1%}")


if __name__ == "__main__":
    main()
