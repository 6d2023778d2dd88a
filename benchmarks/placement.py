"""The share of Granite's routes that a GPU with a quarter of the experts serves. Run it with scripts/with-vllm.

Routes are recorded through transformers, and replayed a token a step through the server's own mover and policy, on
layers that only count. The texts come with Python: its language reference, its source code and its licence.
"""

import argparse
import itertools
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from local_server import GRANITE
from moe_plugin.backends.gpu import RouteCounts
from moe_plugin.serving.swapping.mover import Mover

TOKENS, EXPERTS, HELD = 768, 32, 8


def texts() -> list[str]:
    library = Path(sysconfig.get_path("stdlib"))
    code = (library / "argparse.py").read_text()
    return [topics["execmodel"], code[code.index("class HelpFormatter") :], (library / "LICENSE.txt").read_text()]


def record() -> np.ndarray:
    """[text, token, layer, expert]: 1 for a route."""
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    tokenizer, inputs, recorded = AutoTokenizer.from_pretrained(GRANITE), [], []
    blocks: list[Any] = [layer.block_sparse_moe for layer in model.model.layers]
    for block in blocks:
        block.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0]))
    for text in texts():
        inputs.clear()
        with torch.no_grad():
            model.model(tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS])
            logits = [x @ next(block.router.parameters()).T for x, block in zip(inputs, blocks, strict=True)]
        ids = torch.stack(logits, 1).topk(model.config.num_experts_per_tok).indices
        recorded.append(torch.nn.functional.one_hot(ids, EXPERTS).sum(2).numpy())
    return np.stack(recorded)


class CountingLayer:
    """Its copies take one step."""

    experts, expert_bytes, staging_bytes = EXPERTS, 3 << 20, 64 << 20

    def __init__(self) -> None:
        self.device_experts, self.routes = list(range(HELD)), np.zeros(EXPERTS, np.int64)

    def route_counts(self) -> RouteCounts:
        return RouteCounts(self.routes.copy(), 0, 0)

    def stage(self, expert: int, offset: int) -> None:
        pass

    def is_staged(self) -> bool:
        return True

    def admit(self, expert: int, offset: int, evicted: int) -> None:
        self.device_experts[self.device_experts.index(evicted)] = expert


def adapt(tokens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each token, the share of its routes on the GPU, and the swaps before it."""
    layers: list[Any] = [CountingLayer() for _ in tokens[0]]
    mover, shares, swaps = Mover(layers, clock=itertools.count(0, 0.01).__next__), [], [0]
    for token in tokens:
        mover.step()
        for layer, routes in zip(layers, token, strict=True):
            layer.routes += routes
        held = np.array([layer.device_experts for layer in layers])
        shares.append(np.take_along_axis(token, held, 1).sum() / token.sum())
        swaps.append(mover.swaps)
    return np.array(shares), np.diff(swaps)


def fixed_share(tokens: np.ndarray, learnt_on: np.ndarray) -> float:
    best = np.argsort(-learnt_on.sum(0), axis=1)[:, :HELD]
    return np.take_along_axis(tokens.sum(0), best, 1).sum() / tokens.sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", type=Path, help="a .npy file that keeps the recording for the next run")
    path = parser.parse_args().routes
    routes = np.load(path) if path and path.exists() else record()
    if path:
        np.save(path, routes)
    tokens = np.concatenate(routes)
    shares, swaps = adapt(tokens)
    print(f"{len(tokens)} tokens, {HELD} of {EXPERTS} experts on the GPU")
    print(f"the first {HELD}: {tokens[..., :HELD].sum() / tokens.sum():.1%}")
    print(f"fixed, learnt on the first text: {fixed_share(tokens, routes[0]):.1%}")
    print(f"the best for each text, in hindsight: {np.mean([fixed_share(text, text) for text in routes]):.1%}")
    print(f"adapting: {shares.mean():.1%}, with {swaps.mean():.2f} swaps a token")

    steady = np.random.default_rng(0).choice(tokens, 2 * len(tokens))
    shares, swaps = (values[len(tokens) :] for values in adapt(steady))
    print(
        f"steady traffic (tokens drawn from all three), once settled: {shares.mean():.1%}, with {swaps.mean():.2f} "
        f"swaps a token; the best fixed set has {fixed_share(tokens, tokens):.1%}"
    )


if __name__ == "__main__":
    main()
