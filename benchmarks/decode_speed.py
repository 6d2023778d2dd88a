"""Granite's speed through a real server, in decode and for a prompt.

It sets int4 experts against stock, a GGUF file against llama.cpp, or with only --dense that flag against its absence.
Run it with scripts/with-vllm or scripts/with-sglang. Both servers are up at once and answer in turn, so that they see
the same machine. Flags that it does not know go to the engine, whose own threads OMP_NUM_THREADS sets.
"""

import argparse
import contextlib
import random
import statistics
import tempfile
import time
from functools import partial

from local_server import COMMANDS, GRANITE, Server, serving

ROUNDS = 11
TOKENS = 32
PROMPT_TOKENS = 512


def decode_rate(server: Server) -> float:
    """With a prompt of one token, every step decodes. Not streamed, or the client would take a core from the server."""
    time.sleep(1.2)  # vLLM's processes spin for a second after a request
    start = time.perf_counter()
    server.post("/v1/completions", model=GRANITE, prompt=[100], max_tokens=TOKENS, temperature=0, ignore_eos=True)
    return TOKENS / (time.perf_counter() - start)


def prompt_rate(server: Server) -> float:
    """The prompt is new each time, so that no cache has it."""
    time.sleep(1.2)
    prompt = random.choices(range(100, 40000), k=PROMPT_TOKENS)
    start = time.perf_counter()
    server.post("/v1/completions", model=GRANITE, prompt=prompt, max_tokens=1, temperature=0)
    return PROMPT_TOKENS / (time.perf_counter() - start)


def report(title: str, names: list[str], rounds: list[list[float]]) -> None:
    print(title)
    for name, rates in zip(names, zip(*rounds, strict=True), strict=True):
        print(f"{name:10} {statistics.median(rates):5.1f} tok/s")
    ratios = [ours / theirs for theirs, ours in rounds]
    print(f"{'ratio':10} {statistics.median(ratios):5.2f} (rounds from {min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("engine", choices=COMMANDS)
    parser.add_argument("--gguf", metavar="FILE", help="a GGUF file of Granite; llama-server must be on PATH")
    parser.add_argument("--dense", choices=("int8", "int4"), help="the plugin's --moe-dense")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments, flags = parser.parse_known_args()
    stock = partial(serving, arguments.engine, GRANITE, *flags)
    dense = ("--moe-dense", arguments.dense) if arguments.dense else ()
    in_int4 = partial(stock, "--moe-placement", "cpu", "--moe-quantize", "int4")
    if arguments.gguf:
        file = arguments.gguf
        starts = {
            "llama.cpp": partial(serving, "llama.cpp", file, "--ctx-size", 1024, command=("llama-server", "-m")),
            "moe-plugin": partial(stock, "--moe-placement", "cpu", "--moe-gguf", file, *dense),
        }
    elif dense:
        starts = {"16 bits": in_int4, arguments.dense: partial(in_int4, *dense)}
    else:
        starts = {"stock": stock, "moe-plugin": in_int4}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="decode-", suffix=".log", delete=False))
        print(f"the servers log to {log.name}", flush=True)
        servers = [stack.enter_context(start(log=log)) for start in starts.values()]
        for title, rate in (("decode", decode_rate), ("prompt", prompt_rate)):
            _warm_up, *rounds = ([rate(server) for server in servers] for _ in range(1 + arguments.rounds))
            report(title, list(starts), rounds)


if __name__ == "__main__":
    main()
