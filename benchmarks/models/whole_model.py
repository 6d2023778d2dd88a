"""Whole models beside llama.cpp: the same Q4_K_M file, through both HTTP servers. Run it with scripts/bench-models.

Both servers are up at once and answer in turn, so that they see the same machine. Each has its own defaults, but for
the size of its cache. Flags that this does not know go to the engine.
"""

import argparse
import contextlib
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from gguf_models import MODELS, GgufModel
from local_server import COMMANDS, Server, serving
from server_rates import CONCURRENT_REQUESTS, RATES, compare

_WINDOW = 512
_WINDOWS = 8
_MOST_REQUESTS = {"vllm": "--max-num-seqs", "sglang": "--max-running-requests"}


def perplexities(model: GgufModel, server: Server) -> tuple[float, float]:
    """Return llama.cpp's perplexity and the server's, on Python's language reference.

    Both score the second half of each window, as llama-perplexity does.
    """
    text = "\n".join(topics[name] for name in sorted(topics))
    with tempfile.NamedTemporaryFile("w") as file:
        file.write(text)
        file.flush()
        command = ["llama-perplexity", "-m", model.file, "-f", file.name, "-c", _WINDOW, "--chunks", _WINDOWS]
        result = subprocess.run([*map(str, command), "--no-escape"], capture_output=True, text=True, check=True)
    theirs = float(re.findall(r"PPL = ([0-9.]+)", result.stdout + result.stderr)[-1])
    tokens = AutoTokenizer.from_pretrained(model.original)(text).input_ids
    windows = (tokens[index * _WINDOW : (index + 1) * _WINDOW] for index in range(_WINDOWS))
    logprobs = [logprob for window in windows for logprob in server.prompt_logprobs(window)[_WINDOW // 2 :]]
    return theirs, math.exp(-statistics.fmean(logprobs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("engine", choices=COMMANDS)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--folder", type=Path, required=True, help="where the files are made, and kept")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--perplexity", action="store_true", help="measure that too")
    arguments, flags = parser.parse_known_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    model = MODELS[arguments.model](arguments.folder)
    source = [model.original, "--moe-gguf", model.file] if Path(model.original).is_dir() else [model.file]
    ours = [*source, "--moe-placement", "cpu", _MOST_REQUESTS[arguments.engine], CONCURRENT_REQUESTS, *flags]
    theirs = [model.file, "--ctx-size", 1024 * CONCURRENT_REQUESTS, "--parallel", CONCURRENT_REQUESTS]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="whole-", suffix=".log", delete=False))
        print(f"the servers log to {log.name}", flush=True)
        servers = {
            "llama.cpp": stack.enter_context(serving("llama.cpp", *theirs, log=log, command=("llama-server", "-m"))),
            "moe-plugin": stack.enter_context(serving(arguments.engine, *ours, log=log)),
        }
        for title in RATES:
            compare(title, servers, arguments.rounds)
        if arguments.perplexity:
            of_llama_cpp, of_ours = perplexities(model, servers["moe-plugin"])
            print(f"perplexity: llama.cpp {of_llama_cpp:.3f}, moe-plugin {of_ours:.3f}")


if __name__ == "__main__":
    main()
