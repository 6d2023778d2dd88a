"""Granite's decode speed through a real server, with int4 experts against stock: ENGINE [SERVER FLAG...]

Run it with scripts/with-vllm or scripts/with-sglang. Both servers are up at once and answer in turn, so that they see
the same machine. OMP_NUM_THREADS sets the threads of the engine's own operations.
"""

import contextlib
import statistics
import sys
import tempfile
import time

from local_server import COMMANDS, GRANITE, Server, serving

ROUNDS, TOKENS = 11, 32
EXPERTS = {"stock": (), "int4": ("--moe-placement", "cpu", "--moe-quantize", "int4")}


def tokens_per_second(server: Server) -> float:
    """With a prompt of one token, every step decodes. Not streamed, or the client would take a core from the server."""
    time.sleep(1.2)  # vLLM's processes spin for a second after a request
    start = time.perf_counter()
    server.post("/v1/completions", model=GRANITE, prompt=[100], max_tokens=TOKENS, temperature=0, ignore_eos=True)
    return TOKENS / (time.perf_counter() - start)


def main(engine: str, flags: list[str]) -> None:
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix=f"{engine}-", suffix=".log", delete=False))
        print(f"the servers log to {log.name}", flush=True)
        servers = [stack.enter_context(serving(engine, GRANITE, *own, *flags, log=log)) for own in EXPERTS.values()]
        _warm_up, *rounds = ([tokens_per_second(server) for server in servers] for _ in range(1 + ROUNDS))
    for name, rates in zip(EXPERTS, zip(*rounds, strict=True), strict=True):
        print(f"{name:5} {statistics.median(rates):5.1f} tok/s")
    ratios = [int4 / stock for stock, int4 in rounds]
    print(f"ratio {statistics.median(ratios):5.2f} (rounds from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        sys.exit(f"usage: {sys.argv[0]} {'|'.join(COMMANDS)} [SERVER FLAG...]")
    main(sys.argv[1], sys.argv[2:])
