"""Every MoE method of vLLM's has been read, and is either taken over or refused. A new one fails here."""

from types import SimpleNamespace

import pytest
from vllm.model_executor.layers.fused_moe import RoutedExperts

from moe_plugin.util.errors import PluginError
from moe_plugin_vllm import worker
from moe_plugin_vllm.layers import CHECKPOINT_METHODS, REPLACED_METHODS
from support import engine, tiny_models
from support.engine_classes import subclasses
from support.processes import EngineError

REFUSED = {
    "bases and wrappers, which no config chooses": """
        CompressedTensorsMoEMethod FusedMoEModularMethod OnlineMoEMethodBase QuarkMoEMethod _Fp8OnlineMoEBase""",
    "they quantize while loading": """
        Fp8BlockExpertsAsMxfp4FusedMoE Fp8PerBlockOnlineMoEMethod Fp8PerTensorOnlineMoEMethod Fp8PtpcOnlineMoEMethod
        HummingMoEMethod Int4PerGroup32OnlineMoEMethod Int8OnlineMoEMethod LutBOnlineMoEMethod Mxfp4OnlineMoEMethod
        Mxfp8OnlineMoEMethod Nvfp4OnlineMoEMethod""",
    "a format or an export that docs/formats.md lacks": """
        CompressedTensorsW4A8Fp8MoEMethod CompressedTensorsW4A8Int8MoEMethod ModelOptBlockQuantMoEMethod
        ModelOptInt8PbWoMoEMethod""",
    "for the configs of AutoRound and Quark, which are never asked for a method": """
        INCMxfp4MoEMethod INCMxfp8MoEMethod QuarkNvfp4MoEMethod QuarkOCP_MX_MoEMethod
        QuarkW4A16Int4MoEMethod QuarkW4A8Fp8MoEMethod QuarkW8A8Fp8MoEMethod QuarkW8A8Int8MoEMethod
        QuarkW8A8Mxfp8MoEMethod""",
    "it rearranges weights, where Marlin would not run them": "MoeWNA16Method",
    "for AMD's or Intel's GPUs": """
        CompressedTensorsW4A16FlydslMoEMethod DeepseekV4HeterogeneousMxfp4MoEMethod INCARKWNA16MoEMethod""",
    "one family's own way of running experts": """
        MuseSparkFp8FusedMoE MuseSparkModelOptNvFp4FusedMoE MuseSparkOnlineMXFP4FusedMoE MuseSparkQuarkOCPMXFusedMoE
        MuseSparkQuarkW8A8Fp8FusedMoE MuseSparkUnquantizedFusedMoE NemotronShortcutMoEMethod
        NemotronShortcutModelOptMxfp8MoEMethod NemotronShortcutModelOptNvFp4MoEMethod""",
}
REFUSED_METHODS = " ".join(REFUSED.values()).split()


def test_every_method_is_either_taken_over_or_refused():
    listed = [*CHECKPOINT_METHODS, *REPLACED_METHODS, *REFUSED_METHODS]
    engine.assert_lists(listed, subclasses("vllm", "FusedMoEMethodBase"))


@pytest.mark.parametrize("name", [*REFUSED_METHODS, "NextReleasesMoEMethod"])
def test_a_method_that_is_not_taken_over_is_refused_by_name(name, monkeypatch):
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", lambda *_: type(name, (), {})())
    monkeypatch.setattr(worker, "describe_layer", lambda *_, **__: None)
    monkeypatch.setattr(worker, "is_left_to_the_dialects", lambda *_: False)
    monkeypatch.setattr(worker, "read_quantization", lambda _: None)
    config = SimpleNamespace(model_config=None, lora_config=None, load_config=SimpleNamespace(load_format="auto"))
    with (
        worker.Worker(config, 0, None).replacing_moe_methods(SimpleNamespace(reads_gguf=bool), None),
        pytest.raises(PluginError, match=f"layers.0, which the engine loads with {name}, is not supported"),
    ):
        RoutedExperts._get_quant_method(None, "layers.0", None, None)


def test_an_activation_that_the_transformers_back_end_would_take_for_silu_is_refused(tiny, tmp_path):
    folder = tiny_models.reconfigured(tiny("hunyuan").folder, tmp_path / "m", hidden_act="gelu")
    with pytest.raises(EngineError, match=r"plain silu, through transformers, but the config has .*gelu"):
        engine.run(folder, tiny_models.PROMPT)
