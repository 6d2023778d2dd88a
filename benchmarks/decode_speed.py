"""Granite's decode speed through `vllm serve`, with int4 experts against stock. Run it with scripts/with-vllm.

Both servers are up at once and answer in turn, so that they see the same machine. Other arguments go to both.
"""

import contextlib
import statistics
import sys
import tempfile
import time

from local_server import ALL_CORES, GRANITE, Server, vllm_server

ROUNDS, TOKENS = 11, 48
SERVERS = {"stock": (), "int4": ("--moe-placement", "cpu", "--moe-quantize", "int4")}


def tokens_per_second(server: Server) -> float:
    """From the first token to the last, which leaves the prompt out."""
    request = {"prompt": "Once upon a time", "max_tokens": TOKENS + 1, "temperature": 0, "ignore_eos": True}
    with server.open("/v1/completions", **request, stream=True) as events:
        arrivals = [time.perf_counter() for line in events if line.startswith(b"data: {")]
    return TOKENS / (arrivals[-1] - arrivals[0])


def main() -> None:
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="vllm-", suffix=".log", delete=False))
        print(f"the servers log to {log.name}", flush=True)
        servers = {
            name: stack.enter_context(vllm_server(GRANITE, *flags, *sys.argv[1:], log=log, environment=ALL_CORES))
            for name, flags in SERVERS.items()
        }
        rates: dict[str, list[float]] = {name: [] for name in servers}
        for _ in range(1 + ROUNDS):  # the first warms up
            for name, server in servers.items():
                time.sleep(1.5)  # vLLM's processes spin for a second after a request
                rates[name].append(tokens_per_second(server))
    for name, values in rates.items():
        print(f"{name:6} {statistics.median(values[1:]):.1f} tok/s")
    ratios = [ours / stock for stock, ours in zip(rates["stock"][1:], rates["int4"][1:], strict=True)]
    print(f"ratio  {statistics.median(ratios):.2f} (rounds from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
