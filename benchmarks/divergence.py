"""How far `fast` and `precise` move Granite's predictions from those of fp32 arithmetic on the same quantized experts.

It runs in transformers, whose other layers stay in fp32. Run it with scripts/with-vllm.
"""

import argparse
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from torch.nn import functional
from transformers import AutoModelForCausalLM

from local_server import GRANITE
from moe_plugin import Experts, Weight
from moe_plugin.core import reference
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


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=4)
    tokens = torch.tensor(windows(parser.parse_args().windows))
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    checkpoint, blocks = Path(hf_hub_download(GRANITE, "model.safetensors")), []
    for index, layer in enumerate(model.model.layers):
        blocks.append(Block(checkpoint, index, model.config.num_experts_per_tok))
        layer.block_sparse_moe = blocks[-1]
    expected = model(tokens).logits.log_softmax(-1)
    for precision in ("precise", "fast"):
        for block in blocks:
            block.routed = Experts(**block.parts, precision=precision)  # type: ignore[arg-type]
        actual = model(tokens).logits.log_softmax(-1)
        divergence = functional.kl_div(actual, expected, reduction="none", log_target=True).sum(-1).flatten()
        same = (actual.argmax(-1) == expected.argmax(-1)).float().mean()
        print(
            f"{precision:8} KL: mean {divergence.mean():.1e}, 99th percentile {divergence.quantile(0.99):.1e};"
            f" the same likeliest token {same:.1%}"
        )


if __name__ == "__main__":
    main()
