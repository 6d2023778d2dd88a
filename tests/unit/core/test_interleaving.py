"""Interleaved rows, against figures from ik_llama.cpp's own decoders."""

import dataclasses

import numpy as np
import pytest
import torch

from moe_plugin import Weight
from moe_plugin.checkpoint.gguf.dense.reader import Reader
from moe_plugin.checkpoint.gguf.file import GgufError, GgufFile
from moe_plugin.core import reference
from moe_plugin.core.formats import INTERLEAVED, interleaving
from support import interleaved
from support.models.gguf_files import write_gguf

DOWN = "blk.0.ffn_down_exps.weight"


def decoded(name, data):
    return reference.dequantize(interleaved.weight(name, data[None]), 0).numpy()


@pytest.mark.parametrize("name", INTERLEAVED)
def test_the_values_are_those_of_ik_llama_cpp(name):
    values = decoded(name, interleaved.example(name))
    assert interleaved.fingerprint(values) == pytest.approx(interleaved.TYPES[name][3], abs=2e-6)


def test_two_bits_that_change_places_are_noticed(monkeypatch):
    sources = INTERLEAVED["q6_k_r4"].sources.copy()
    sources[2, [100, 104]] = sources[2, [104, 100]]
    monkeypatch.setitem(INTERLEAVED, "q6_k_r4", dataclasses.replace(INTERLEAVED["q6_k_r4"], sources=sources))
    with pytest.raises(AssertionError):
        test_the_values_are_those_of_ik_llama_cpp("q6_k_r4")


@pytest.mark.parametrize("name", ["q5_0_r4", "iq4_ks_r4", "bf16_r16"])
def test_strides_and_the_size_of_a_batch_change_nothing(name, monkeypatch):
    data = interleaved.random_bytes(name, (48, 256))
    expected = decoded(name, data)
    monkeypatch.setattr(interleaving, "_BYTES_AT_ONCE", data.size * 2 // 3)
    padded = np.concatenate([data, data], axis=1)[:, : data.shape[1]]
    np.testing.assert_array_equal(decoded(name, padded), expected)


@pytest.mark.parametrize(
    ("name", "data"), [("q4_k_r4", torch.zeros(1, 6, 144).byte()), ("bf16_r16", torch.zeros(1, 16, 3).bfloat16())]
)
def test_part_of_a_group_is_refused(name, data):
    with pytest.raises(ValueError, match=f"{name} data: expected N to be a multiple of"):
        Weight(name, data)


@pytest.mark.parametrize("name", ["q8_0_r8", "iq1_m_r4", "bf16_r16"])
def test_a_file_gives_plain_rows(name, tmp_path):
    data = interleaved.random_bytes(name, (2, 32, 256))
    file = GgufFile(write_gguf(tmp_path / "model.gguf", {DOWN: (data, interleaved.TYPES[name][0], 256)}))
    tensor = file.tensors[DOWN]
    expected = np.concatenate([decoded(name, matrix) for matrix in data])
    for count in (1, 19, 100):
        np.testing.assert_array_equal(file.first_rows(tensor, count), expected[:count])
    np.testing.assert_array_equal(tensor.format.decode(file.rows(tensor).flatten(0, 1)), expected)


@pytest.mark.parametrize("name", ["q6_k_r4", "iq4_ks_r4", "iq1_s_r4", "bf16_r16"])
def test_single_rows_of_a_dense_matrix_can_be_picked(name, tmp_path):
    data = interleaved.random_bytes(name, (32, 512))
    type_id = interleaved.TYPES[name][0]
    tensors = {DOWN: (data[None], type_id, 512), "output.weight": (data, type_id, 512)}
    matrix = Reader(GgufFile(write_gguf(tmp_path / "model.gguf", tensors)), reads_data=True).take("output.weight")
    rows = torch.tensor([17, 2, 31, 3, 16])
    share = matrix.index_select(0, rows)[:, 256:]
    expected = decoded(name, data)[rows.numpy(), 256:]
    (weight,), _ = share.packable()
    np.testing.assert_array_equal(reference.dequantize(weight, 0), expected)
    np.testing.assert_array_equal(share.decoded(torch.float64), expected)


def test_a_file_with_part_of_a_group_is_refused(tmp_path):
    tensors = {DOWN: (np.zeros((2, 6, 144), np.uint8), interleaved.TYPES["q4_k_r4"][0], 256)}
    with pytest.raises(GgufError, match="which is not Q4_K_R4"):
        GgufFile(write_gguf(tmp_path / "model.gguf", tensors))
