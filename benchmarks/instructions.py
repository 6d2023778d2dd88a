"""Counts the instructions in the CUDA kernels' inner loops, from their machine code. It needs no GPU.

A loop may branch, as on the precision. Of the ways through it that do the products of `fast`, the longest is counted.
"""

import argparse
import dataclasses
import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from moe_plugin.backends.cuda.compiling import libraries, toolkit
from moe_plugin.core import samples
from moe_plugin.core.formats import FORMATS, STEP_COLUMNS
from moe_plugin.jit.cache import SOURCE_ROOT

# With the bytes that each stores for a step of one row.
FORMAT_BYTES = {"int4": 18, "fp8": 32, "mxfp4": 17, "nvfp4": 18, "q4_k": 18, "q6_k": 26.25}
STEP_PRODUCTS = STEP_COLUMNS**3
THREAD_ROWS = 4
_LINE = re.compile(r"(?P<label>\.L\w+):|\s+/\*[0-9a-f]+\*/\s+(?P<guard>@!?U?P\w+ )?\s*(?P<name>\S+)(?P<rest>.*);")


@dataclasses.dataclass(frozen=True)
class Instruction:
    name: str
    target: int | None  # of a branch
    may_go_on: bool


def kernels_in(listing: str) -> Iterator[tuple[str, list[Instruction]]]:
    for section in re.split(r"\.section\s+\.text\.", listing)[1:]:
        lines: list[re.Match[str]] = []
        places = {}
        for line in filter(None, map(_LINE.match, section.splitlines())):
            if line["label"]:
                places[line["label"]] = len(lines)
            else:
                lines.append(line)
        code = []
        for line in lines:
            target = re.search(r"`\((\.L\w+)\)", line["rest"]) if line["name"].startswith("BRA") else None
            is_conditional = bool(line["guard"]) or "," in line["rest"] or ".DIV" in line["name"]
            code.append(Instruction(line["name"], places[target[1]] if target else None, not target or is_conditional))
        yield section.partition(",")[0], code


def ways_through_loops(code: list[Instruction], work: Callable[[str], int]) -> dict[int, int]:
    """By the work that a round of an innermost loop does, the most instructions that it takes."""
    loops = [(each.target, end) for end, each in enumerate(code) if each.target is not None and each.target < end]
    longest: dict[int, int] = {}
    for start, end in loops:
        if any(start < inner_start and inner_end < end for inner_start, inner_end in loops):
            continue
        ways: dict[int, dict[int, int]] = {start: {0: 0}}
        for place, each in enumerate(code[start : end + 1], start):
            for done, length in ways.get(place, {}).items():
                for successor in (each.target, place + 1 if each.may_go_on or place == end else None):
                    if successor is not None and successor > place:
                        own, total = ways.setdefault(successor, {}), done + work(each.name)
                        own[total] = max(own.get(total, 0), length + 1)
        for done, length in ways.get(end + 1, {}).items():
            longest[done] = max(longest.get(done, 0), length)
    return longest


def tensor_products(name: str) -> int:
    shape = re.match(r"[IH]MMA\.168(\d+)", name)
    return 16 * 8 * int(shape[1]) if shape else 0


def decode_instructions(code: list[Instruction], is_float: bool) -> int:
    """For one step of a thread. Float formats also scale its rows' sums."""
    products = THREAD_ROWS * STEP_COLUMNS
    if is_float:
        return ways_through_loops(code, lambda name: name.startswith("FFMA"))[products + THREAD_ROWS]
    return ways_through_loops(code, lambda name: 4 * name.startswith("IDP"))[products]


def between_chunks(code: list[Instruction]) -> int:
    """What the loop around the products' own adds: a wait, a barrier, copies and prefetches."""
    products = [place for place, each in enumerate(code) if tensor_products(each.name)]
    spans = [(each.target, end) for end, each in enumerate(code) if each.target is not None]
    inner, outer = sorted(end - start for start, end in spans if start <= products[0] and products[-1] < end)[:2]
    return outer - inner


def count(name: str, architecture: int, source: Path, disassembler: str) -> dict[str, float]:
    library = libraries.codec_library(architecture, samples.usual_encoding(FORMATS[name]).codec)
    nvcc = toolkit.find_toolkit(architecture) or sys.exit(f"There is no nvcc. {toolkit.REMEDY}")
    with tempfile.TemporaryDirectory() as folder:
        flags = (f"-I{source}", *library.kernel_flags, "--keep", f"--keep-dir={folder}")
        nvcc.compile(source / library.kernels, [architecture], flags, Path(folder) / "kernels.o")
        listing = subprocess.check_output([disassembler, "-c", next(Path(folder).glob("*.cubin"))], text=True)
    counts: dict[str, float] = {}
    for kernel, code in kernels_in(listing):
        if "multiply_few" in kernel:
            step = decode_instructions(code, FORMATS[name].multiplies_floats)
            counts["decode, a byte"] = round(step / (THREAD_ROWS * FORMAT_BYTES[name]), 2)
        elif "multiply_many" in kernel:
            counts["plain, a step"] = ways_through_loops(code, tensor_products)[STEP_PRODUCTS]
        else:
            products, length = max(ways_through_loops(code, tensor_products).items())
            steps = products // STEP_PRODUCTS
            counts[f"pipelined by {steps * STEP_COLUMNS}, a step"] = round(length / steps)
            counts[f"pipelined by {steps * STEP_COLUMNS}, between chunks"] = between_chunks(code)
    return dict(sorted(counts.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, default=89, help="the compute capability, by default 89")
    parser.add_argument("--format", action="append", choices=FORMAT_BYTES, help="repeatable; by default all")
    parser.add_argument("--source", type=Path, default=SOURCE_ROOT, help="another checkout's csrc, to compare with")
    arguments = parser.parse_args()
    disassembler = shutil.which("nvdisasm") or sys.exit("Put nvdisasm on PATH: it is in pip's nvidia-cuda-nvdisasm.")
    for name in arguments.format or FORMAT_BYTES:
        print(json.dumps({"format": name, **count(name, arguments.arch, arguments.source.resolve(), disassembler)}))


if __name__ == "__main__":
    main()
