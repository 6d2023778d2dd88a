"""Granite's decode speed through a real server, with int4 experts against stock, or with a GGUF file against llama.cpp.

Run it with scripts/with-vllm or scripts/with-sglang. Both servers are up at once and answer in turn, so that they see
the same machine. Flags that it does not know go to the engine, whose own threads OMP_NUM_THREADS sets.
"""

import argparse
import contextlib
import statistics
import tempfile
import time
from functools import partial

from local_server import COMMANDS, GRANITE, Server, serving

ROUNDS, TOKENS = 11, 32


def tokens_per_second(server: Server) -> float:
    """With a prompt of one token, every step decodes. Not streamed, or the client would take a core from the server."""
    time.sleep(1.2)  # vLLM's processes spin for a second after a request
    start = time.perf_counter()
    server.post("/v1/completions", model=GRANITE, prompt=[100], max_tokens=TOKENS, temperature=0, ignore_eos=True)
    return TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("engine", choices=COMMANDS)
    parser.add_argument("--gguf", metavar="FILE", help="a GGUF file of Granite; llama-server must be on PATH")
    arguments, flags = parser.parse_known_args()
    stock = partial(serving, arguments.engine, GRANITE, *flags)
    if file := arguments.gguf:
        starts = {
            "llama.cpp": partial(serving, "llama.cpp", file, "--ctx-size", 1024, command=("llama-server", "-m")),
            "moe-plugin": partial(stock, "--moe-placement", "cpu", "--moe-gguf", file),
        }
    else:
        starts = {"stock": stock, "moe-plugin": partial(stock, "--moe-placement", "cpu", "--moe-quantize", "int4")}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="decode-", suffix=".log", delete=False))
        print(f"the servers log to {log.name}", flush=True)
        servers = [stack.enter_context(start(log=log)) for start in starts.values()]
        _warm_up, *rounds = ([tokens_per_second(server) for server in servers] for _ in range(1 + ROUNDS))
    for name, rates in zip(starts, zip(*rounds, strict=True), strict=True):
        print(f"{name:10} {statistics.median(rates):5.1f} tok/s")
    ratios = [ours / theirs for theirs, ours in rounds]
    print(f"{'ratio':10} {statistics.median(ratios):5.2f} (rounds from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
