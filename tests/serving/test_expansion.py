"""Matrices of a GGUF file that the CPU's kernels expand, against the gguf package's decoder."""

import gguf
import numpy as np
import pytest
import torch

from moe_plugin.backends.base import Options
from moe_plugin.checkpoint.gguf.dense.matrix import FileMatrix, StoredRows
from moe_plugin.core.formats import FORMATS
from moe_plugin.serving.dense import expansion


@pytest.mark.parametrize("columns", [slice(None), slice(16, 80)], ids=["whole blocks", "cut blocks"])
def test_the_chosen_matrices_are_expanded_in_bands(columns, monkeypatch):
    monkeypatch.setattr(expansion, "_WEIGHTS_IN_BAND", 40 * 160)
    kind = gguf.GGMLQuantizationType.Q5_0
    data = gguf.quants.quantize(np.random.default_rng(0).standard_normal((101, 160), np.float32), kind)
    matrix = FileMatrix.of(StoredRows(FORMATS["q5_0"], torch.from_numpy(data), scale=2), 160)[:, columns]
    named = [("table", matrix), ("other", matrix)]
    result = dict(expansion.expanding(named, "table".__eq__, Options(dtype=torch.float32)))
    assert type(result["table"]) is torch.Tensor and result["other"] is matrix
    assert np.array_equal(result["table"].numpy(), 2 * gguf.quants.dequantize(data, kind)[:, columns])
