"""Granite's perplexity through `vllm serve`, stock and with the plugin. Run it with scripts/with-vllm.

The text is Python's language reference, as the standard library ships it in pydoc_data.
"""

import argparse
import math
import statistics
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from local_server import ALL_CORES, GRANITE, serving

WINDOW = 512


def windows(count: int) -> list[list[int]]:
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(GRANITE)(text).input_ids
    return [tokens[start : start + WINDOW] for start in range(0, len(tokens) - WINDOW, len(tokens) // count)][:count]


def configurations(gguf_files: list[Path], is_dense: bool) -> dict[str, list[str]]:
    plugin = ["--moe-placement", "cpu"]
    if is_dense:
        return {f"dense {format}": [*plugin, "--moe-dense", format] for format in ("int8", "int6", "int4")}
    if gguf_files:
        sources = {path.stem: ["--moe-gguf", str(path)] for path in gguf_files}
        plain = {}
    else:
        sources = {format: ["--moe-quantize", format] for format in ("int8", "int4")}
        plain = {"stock": [], "bf16": [*plugin]}
    return plain | {
        f"{name} {precision}": [*plugin, *flags, "--moe-precision", precision]
        for name, flags in sources.items()
        for precision in ("precise", "fast")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gguf", nargs="*", type=Path, help="measure these files instead")
    parser.add_argument("--dense", action="store_true", help="measure --moe-dense instead, with 16-bit experts")
    parser.add_argument("--windows", type=int, default=16)
    arguments = parser.parse_args()
    texts = windows(arguments.windows)
    with tempfile.NamedTemporaryFile("w", prefix="vllm-", suffix=".log", delete=False) as log:
        print(f"{len(texts)} windows of {WINDOW} tokens; the servers log to {log.name}")
        for name, flags in configurations(arguments.gguf, arguments.dense).items():
            with serving("vllm", GRANITE, "--enforce-eager", *flags, log=log, environment=ALL_CORES) as server:
                logprobs = [logprob for text in texts for logprob in server.prompt_logprobs(text)]
            print(f"{name:24} {math.exp(-statistics.fmean(logprobs)):.3f}", flush=True)


if __name__ == "__main__":
    main()
