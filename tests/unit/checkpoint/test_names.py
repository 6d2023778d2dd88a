"""What a tensor's name says of its layer, and of whether it is a routed expert's."""

import pytest

from moe_plugin.checkpoint import names


@pytest.mark.parametrize(
    ("name", "under_layers", "under_any_list"),
    [
        ("model.layers.12.mlp.experts.3.up_proj.weight", 12, 12),
        ("layers.0.experts", 0, 0),
        ("transformer.blocks.7.ffn.experts", None, 7),
        ("model.mtp_layers.1.mlp.experts", None, 1),
        ("encoders.2.layers.5.mlp", 5, 2),
        ("qwen3.lm_head.weight", None, None),
    ],
)
def test_the_number_of_a_layer(name, under_layers, under_any_list):
    assert names.layer(name) == under_layers
    assert names.split_at_layer(name, lists=None)[0] == under_any_list


def test_an_unknown_name_may_be_an_experts_but_not_surely():
    name = "thinker.model.layers.3.mlp.experts.0.fc1.weight"
    assert names.experts_module(name) == "thinker.model.layers.3.mlp.experts"
    assert not names.is_surely_routed(name)
