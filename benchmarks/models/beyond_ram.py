"""Serves a made-up model whose experts are twice this machine's RAM, and holds the server's memory to --moe-ram.

Run it with scripts/with-vllm or with-sglang. The first start packs the store, and each later one has another budget.
Options that it does not know go to the engine.
"""

import argparse
import math
import random
import re
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from transformers import AutoTokenizer, Qwen3MoeConfig

from local_server import ALL_CORES, COMMANDS, GRANITE, Server, serving
from moe_plugin.storage.store import drive
from moe_plugin.storage.store.layer_file import LayerFile
from moe_plugin.storage.store.pager import PIECE_BYTES

GIB, TOKENS = 1 << 30, 16
# Qwen3-30B-A3B's experts, in bf16.
WIDTH, INTERMEDIATE, EXPERTS = 2048, 768, 128
LAYER_BYTES = 2 * 3 * WIDTH * INTERMEDIATE * EXPERTS


def write_model(folder: Path, layers: int) -> None:
    (tokenizer := AutoTokenizer.from_pretrained(GRANITE)).save_pretrained(folder)
    Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        vocab_size=len(tokenizer),
        num_hidden_layers=layers,
        hidden_size=WIDTH,
        moe_intermediate_size=INTERMEDIATE,
        num_experts=EXPERTS,
    ).save_pretrained(folder)


def once_filled(log: Path) -> str:
    while "the slots in RAM were filled" not in (text := log.read_text()):
        time.sleep(0.2)
    return text


def peak_bytes(server: Server) -> int:
    """Of the largest process, with its pages of files."""
    statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in server.processes())
    return 1024 * max(map(int, re.findall(r"VmHWM:\s+(\d+)", statuses)))


def drive_rate(store: Path) -> float:
    """Over 4 GiB from all over the store, so that no cache of the drive's or of a virtual machine's host has them."""
    files = list(map(LayerFile, store.glob("*/*.experts")))
    pieces = [(file.descriptor, at) for file in files for at in range(0, file.nbytes - PIECE_BYTES, PIECE_BYTES)]
    return drive.read_rate(random.sample(pieces, 4 * GIB // PIECE_BYTES))


def totals(server: Server) -> np.ndarray:
    """The bytes that have been read from disk, and the seconds that experts have computed and waited."""
    time.sleep(2)  # for them to be published
    with server.open("/metrics") as response:
        text = response.read().decode()
    names = ("disk_read_bytes", "cpu_seconds", "disk_wait_seconds")
    return np.array([float(re.findall(rf"moe_plugin_{name}_total{{.*}} (.*)", text)[0]) for name in names])


def decode(server: Server, store: Path) -> str:
    before, began = totals(server), time.perf_counter()
    server.post("/v1/completions", prompt=[100], max_tokens=TOKENS, ignore_eos=True)
    seconds, (read, computed, waited), rate = time.perf_counter() - began, totals(server) - before, drive_rate(store)
    return (
        f"{TOKENS / seconds:.2f} tok/s; experts read {read / (computed + waited) / rate:.0%} of the drive's "
        f"{rate / 1e9:.1f} GB/s, and took {(computed + waited) / (computed + read / rate):.2f} times their compute "
        "plus their missed bytes at that rate"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("engine", choices=COMMANDS)
    parser.add_argument("folder", type=Path, help="with room for twice the RAM; what is written there is removed")
    (arguments, engines_flags), ram = parser.parse_known_args(), psutil.virtual_memory().total
    engines_flags += ["--load-format", "dummy", *["--enable-metrics"] * (arguments.engine == "sglang")]
    layers, taken = math.ceil(2 * ram / LAYER_BYTES), {}
    small, large = round(ram / 5 / GIB), round(ram * 3 / 5 / GIB)
    print(f"{layers * LAYER_BYTES / GIB:.1f} GiB of experts, and {ram / GIB:.1f} GiB of RAM", flush=True)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        write_model(model := Path(folder, "model"), layers)
        flags = (*engines_flags, "--moe-placement", "cpu", "--moe-store", store := Path(folder, "store"), "--moe-ram")
        for budget in (f"{small}G", f"{large}G", "auto"):
            log, began = tempfile.NamedTemporaryFile("w", suffix=".log", delete=False), time.perf_counter()  # noqa: SIM115
            with log, serving(arguments.engine, model, *flags, budget, log=log, environment=ALL_CORES) as server:
                start = time.perf_counter() - began
                server.post("/v1/completions", prompt=list(range(100, 228)), max_tokens=1)
                slots = re.findall(r"RAM has slots .* in (.*)", once_filled(Path(log.name)))[0]
                speed, taken[budget] = decode(server, store), server.memory()
                print(
                    f"--moe-ram {budget}: started in {start:.0f} s, slots of {slots}, {taken[budget] / GIB:.2f} GiB "
                    f"resident, a worker's peak {peak_bytes(server) / GIB:.2f} GiB, {speed}; see {log.name}",
                    flush=True,
                )
    growth = (taken[f"{large}G"] - taken[f"{small}G"]) / (large - small) / GIB
    print(f"resident memory grew by {growth:.3f} times what the budget did")


if __name__ == "__main__":
    main()
