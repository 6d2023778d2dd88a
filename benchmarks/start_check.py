"""How long the CPU's check at start takes for one kind of layer, once its kernels are compiled."""

import argparse
import time

import torch

from moe_plugin.backends.base import Options
from moe_plugin.backends.checks.experts import check_for, usual_choice
from moe_plugin.backends.cpu import selection
from moe_plugin.host.tiers import candidate_tiers


def seconds_of_check(format_name: str, width: int) -> float:
    options = Options(dtype=torch.bfloat16)
    choice = usual_choice(format_name, width, options)
    tiers = tuple(candidate_tiers())
    check_for.cache_clear()
    selection.first_sound_tier.cache_clear()
    start = time.perf_counter()
    selection.first_sound_tier(choice, tiers, options.cores)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=7168)
    parser.add_argument("--formats", nargs="+", default=["bf16", "fp8", "int4", "mxfp4", "q4_k", "iq2_xxs"])
    arguments = parser.parse_args()
    for name in arguments.formats:
        seconds_of_check(name, arguments.width)  # compiles
        print(f"{name}: {seconds_of_check(name, arguments.width):.2f} s")


if __name__ == "__main__":
    main()
