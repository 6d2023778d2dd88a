import pytest

from moe_plugin.engines import ENGINES, parsers
from support.engines.engine import ENGINE, IS_PREVIOUS
from support.engines.model_classes import BY_ENGINE


@pytest.mark.skipif(IS_PREVIOUS, reason="it knows the current release")
def test_the_planner_knows_which_models_the_engine_has():
    engine = ENGINES[ENGINE]
    assert engine.model_classes == BY_ENGINE[ENGINE]()
    for start in (*engine.runs_its_own_experts, *engine.lacks_drafts_of):
        assert any(name.startswith(start) for name in engine.model_classes), start


@pytest.mark.skipif(IS_PREVIOUS, reason="it knows the current release")
def test_the_engine_has_every_parser_that_a_plan_may_name():
    if ENGINE == "vllm":
        from vllm.reasoning import ReasoningParserManager
        from vllm.tool_parsers import ToolParserManager

        tools, reasoning = ToolParserManager.list_registered(), ReasoningParserManager.list_registered()
    else:
        from sglang.srt.function_call.parser_names import TOOL_CALL_PARSER_NAMES
        from sglang.srt.parser.reasoning_parser_names import REASONING_PARSER_NAMES

        tools, reasoning = ["auto", *TOOL_CALL_PARSER_NAMES], ["auto", *REASONING_PARSER_NAMES]
    named = [pair[parsers.ENGINE_ORDER.index(ENGINE)] for pair in parsers.FAMILIES.values()]
    assert {family.tools for family in named} <= set(tools)
    assert {family.reasoning for family in named} <= {"", *reasoning}
