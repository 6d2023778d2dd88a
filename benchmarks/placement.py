#!/usr/bin/env python3
"""Replays routes through the server's own placement, on a modelled link, beside LRU and the best possible cache.

The GPU starts with the first ids, and the figures are of the second half of the tokens.
"""

import argparse
import json
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from moe_plugin.util.amounts import Amount
from replay import caches
from replay.machine import Machine, Outcome, replay


def positive(kind: Callable[[str], float]) -> Callable[[str], float]:
    def number_above_zero(text: str) -> float:
        if not 0 < (value := kind(text)) < math.inf:
            raise ValueError
        return value

    return number_above_zero


def parser() -> argparse.ArgumentParser:
    made, usual = argparse.ArgumentParser(description=__doc__), Machine()
    add, count, number = made.add_argument, positive(int), positive(float)
    add("--routes", type=Path, required=True, help="a .npy file of expert ids, [tokens, layers, k]; -1 is padding")
    add("--experts", type=count, help="in a layer; by default, one more than the highest id")
    add("--held", default="25%", help="on the GPU: a count for each layer, a share or a size (%(default)s)")
    add("--step-tokens", type=count, default=1, help="tokens in a step, as in speculative decoding (%(default)s)")
    add("--expert-mb", type=number, default=usual.expert_bytes / 1e6, help="an expert's size (%(default)s)")
    add("--link-gb-per-s", type=number, default=usual.link_bytes_per_second / 1e9, help="of uploads (%(default)s)")
    add("--gap-us", type=number, default=usual.gap_seconds * 1e6, help="attention's time in a layer (%(default)s)")
    add("--unpinned", action="store_true", help="uploads pass through a buffer, as on Vulkan, and so cost more")
    add("--json", action="store_true", help="print one JSON object")
    return made


def read_routes(path: Path, experts: int | None) -> tuple[np.ndarray, int]:
    try:
        with path.open("rb") as file:
            routes = np.lib.format.read_array(file)
    except (OSError, ValueError) as error:
        raise ValueError(f"--routes: cannot read {path} as a .npy file: {error}") from None
    if routes.ndim != 3 or routes.dtype.kind not in "iu" or len(routes) < 2 or not routes.size:
        raise ValueError(
            f"--routes: expected integers as [tokens, layers, k], for two tokens or more, got {routes.dtype} of shape "
            f"{list(routes.shape)}"
        )
    lowest, highest = int(routes.min()), int(routes.max())
    experts = experts or highest + 1
    if lowest < -1 or highest >= experts:
        raise ValueError(f"--routes: its ids go from {lowest} to {highest}, but must be -1 or below --experts")
    if experts > 4096 or routes[len(routes) // 2 :].max() < 0:
        raise ValueError("--routes: expected at most 4096 experts, and a second half that is not all padding")
    return routes.astype(np.int64), experts


def held_in_a_layer(text: str, experts: int, bytes_across_layers: int) -> int:
    try:
        amount = Amount.parse(text)
    except ValueError as error:
        raise ValueError(f"--held: {error}") from None
    held = int(amount.value * {"experts": 1, "share": experts, "bytes": 1 / bytes_across_layers}[amount.unit])
    if not 0 < held <= experts:
        raise ValueError(f"--held: {text} is {held} experts in a layer, but it must be from 1 to {experts}")
    return held


def second_half(outcome: Outcome, routes: np.ndarray) -> dict[str, float]:
    half = slice(len(routes) // 2, None)
    return {
        "hit_rate": float(outcome.hits[half].sum() / (routes[half] >= 0).sum()),
        "uploads_per_token": float(outcome.uploads[half].mean()),
    }


def main() -> None:
    given = (options := parser()).parse_args()
    machine = Machine(
        math.ceil(given.expert_mb * 1e6), given.link_gb_per_s * 1e9, given.gap_us / 1e6, 3 if given.unpinned else 1
    )
    try:
        routes, experts = read_routes(given.routes, given.experts)
        held = held_in_a_layer(given.held, experts, routes.shape[1] * machine.expert_bytes)
    except ValueError as error:
        options.error(str(error))
    ours = second_half(replay(routes, experts, held, machine, given.step_tokens), routes)
    lru, best = (
        second_half(each(routes, experts, held), routes) for each in (caches.least_recently_used, caches.best_possible)
    )
    tokens, layers, top_k = routes.shape
    if given.json:
        trace = {
            "tokens": tokens,
            "layers": layers,
            "experts": experts,
            "held": held,
            "routes_per_token": layers * top_k,
        }
        return print(json.dumps(ours | {"lru": lru, "best": best} | trace))
    print(f"{tokens} tokens of {layers} x {top_k} routes, with {held} of {experts} experts held; the second half:")
    print(f"{'':18} {'hit_rate':>8} {'uploads_per_token':>18} {'of its routes':>14}")
    for name, figures in {"moe-plugin": ours, "LRU": lru, "the best possible": best}.items():
        hit_rate, uploads = figures.values()
        print(f"{name:18} {hit_rate:8.3f} {uploads:18.2f} {uploads / layers / top_k:14.1%}")


if __name__ == "__main__":
    main()
