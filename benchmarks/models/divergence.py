"""How far `fast` and `precise` move Granite's predictions from those of fp32 arithmetic on the same quantized experts.

It runs in transformers, whose other layers stay in fp32. Run it with scripts/with-vllm.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch.nn import functional
from transformers import AutoModelForCausalLM

from local_server import GRANITE
from moe_plugin import Experts, Linear, Weight
from moe_plugin.backends.base import Options
from moe_plugin.backends.packing.quantize import quantize
from moe_plugin.core import reference
from moe_plugin.host.tiers import candidate_tiers
from perplexity import windows

Routed = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def in_int4(matrices: torch.Tensor) -> Weight:
    groups = matrices.float().unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1).clamp(min=1e-20) / 7
    codes = ((groups / scales[..., None]).round() + 8).flatten(-2).to(torch.uint8)
    return Weight("int4", codes[..., ::2] | codes[..., 1::2] << 4, scales)


def in_fp32(parts: dict[str, Weight], x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        gate, up, down = (reference.dequantize(part, expert).float() for part in parts.values())
        rows, slots = (ids == expert).nonzero(as_tuple=True)
        out[rows] += (functional.silu(x[rows] @ gate.T) * (x[rows] @ up.T)) @ down.T * weights[rows, slots, None]
    return out


class Block(torch.nn.Module):
    def __init__(self, checkpoint: Path, layer: int, top_k: int) -> None:
        super().__init__()
        with safe_open(checkpoint, "pt") as file:
            router, first, second = (
                file.get_tensor(f"model.layers.{layer}.block_sparse_moe.{name}.weight")
                for name in ("router.layer", "input_linear", "output_linear")
            )
        self.router, self.top_k = router.float(), top_k
        self.parts = dict(zip(("gate", "up", "down"), map(in_int4, (*first.chunk(2, dim=1), second)), strict=True))
        self.routed: Routed = functools.partial(in_fp32, self.parts)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        x = hidden.flatten(0, 1)
        logits, ids = (x @ self.router.T).topk(self.top_k)
        return self.routed(x, ids, logits.softmax(-1)).view_as(hidden)


def quantized(layer: torch.nn.Linear, format_name: str) -> Linear:
    """Return a layer as --moe-dense packs it."""
    source = Weight("bf16", layer.weight.bfloat16()[None])
    return Linear(quantize(source, format_name, candidate_tiers()[0], Options()))


def with_our_experts(model: Any) -> Iterator[str]:
    """Change the model to the reference and then to each precision, and yield a name after each change."""
    checkpoint = Path(hf_hub_download(GRANITE, "model.safetensors"))
    blocks = []
    for index, layer in enumerate(model.model.layers):
        blocks.append(Block(checkpoint, index, model.config.num_experts_per_tok))
        layer.block_sparse_moe = blocks[-1]
    yield "fp32"
    for precision in ("precise", "fast"):
        for block in blocks:
            block.routed = Experts(**block.parts, precision=precision)  # type: ignore[arg-type]
        yield precision


def with_our_dense_layers(model: Any) -> Iterator[str]:
    """Do the same for each format of the attention's layers and the head."""
    layers = [model.lm_head, *(part for layer in model.model.layers for part in layer.self_attn.children())]
    yield "fp32"
    for format_name in ("int8", "int6", "int4"):
        for layer in layers:
            layer.forward = quantized(layer, format_name)
        yield format_name


def perplexity(logprobs: torch.Tensor, tokens: torch.Tensor) -> float:
    return float((-logprobs[:, :-1].gather(-1, tokens[:, 1:, None]).mean()).exp())


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--dense", action="store_true", help="measure --moe-dense instead, with the experts in fp32")
    arguments = parser.parse_args()
    tokens = torch.tensor(windows(arguments.windows))
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    changes = with_our_dense_layers(model) if arguments.dense else with_our_experts(model)
    next(changes)
    expected = model(tokens).logits.log_softmax(-1)
    print(f"{'fp32':8} perplexity {perplexity(expected, tokens):.3f}")
    for name in changes:
        actual = model(tokens).logits.log_softmax(-1)
        divergence = functional.kl_div(actual, expected, reduction="none", log_target=True).sum(-1).flatten()
        same = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
        print(
            f"{name:8} KL: mean {divergence.mean():.1e}, 99th percentile {divergence.quantile(0.99):.1e};"
            f" the same likeliest token {same:.1%}; perplexity {perplexity(actual, tokens):.3f}"
        )


if __name__ == "__main__":
    main()
