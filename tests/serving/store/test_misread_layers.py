"""Stores that release 0.1.0 wrote from a checkpoint that it read wrongly."""

from unittest.mock import patch

import pytest
import torch
from safetensors.torch import save_file

from support.models.checkpoints import DIALECTS, _gptq
from support.oracle import TOLERANCE
from support.serving.stores import Model


def serve_as_released(model):
    """Its files lack the mark of a later release."""
    with patch("moe_plugin.serving.store.layers.READ_RIGHTLY", ""):
        model.serve()


def with_a_zero_point_of_0(write, shape, row):
    """It is in the last group of the matrices of that shape."""

    def written(matrix):
        if matrix.shape == shape:
            matrix = matrix.clone()
            matrix[row, -1] = 100
        return write(matrix)

    return written


@pytest.mark.parametrize(
    ("bits", "group", "shape", "row", "is_misread"),
    [
        (4, 128, (256, 176), 254, True),  # whose short last group makes blocks of 16 columns, an odd number of them
        (4, 128, (176, 256), 3, True),
        (4, 128, (176, 256), 7, False),
        (8, 128, (176, 256), 170, True),
        (8, 128, (256, 176), 3, False),
    ],
)
def test_a_layer_is_packed_again_only_if_a_zero_point_has_borrowed(bits, group, shape, row, is_misread, tmp_path, log):
    write, config = _gptq(bits, group, symmetric=False)
    model = Model(tmp_path, (f"int{bits}", with_a_zero_point_of_0(write, shape, row), config), intermediate=176)
    serve_as_released(model)
    layers = model.serve(precision="precise")
    assert model.found == (0 if is_misread else 3) and ("zero points one too low" in log.text) == is_misread
    assert model.checkpoint.layer.error(layers[0], *model.batch) <= TOLERANCE["precise"]
    model.serve()
    assert model.found == 3


@pytest.mark.parametrize(("stale", "found"), [(1.0, 3), (2.0, 2)])
def test_a_layer_is_packed_again_if_the_checkpoint_has_differing_copies_of_its_experts(stale, found, tmp_path):
    model = Model(tmp_path, DIALECTS["ct-int4"])
    name = "model.layers.1.mlp.experts.0.up_proj.weight_scale"
    for file, value in (("a", 1.0), ("b", stale)):
        save_file({name: torch.tensor(value)}, model.folder / f"{file}.safetensors")
    serve_as_released(model)
    model.serve()
    assert model.found == found
    model.serve()
    assert model.found == 3
