"""Measures the tokens a second of servers that speak OpenAI's protocol, and compares two of them."""

import json
import random
import statistics
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from local_server import Server

CONCURRENT_REQUESTS = 8

_NEW_TOKENS = 64
_PROMPT_TOKENS = 512
_SETTLING_SECONDS = 1.2  # vLLM's processes spin for a second after a request


def _rate(server: Server, requests: int, prompt_tokens: int, new_tokens: int) -> float:
    """Return the requests a second. Each prompt is new, so that no cache has it.

    Nothing is streamed, or this process would take a core from the server.
    """
    with server.open("/v1/models") as response:
        model = json.load(response)["data"][0]["id"]

    def complete(prompt: list[int]) -> None:
        options = {"max_tokens": new_tokens, "temperature": 0, "ignore_eos": True}
        usage = server.post("/v1/completions", model=model, prompt=prompt, **options)["usage"]
        assert (usage["prompt_tokens"], usage["completion_tokens"]) == (prompt_tokens, new_tokens), usage

    prompts = [random.choices(range(1000, 40000), k=prompt_tokens) for _ in range(requests)]
    time.sleep(_SETTLING_SECONDS)
    start = time.perf_counter()
    with ThreadPoolExecutor(requests) as executor:
        list(executor.map(complete, prompts))
    return requests / (time.perf_counter() - start)


RATES = {
    "decode": lambda server: _NEW_TOKENS * _rate(server, 1, 1, _NEW_TOKENS),
    "prompt": lambda server: _PROMPT_TOKENS * _rate(server, 1, _PROMPT_TOKENS, 1),
    "8 requests": lambda server: _NEW_TOKENS // 2 * _rate(server, CONCURRENT_REQUESTS, 1, _NEW_TOKENS // 2),
}


def compare(title: str, servers: Mapping[str, Server], rounds: int) -> None:
    """Print one of the RATES for two servers, which take turns, and the second's as a multiple of the first's."""
    _warm_up, *measured = ([RATES[title](server) for server in servers.values()] for _ in range(1 + rounds))
    medians = map(statistics.median, zip(*measured, strict=True))
    rates = ", ".join(f"{name} {rate:.1f}" for name, rate in zip(servers, medians, strict=True))
    ratios = [second / first for first, second in measured]
    spread = f"rounds from {min(ratios):.2f} to {max(ratios):.2f}"
    print(f"{title}, tok/s: {rates}; ratio {statistics.median(ratios):.2f} ({spread})", flush=True)
