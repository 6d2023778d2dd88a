"""--moe-store through each real engine."""

import re
import shutil

import pytest

from support.engines import engine
from support.models import tiny_models
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement


@pytest.mark.parametrize(
    ("architecture", "dialect", "options"),
    [("deepseek", "ct-int4", {}), pytest.param("qwen3", "fp8", {"tp": 2}, marks=pytest.mark.exhaustive)],
    ids=["one-rank", "two-ranks"],
)
def test_a_restart_with_part_of_the_experts_in_ram_gives_the_same_logprobs(
    architecture, dialect, options, tiny, tmp_path
):
    model, moe = tiny(architecture, dialect), {"store": tmp_path / "store"}
    first = engine.run(model.folder, PROMPT, moe, **options)
    assert disagreement(first.logprobs, model.logprobs) <= AGREEMENT
    assert "room for experts in RAM" in first.log and "moe-plugin: packing" in first.log
    second = engine.run(model.folder, PROMPT, moe | {"ram": "60%"}, **options)
    assert second.logprobs == first.logprobs and "moe-plugin: packing" not in second.log
    assert len(re.findall(r"has (\d+) of \1 layers", second.log)) == options.get("tp", 1)
    assert all(int(slots) < 0.6 * int(all) for slots, all in re.findall(r"slots for (\d+) of (\d+)", second.log))


@pytest.mark.exhaustive
def test_a_checkpoint_that_is_changed_in_place_is_packed_again(tiny, tmp_path):
    model, moe = tiny("qwen3"), {"store": tmp_path / "store"}
    folder = shutil.copytree(model.folder, tmp_path / "model")
    engine.run(folder, PROMPT, moe)
    zeroed = tiny_models.rewritten(folder, tmp_path / "zeroed", tiny_models.zero_experts)
    shutil.copyfile(zeroed / "model.safetensors", folder / "model.safetensors")
    assert engine.run(folder, PROMPT, moe).logprobs == engine.run(zeroed, PROMPT).logprobs
