"""Granite's decode speed with a quarter of its experts in RAM, beside llama.cpp's mmap of the same GGUF file.

Run it with scripts/with-vllm or with-sglang, and with llama-server on PATH. Each server gets a cgroup of its own, whose
limit is what the server needs besides experts, and a quarter of those. The servers answer in turn.
"""

import argparse
import contextlib
import os
import shlex
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import gguf

from local_server import ALL_CORES, COMMANDS, GRANITE, Server, serving
from moe_plugin.util.log import format_bytes

TOKENS, SLACK_BYTES = 32, 32 << 20
TOPICS = ("a bicycle's gears", "sorting in Python", "the Roman senate", "baking bread", "prime numbers", "the tides")


@contextlib.contextmanager
def cgroup(parent: Path, name: str) -> Iterator[Path]:
    (own := parent / f"beside-mmap-{os.getpid()}-{name}").mkdir()
    try:
        yield own
    finally:
        while (own / "cgroup.procs").read_text():
            time.sleep(0.1)
        own.rmdir()


def inside(group: Path, *command: str) -> tuple[str, ...]:
    return "sh", "-c", f'echo $$ >{shlex.quote(str(group / "cgroup.procs"))} && exec "$@"', "sh", *command


def limit(group: Path, size: int) -> None:
    next(filter(Path.exists, (group / "memory.max", group / "memory.limit_in_bytes"))).write_text(str(size))
    print(f"{group.name} is limited to {format_bytes(size)}", flush=True)


def drop_from_page_cache(path: Path) -> None:
    """Pages count for the cgroup that first reads them."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def tokens_per_second(server: Server, topic: str) -> float:
    time.sleep(1.2)  # vLLM's processes spin for a second after a request
    prompt, start = f"A short lesson on {topic}:", time.perf_counter()
    server.post("/v1/completions", model=GRANITE, prompt=prompt, max_tokens=TOKENS, temperature=0, ignore_eos=True)
    return TOKENS / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("engine", choices=COMMANDS)
    parser.add_argument("file", type=Path, help="a GGUF file of Granite; a store is made beside it, and removed")
    parser.add_argument("cgroup", type=Path, help="a memory cgroup in which this user may make others")
    parser.add_argument("--share", type=int, default=25, help="of the experts, in percent")
    arguments, engines_flags = parser.parse_known_args()
    engine, file, share = arguments.engine, arguments.file, arguments.share
    experts = sum(each.n_bytes for each in gguf.GGUFReader(file).tensors if "_exps" in each.name)
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w", suffix=".log", delete=False))
        print(f"the servers log to {log.name}", flush=True)
        store = stack.enter_context(tempfile.TemporaryDirectory(dir=file.parent))
        ours, theirs = (stack.enter_context(cgroup(arguments.cgroup, name)) for name in (engine, "llama.cpp"))
        flags = (GRANITE, *engines_flags, "--moe-placement", "cpu", "--moe-gguf", file, "--moe-store", store)

        def start(ram: int, command: tuple[str, ...]) -> Server:
            words = (*flags, "--moe-ram", f"{ram}%")
            return stack.enter_context(serving(engine, *words, log=log, environment=ALL_CORES, command=command))

        whole, part = start(100, COMMANDS[engine]), start(share, inside(ours, *COMMANDS[engine]))
        drop_from_page_cache(file)
        mapped = (file, "--ctx-size", 1024, "--no-repack", "--cache-ram", 0)
        llama = stack.enter_context(
            serving("llama.cpp", *mapped, log=log, command=inside(theirs, "llama-server", "-m"))
        )
        _warm_up, *unlimited = ([tokens_per_second(each, topic) for each in (whole, llama)] for topic in TOPICS)
        tokens_per_second(part, TOPICS[0])
        limit(ours, part.memory() + SLACK_BYTES)
        limit(theirs, llama.memory() + file.stat().st_size - experts * (100 - share) // 100 + SLACK_BYTES)
        _warm_up, *limited = ([tokens_per_second(each, topic) for each in (part, llama)] for topic in TOPICS)
    for name, rounds in (("100%", unlimited), (f"{share}%", limited)):
        plugin, mmap = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(first / second for first, second in rounds)
        print(f"{name} in RAM: {engine} {plugin:.1f} tok/s, llama.cpp {mmap:.1f} tok/s, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
