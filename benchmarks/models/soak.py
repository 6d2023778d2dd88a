"""Keeps a real server busy, and fails on any error or on growing memory. Run it with scripts/with-vllm or with-sglang.

Clients stream prompts of mixed lengths, and hang up on a quarter of them. Flags that it does not know go to the server.
"""

import argparse
import json
import random
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from local_server import GRANITE, Server, serving

CLIENTS = 16
PROMPT_TOKENS, NEW_TOKENS = (1, 3, 10, 17, 40, 100, 400), (1, 4, 16, 32)
MOST_GROWTH = 0.01  # from the second quarter of the run to the last
# On a CPU, torch keeps a bf16 kernel for each batch size of the engine's dense layers, which would pass for a leak.
_FEW_DENSE_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16", "LRU_CACHE_CAPACITY": "16"}
_ROOM_FOR_ALL = {
    "vllm": ("--max-num-seqs", CLIENTS),
    "sglang": ("--max-running-requests", CLIENTS, "--max-total-tokens", 4096, "--enable-metrics"),
}


def request(server: Server, generator: random.Random) -> str:
    prompt = generator.choices(range(10, 250), k=generator.choice(PROMPT_TOKENS))
    wanted, hangs_up = generator.choice(NEW_TOKENS), generator.random() < 0.25
    body = {"max_tokens": wanted, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    with server.open("/v1/completions", prompt=prompt, **body) as response:
        if hangs_up:
            time.sleep(generator.random())
            return "cancelled"
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    if any("error" in event for event in events) or events[-1]["usage"]["completion_tokens"] != wanted:
        raise RuntimeError(f"asked for {wanted} tokens, and got {events[-1]}")
    return "completed"


def client(server: Server, seed: int, end: float, pause: float) -> Counter[str]:
    generator, outcomes = random.Random(seed), Counter[str]()
    while time.monotonic() < end:
        outcomes[request(server, generator)] += 1
        time.sleep(pause)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("engine", choices=list(_ROOM_FOR_ALL))
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--clients", type=int, default=CLIENTS)
    parser.add_argument("--pause", type=float, default=0, help="seconds between a client's requests")
    arguments, flags = parser.parse_known_args()
    flags = [*map(str, _ROOM_FOR_ALL[arguments.engine]), "--moe-placement", "cpu", *flags]
    with tempfile.NamedTemporaryFile("w", prefix="soak-", suffix=".log", delete=False) as log:
        print(f"the server logs to {log.name}", flush=True)
        with (
            serving(arguments.engine, arguments.model, *flags, log=log, environment=_FEW_DENSE_KERNELS) as server,
            ThreadPoolExecutor(arguments.clients) as pool,
        ):
            logged, end, sizes = Path(log.name).stat().st_size, time.monotonic() + 60 * arguments.minutes, []
            clients = [pool.submit(client, server, seed, end, arguments.pause) for seed in range(arguments.clients)]
            while time.monotonic() < end and server.process.poll() is None:
                sizes.append(server.memory())
                time.sleep(1)
            outcomes = sum((each.result() for each in clients), Counter[str]())
            errors = re.findall(rb".*(?:Traceback|ERROR|moe-plugin: warning).*", Path(log.name).read_bytes()[logged:])
            with server.open("/metrics") as response:
                print(*re.findall(r"^moe_plugin_.*", response.read().decode(), re.MULTILINE), sep="\n")

    quarters = [statistics.median(sizes[len(sizes) * part // 4 : len(sizes) * (part + 1) // 4]) for part in range(4)]
    print(f"{outcomes['completed']} requests completed and {outcomes['cancelled']} cancelled")
    print("MiB of memory in each quarter:", *(f"{size / 2**20:.0f}" for size in quarters))
    if errors:
        sys.exit(f"the server logged {len(errors)} errors, first: {errors[0].decode()}")
    if (growth := quarters[3] / quarters[1] - 1) > MOST_GROWTH:
        sys.exit(f"memory grew by {growth:.1%}")


if __name__ == "__main__":
    main()
