"""SGLang's own MoE methods are never built: the plugin goes by the quantization config that would choose one.

Every such config, and every kind of MoE layer, has been read. A new one fails here.
"""

from types import SimpleNamespace

import pytest

from moe_plugin.util.errors import PluginError
from moe_plugin_sglang import method
from moe_plugin_sglang.layers import CHECKPOINT_CONFIGS
from support.engines.engine import assert_lists
from support.engines.engine_classes import subclasses

# For other vendors' devices, for quantizing while loading, or for a format or an export that docs/formats.md lacks.
REFUSED = """
    AWQXPUConfig BitsAndBytesConfig BlockInt8Config ExpertPackConfig GGUFConfig GPTQAscendConfig
    GPTQXPUConfig HummingConfig HummingLayerQuantizationConfig Inkling2QuantConfig
    InklingModelOptNvfp4Config MlxQuantizationConfig ModelOptQuantConfig ModelSlimConfig
    MoeWNA16Config Mxfp4W4A4Config Mxfp4W4A8Config NvFp4OnlineConfig PetitNvFp4Config QuarkInt4Fp8Config
    QuarkMxfp8BaseConfig W4AFp8Config W8A8Fp8Config W8A8Int8Config _KdaFp8Config _ModelOptFp4OnlineConfig
""".split()  # noqa: SIM905


def test_every_quantization_is_either_taken_over_or_refused():
    assert_lists([*CHECKPOINT_CONFIGS, *REFUSED], subclasses("sglang.srt", "QuantizationConfig"))


def test_the_only_other_layers_are_for_all_to_all_shared_experts_or_a_method_of_their_own():
    assert_lists({"DeepEPMoE", "InklingSharedFusedMoE", "MuseSpark1xInt4Experts"}, subclasses("sglang.srt", "FusedMoE"))


@pytest.mark.parametrize("name", [*REFUSED, "NextReleasesConfig"])
def test_a_quantization_that_is_not_taken_over_is_refused_by_name(name):
    layer = SimpleNamespace(quant_config=type(name, (), {})(), layer_name="layers.0")
    with pytest.raises(PluginError, match=f"layers.0, which the engine loads with {name}, is not supported"):
        method.method_class()(None, {}).create_weights(layer, None, with_bias=False)
