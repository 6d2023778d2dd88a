"""LoRA adapters beside the plugin's experts."""

import re

import pytest

from support.engines import engine, lora_adapters
from support.engines.engine import ENGINE
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.processes import EngineError

# Not kv_b_proj, whose adapters vLLM gets wrong on a CPU, with or without the plugin.
ATTENTION, EXPERTS = r"self_attn\.(?!kv_b)\w+_proj(_with_mqa)?$", r"\.experts\."
# Their projections have the same names as those of the routed experts. Only vLLM adapts a router.
DENSE_BLOCKS = r"mlp\.(shared_experts\.)?\w+_proj$" + r"|mlp\.gate$" * (ENGINE == "vllm")
LATENT_ATTENTION = pytest.mark.skipif(ENGINE == "sglang", reason="its LoRA then needs Triton")
REFUSAL = r"moe-plugin: the LoRA adapter tuned-experts changes routed experts \(.*\.experts\..*Merge it"


@pytest.mark.parametrize(
    ("architecture", "ranks"),
    [
        ("glm", {}),
        pytest.param("glm", {"tp": 2}, marks=pytest.mark.exhaustive),
        pytest.param("glm", {"ep": 2}, marks=pytest.mark.exhaustive),
        pytest.param(
            "glm", {"moe": {"dense": "int8", "precision": "precise"}}, marks=pytest.mark.exhaustive, id="dense"
        ),
        pytest.param("deepseek", {}, marks=[pytest.mark.exhaustive, LATENT_ATTENTION]),
    ],
)
def test_adapters_match_their_merged_models_and_one_of_experts_is_refused(architecture, ranks, tiny, tmp_path):
    model = tiny(architecture)
    first = lora_adapters.build(model, tmp_path / "first", ATTENTION)
    later = lora_adapters.build(model, tmp_path / "later", f"o_proj|{DENSE_BLOCKS}")
    lora_adapters.write(refused := tmp_path / "tuned-experts", lora_adapters.shapes_of(model, f"o_proj|{EXPERTS}"))
    result = engine.run(model.folder, PROMPT, adapters=[first.folder, refused, later.folder], **ranks)
    assert re.search(REFUSAL, result.logprobs.pop("tuned-experts"))
    expected = {"first": first.logprobs, "later": later.logprobs, None: model.logprobs}
    assert result.logprobs.keys() == expected.keys() and result.reports
    for name, actual in result.logprobs.items():
        for other, logprobs in expected.items():
            error = disagreement(actual, logprobs)
            assert error <= AGREEMENT if other == name else error > 3 * AGREEMENT, (name, other)


@pytest.mark.exhaustive
def test_an_adapter_of_experts_stops_the_start(tiny, tmp_path):
    model = tiny("glm")
    lora_adapters.write(refused := tmp_path / "tuned-experts", lora_adapters.shapes_of(model, EXPERTS))
    with pytest.raises(EngineError, match=REFUSAL):
        engine.run(model.folder, PROMPT, adapters=[refused])


@pytest.mark.skipif(ENGINE != "vllm", reason="SGLang has no name for them")
@pytest.mark.exhaustive
def test_the_experts_cannot_be_named_as_a_target(tiny):
    with pytest.raises(EngineError, match="--lora-target-modules names the routed experts"):
        engine.run(tiny("glm").folder, PROMPT, enable_lora=True, lora_target_modules=["o_proj", "experts"])
