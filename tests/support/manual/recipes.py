"""Generates the parts of the manual that `moe-plugin plan` prints. scripts/write-recipes writes them into the pages."""

import json
import os
import re
import tempfile
import textwrap
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from moe_plugin.cli import plan as plan_command
from support import planning
from support.models.published_configs import FP8, write_config
from support.tools import ROOT

PAGES = ("README.md", "docs/recipes.md")
_GENERATED = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
_FOR_ONE_USER = "--requests 1 --text-only"
# A command must turn the vision encoder off. Its sizes then count for nothing.
_WITH_VISION = {"vision_config": {"hidden_size": 1152}}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: str  # a key of published_configs.CONFIGS
    changes: dict = field(default_factory=dict)


QWEN3 = Checkpoint("Qwen/Qwen3-30B-A3B-FP8", "qwen3-fp8")
QWEN35 = Checkpoint("Qwen/Qwen3.5-35B-A3B", "qwen3.5")
GEMMA = Checkpoint("google/gemma-4-26B-A4B-it", "gemma4", _WITH_VISION)
GPT_OSS = Checkpoint("openai/gpt-oss-120b", "gpt-oss")
QWEN38 = Checkpoint("Qwen/Qwen3.8-Flash-Next", "qwen3.8", _WITH_VISION)
MINIMAX = Checkpoint("MiniMaxAI/MiniMax-M2", "minimax-m2", {"quantization_config": FP8})
KIMI = Checkpoint("moonshotai/Kimi-K2.5", "kimi-k2.5", _WITH_VISION)

# For each size of card, the checkpoints and the options of their plans.
RECIPES = {
    "16G": [
        (QWEN35, "--ram 28G --quantize int4 --dense int8"),
        (GEMMA, "--ram 28G --quantize int4 --dense int8"),
        (GPT_OSS, "--ram 90G"),
    ],
    "24G": [
        (QWEN35, "--ram 60G --quantize int8 --dense int8"),
        (GPT_OSS, "--ram 60G"),
        (QWEN38, "--ram 250G --quantize int4 --dense int8"),
        (MINIMAX, "--ram 250G"),
        (KIMI, "--ram 750G --dense int6"),
    ],
}


def regenerated(page):
    """Return a page's text, with each generated part as `plan` now prints it."""

    def part(match):
        text = _sample() if match[2] == "sample" else "\n".join(_recipe(*row, match[2]) for row in RECIPES[match[2]])
        return match[1] + text + match[3]

    return _GENERATED.sub(part, (ROOT / page).read_text())


def _sample():
    options = "--vram 16G --ram 60G"
    printed = _plan(QWEN3, options)
    *lines, command = (line.rstrip() for line in printed.splitlines() if "an estimate:" not in line)
    return "\n".join(["```console", f"$ moe-plugin plan {QWEN3.name} {options}", *lines, _wrapped(command), "```\n"])


def _recipe(checkpoint, options, vram):
    options = f"--vram {vram} {options} {_FOR_ONE_USER}"
    plan = json.loads(_plan(checkpoint, f"{options} --json"))
    assert plan["fits"], (checkpoint.name, options, plan["remedies"])
    held = plan["experts"] if plan["placement"] == "gpu" else plan["gpu_experts"]
    return (
        f"**{checkpoint.name.partition('/')[2]}** takes {plan['ram']['needed'] / planning.GIB:.0f} GiB of RAM. "
        f"The GPU holds {held} of each layer's {plan['experts']} experts.\n\n"
        f"```sh\nmoe-plugin plan {checkpoint.name} {options}\n{_wrapped(plan['command'])}\n```\n"
    )


def _wrapped(command):
    """Return a command on several lines, which break only before an option."""
    unbreakable = re.sub(r" (?!--)", "\0", command)
    lines = textwrap.wrap(unbreakable, 110, break_long_words=False, break_on_hyphens=False)
    return " \\\n  ".join(lines).replace("\0", " ")


def _plan(checkpoint, options):
    """Return what `plan` prints for the checkpoint's config, under its name, and with no measurement of this CPU."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(plan_command, "decode_gb_per_s", return_value=60.0),
        mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True),
        mock.patch.dict(os.environ, COLUMNS="120"),
    ):
        folder = Path(scratch).resolve() / checkpoint.name
        folder.parent.mkdir()
        write_config(folder, checkpoint.config, **checkpoint.changes)
        result = planning.invoke(folder, f"{options} --engine vllm")
    assert result.exit_code == 0, result.stderr
    return result.stdout.replace(str(folder), checkpoint.name)


if __name__ == "__main__":
    for name in PAGES:
        (ROOT / name).write_text(regenerated(name))
