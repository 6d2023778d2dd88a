"""Granite's decode speed through `vllm serve`, with int4 experts against stock. Run it with scripts/with-vllm.

Each is run with vLLM's default of one torch thread, and with one for every core. All four servers are up at once and
answer in turn, so that they see the same machine. Arguments go to every server.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from local_server import ALL_CORES, GRANITE, Server, vllm_server

ROUNDS, TOKENS = 11, 32
EXPERTS = {"stock": (), "int4": ("--moe-placement", "cpu", "--moe-quantize", "int4")}
TORCH_THREADS = {"default": {}, "all cores": ALL_CORES}

Setup = tuple[str, str]  # keys of EXPERTS and TORCH_THREADS


def tokens_per_second(server: Server) -> float:
    """With a prompt of one token, every step decodes. Not streamed, or the client would take a core from the server."""
    time.sleep(1.2)  # vLLM's processes spin for a second after a request
    start = time.perf_counter()
    server.post("/v1/completions", prompt=[100], max_tokens=TOKENS, temperature=0, ignore_eos=True)
    return TOKENS / (time.perf_counter() - start)


def measure() -> dict[Setup, list[float]]:
    setups = [(experts, threads) for threads in TORCH_THREADS for experts in EXPERTS]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="vllm-", suffix=".log", delete=False))
        print(f"the servers log to {log.name}", flush=True)

        def start(setup: Setup) -> Server:
            flags = (*EXPERTS[setup[0]], *sys.argv[1:])
            return stack.enter_context(vllm_server(GRANITE, *flags, log=log, environment=TORCH_THREADS[setup[1]]))

        with ThreadPoolExecutor(2) as executor:
            servers = list(executor.map(start, setups))
        _warm_up, *rounds = ([tokens_per_second(server) for server in servers] for _ in range(1 + ROUNDS))
    return dict(zip(setups, map(list, zip(*rounds, strict=True)), strict=True))


def main() -> None:
    rates = measure()
    for (experts, threads), values in rates.items():
        print(f"{experts:5} with torch on {threads:9} {statistics.median(values):5.1f} tok/s")
    best = [max(TORCH_THREADS, key=lambda threads: statistics.median(rates[name, threads])) for name in EXPERTS]
    for name, (theirs, ours) in {**{key: (key, key) for key in TORCH_THREADS}, "each at its best": best}.items():
        ratios = [int4 / stock for stock, int4 in zip(rates["stock", theirs], rates["int4", ours], strict=True)]
        print(f"ratio, {name}: {statistics.median(ratios):.2f} (rounds from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
