"""Dense weights that an engine has no kernel for."""

import pytest
import torch

from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.sizes import WeightSizes
from moe_plugin.serving.dense.hidden_quantization import expanded
from moe_plugin.util.errors import PluginError
from support.models.checkpoints import DIALECTS

MODULE, EXPERT = "model.layers.0.self_attn.o_proj", "model.layers.0.mlp.experts.0.up_proj"
EXPANDED = ["gptq-zero", "awq-int8", "auto-round-zero", "modelopt-fp8-blocks", "gptqmodel-fp8"]
EXPANDED += [name for name in DIALECTS if name.startswith("quark")]
MATRIX = torch.randn(64, 256, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dialect", EXPANDED)
def test_they_become_the_values_that_were_written_and_all_else_passes(dialect):
    _, write, config = DIALECTS[dialect]
    tensors, values = write(MATRIX)
    others = {f"{EXPERT}.{suffix}": each for suffix, each in tensors.items()}
    others |= {f"{MODULE}.bias": torch.ones(64), "model.norm.weight": torch.ones(64)}
    stored = {f"{MODULE}.{suffix}": each for suffix, each in (tensors | {"input_scale": torch.ones(())}).items()}
    result = dict(
        expanded([*reversed(stored.items()), *others.items()], Quantization(config, torch.half), torch.float32)
    )
    torch.testing.assert_close(result.pop(f"{MODULE}.weight"), values, rtol=1e-6, atol=0)
    assert result.keys() == others.keys() and all(result[name] is others[name] for name in others)


@pytest.mark.parametrize(
    ("written", "stated", "changes", "message"),
    [
        ("gptq-zero", "gptq", {}, "qzeros holds zero points"),
        ("gptq-zero", "gptq-zero", {"g_idx": torch.arange(256) % 2}, "g_idx shows activation ordering"),
        ("fp8", "bf16", {}, "holds codes of torch.float8_e4m3fn"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(written, stated, changes, message):
    tensors = DIALECTS[written][1](MATRIX)[0] | changes
    stored = [(f"{MODULE}.{suffix}", tensor) for suffix, tensor in tensors.items()]
    with pytest.raises(PluginError, match=message):
        list(expanded(stored, Quantization(DIALECTS[stated][2], torch.half), torch.half))


@pytest.mark.parametrize(
    ("dialect", "expands"), [("gptq", False), ("gptq-zero", True), ("awq-int8", True), ("quark-mxfp4", True)]
)
def test_the_plan_counts_them_in_16_bits(dialect, expands):
    _, write, config = DIALECTS[dialect]
    sizes = {"hidden_size": 256, "vocab_size": 8, "num_hidden_layers": 1, "num_attention_heads": 4, "num_experts": 1}
    model = Architecture.parse(
        sizes | {"num_experts_per_tok": 1, "intermediate_size": 64, "quantization_config": config}
    )
    tensors = {
        f"{module}.{suffix}": each.nbytes for suffix, each in write(MATRIX)[0].items() for module in (MODULE, EXPERT)
    }
    dense = WeightSizes.of_headers(model, tensors | {"model.embed_tokens.weight": 0}).dense
    assert (sum(dense.values()) == 2 * MATRIX.numel()) == expands
    plain = Architecture.parse({**model.values, "quantization_config": None})
    assert (WeightSizes.guess(model).dense == WeightSizes.guess(plain).dense) == expands
