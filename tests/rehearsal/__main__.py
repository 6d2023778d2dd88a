"""The command behind scripts/rehearse. The engine's log goes to stderr, and the report to stdout."""

import argparse
import dataclasses
import json
import os
import resource
import sys
import time
import traceback
from pathlib import Path

from moe_plugin.util.amounts import Amount
from moe_plugin.util.log import format_bytes
from rehearsal.card import MODELS, architecture_of
from rehearsal.stage import Stage


def size(text):
    if (amount := Amount.parse(text)).unit != "bytes":
        raise ValueError(text)
    return int(amount.value)


def folder(text):
    if not (Path(text) / "config.json").is_file():
        raise argparse.ArgumentTypeError(f"{text} holds no config.json")
    return Path(text).absolute()


def parse():
    parser = argparse.ArgumentParser("scripts/rehearse", description=sys.modules["rehearsal"].__doc__)
    parser.add_argument("--engine", choices=["vllm", "sglang"], default="vllm")
    parser.add_argument("--arch", type=architecture_of, choices=MODELS, default=89, help="the card's sm or gfx")
    parser.add_argument("--vram", type=size, default="24G", help="such as 24G")
    parser.add_argument("--ram", type=size, default="4T", help="by default, enough for any model")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument("model", type=folder, help="with config.json; any safetensors files in it are loaded")
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="the engine's own, with --moe-placement")
    return parser.parse_args()


def main():
    options, start = parse(), time.monotonic()
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    try:
        report = Stage(options.engine, options.arch).rehearse(options.model, options.flags, options.vram, options.ram)
    except BaseException as error:
        traceback.print_exc()
        problem = f"{type(error).__name__}: {error}"
        print(json.dumps({"error": problem}) if options.json else f"No server would start. {problem}", file=output)
        return 1
    ram = format_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
    cost = f"A server would start. This took {time.monotonic() - start:.0f} s and {ram} of RAM."
    print(json.dumps(dataclasses.asdict(report), indent=2) if options.json else f"{report}\n{cost}", file=output)
    return 0


status = main()
sys.stdout.flush()
os._exit(status)  # the engine's threads, and its handlers for a real card, would keep the process waiting
