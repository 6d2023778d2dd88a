"""On CUDA the plugin applies routed_scaling_factor, and elsewhere these models do. Their blocks run both ways here."""

import ast
import functools
from pathlib import Path

import pytest
import sglang

from support.engines import engine
from support.selection.marks import exhaustive_row


@pytest.mark.parametrize("architecture", ["deepseek", "glm"])
@pytest.mark.parametrize(
    ("model_on_cuda", "plugin_on_cuda"), [(True, True), (True, False), exhaustive_row(False, True)]
)
def test_the_factor_is_applied_once_when_both_take_the_same_branch(architecture, model_on_cuda, plugin_on_cuda, tiny):
    prepare = functools.partial(engine.offline.scale_as_on_cuda, model_on_cuda, plugin_on_cuda)
    error = engine.block_error(tiny(architecture, "fp8"), prepare=prepare)
    assert error <= engine.BLOCK_TOLERANCE if model_on_cuda == plugin_on_cuda else error > 0.3


# Each has been read: on CUDA, with the standard dispatcher, none applies the factor that it hands to its experts.
HAND_IT_ON = """
    BailingMoE BailingMoESparseMoeBlock BeamMoE DeepseekV2MoE Dots3MoE Glm4MoeLiteSparseMoeBlock Glm4MoeSparseMoeBlock
    HYV4FlashMoE KimiK3MoE KimiMoE LLaDA2MoeSparseMoeBlock MiMoV2MoE MiniCPM5Moe NemotronHMoE NemotronShortcutMoE
""".split()  # noqa: SIM905


def test_every_block_that_hands_the_factor_to_its_experts_has_been_read():
    texts = (path.read_text() for path in (Path(sglang.__file__).parent / "srt/models").rglob("*.py"))
    classes = (each for text in texts if "routed_scaling_factor=" in text for each in ast.parse(text).body)
    found = {
        each.name
        for each in classes
        for node in ast.walk(each)
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "self.experts"
        if any(keyword.arg == "routed_scaling_factor" for keyword in getattr(node.value, "keywords", ()))
    }
    engine.assert_lists(HAND_IT_ON, found)
