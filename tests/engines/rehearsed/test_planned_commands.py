"""The command that `plan` prints for each option that changes a sum, rehearsed and compared with the plan.

A rehearsal has one rank, so --tp and --pp are left out.
"""

import re
import shlex

import numpy as np
import pytest

from moe_plugin.cli import plan as command
from moe_plugin.util.amounts import parse_size
from support.engines.engine import ENGINE
from support.engines.rehearsals import rehearse
from support.models.checkpoints import DIALECTS
from support.models.gguf_files import write_gguf
from support.models.servable_configs import write_servable
from support.planning import GIB, invoke, plan
from support.selection.marks import exhaustive_except

FEW_GRAPHS = {"vllm": "--max-cudagraph-capture-size 4", "sglang": "--cuda-graph-max-bs-prefill 4"}[ENGINE]
WEIGHTS = ("dense weights", "rearranged weights", "rotary tables", "vision tower", "draft model")
# Embeddings stay in 16 bits, and in a model of few layers they would hide what happens to the rest.
FEW_WORDS = {"vocab_size": 1024, "max_position_embeddings": 4096}
LONG = {"max_position_embeddings": 262144}
SMALL_EXPERTS = {"num_experts": 32, "moe_intermediate_size": 512}
SMALL_CARD = "--vram 5G --context 4096"


def only_experts_in(dialect):
    return FEW_WORDS | {"quantization_config": DIALECTS[dialect][2] | {"dynamic": {"-:.*(self_attn|gate$)": {}}}}


# The model, its layers and changes to its config; the options of both plans; and the option that is tested.
ROWS = {
    "dense of 16 bits": ("qwen3", 2, FEW_WORDS, SMALL_CARD, "--dense fp8"),
    "dense beside linear attention": ("qwen3-next", 4, FEW_WORDS, "--vram 8G --context 4096", "--dense fp8"),
    "dense beside compressed-tensors": ("kimi-k2.5", 2, FEW_WORDS, "--vram 8G --context 4096", "--dense fp8"),
    "dense beside gptq": ("qwen3", 2, only_experts_in("gptq"), SMALL_CARD, "--dense fp8"),
    "dense beside a hidden scheme": ("qwen3", 2, only_experts_in("gptq-zero"), SMALL_CARD, "--dense fp8"),
    "dense beside mxfp4": ("gpt-oss", 2, {"vocab_size": 1024}, "--vram 6G --context 4096", "--dense fp8"),
    "dense packed": ("qwen3", 2, {}, "--vram 6G --context 4096", "--dense int6"),
    "text-only": ("qwen3.5", 4, {}, "--vram 12G --context 4096", "--text-only"),
    "vram": ("qwen3", 4, {}, "--vram 9G --context 4096", "--vram 7G"),
    "ram": ("qwen3", 8, {}, "--vram 12G --context 4096", "--ram 10G"),
    "context": ("qwen3", 8, LONG, "--vram 12G --context 4096", "--context 128k"),
    "kv-cache": ("qwen3", 8, LONG, "--vram 12G --context 250k", "--kv-cache fp8"),
    "quantize": ("qwen3", 2, SMALL_EXPERTS | FEW_WORDS, SMALL_CARD, "--quantize int4"),
    "store": ("qwen3", 8, {}, "--vram 8G --context 4096 --ram 8G", "--store {folder}/store"),
    "draft": ("glm", 2, FEW_WORDS, "--vram 10G --context 4096", "--draft"),
    "gguf": ("qwen3", 2, SMALL_EXPERTS | FEW_WORDS, SMALL_CARD, "--gguf {folder}/experts.gguf"),
    "recode": ("qwen3", 2, SMALL_EXPERTS | FEW_WORDS, SMALL_CARD + " --gguf {folder}/experts.gguf", "--recode"),
}
REFUSED = {"vllm": (), "sglang": ("dense beside gptq", "dense beside a hidden scheme", "dense beside mxfp4")}[ENGINE]


def write_experts(path):
    """Zeros in IQ2_XXS, which has 66 bytes for 256 weights."""
    shapes = {"gate": (512, 2048), "up": (512, 2048), "down": (2048, 512)}
    tensors = {
        f"blk.{layer}.ffn_{name}_exps.weight": (np.zeros((32, rows, columns // 256 * 66), np.uint8), "IQ2_XXS")
        for layer in range(2)
        for name, (rows, columns) in shapes.items()
    }
    write_gguf(path, tensors)


def disagreements(planned, report):
    """The sums in which a plan is not what a rehearsal took, each with both figures."""
    parts = planned["vram"]["parts"]
    sizes = re.findall(r"RAM has slots .*, in (.*)", report.log) or re.findall(r"took over .*, (.*) of RAM", report.log)
    in_ram = sum(parse_size("RAM", size) for size in sizes)
    tables = parts["rotary tables"]  # which vLLM has in twice that size for some families
    # The server gives the experts whatever its estimates leave, and the engine gives the cache the rest.
    slack = GIB // 2 if planned["placement"] == "hybrid" else 0
    sums = {
        "weights": (sum(parts.get(name, 0) for name in WEIGHTS), report.vram["dense weights"], tables),
        "experts in VRAM": (parts.get("experts", 0), report.vram["experts"], slack),
        "experts in RAM": (planned["ram"]["parts"].get("experts", 0), in_ram, 0 if planned["adapt"] else slack),
        "context": (planned["context"], report.context, 0),
        "KV cache": (parts["KV cache"], min(parts["KV cache"], report.vram["KV cache"]), 0),
    }
    return {
        name: (expected, taken)
        for name, (expected, taken, allowed) in sums.items()
        if abs(taken - expected) > 0.04 * expected + allowed
    }


@pytest.mark.exhaustive(except_on="sglang")
@pytest.mark.parametrize("row", exhaustive_except(ROWS, "dense of 16 bits"))
def test_the_printed_command_takes_what_was_planned(row, tmp_path, monkeypatch):
    name, layers, changes, common, option = ROWS[row]
    monkeypatch.setattr(command, "decode_gb_per_s", lambda _: 100.0)
    monkeypatch.setattr(command.drive, "gb_per_s", lambda _: 5.0)
    monkeypatch.setattr(command.drive, "is_in_ram", lambda _: False)
    monkeypatch.setattr(command.entry, "free_bytes", lambda _: 1024 * GIB)
    model = write_servable(tmp_path / name, name, layers, **changes)
    without = f"--engine {ENGINE} --ram 4T {common}".format(folder=tmp_path)
    flags = f"{without} {option.format(folder=tmp_path)}"
    if "--gguf" in flags:
        write_experts(tmp_path / "experts.gguf")
    if row in REFUSED:
        assert "Use --dense int8, or --engine vllm" in invoke(model, flags).stderr
        return
    planned = plan(model, flags)
    assert planned["fits"]
    words = shlex.split(planned["command"])
    printed = shlex.join(words[words.index("--moe-placement") :])
    report = rehearse(model, f"{printed} {FEW_GRAPHS}", vram_gib=planned["vram"]["available"] / GIB)
    assert not disagreements(planned, report)
    assert disagreements(plan(model, without), report), "the comparison would not notice if the option did nothing"
