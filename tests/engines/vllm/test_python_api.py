from support.engines import engine
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement


def test_additional_config_alone_turns_the_plugin_on(tiny):
    model, settings = tiny("qwen3"), {"placement": "cpu", "quantize": "int8", "isa": "portable"}
    result = engine.run(model.folder, PROMPT, {"placement": ""}, additional_config={"moe_plugin": settings})
    assert result.kernels == {"int8/portable/fast"} and disagreement(result.logprobs, model.logprobs) <= AGREEMENT
