"""Each dialect against the test's own writer of that kind of checkpoint."""

import dataclasses

import pytest
import torch

from moe_plugin.checkpoint.dialects.base import UNREAD
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.rules.quantization import DIALECTS as CLASSES
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.core import reference
from moe_plugin.util.errors import PluginError
from support.models.checkpoints import DIALECTS
from support.serving.loading import Checkpoint

MODULE = "model.layers.0.mlp.experts.0.up_proj"
WITH_SHORT_GROUPS = [(name, 320) for name in ("gptq", "gptq-g256", "gptq-zero", "gptq-int8", "awq", "fp8")]
WITH_SHORT_GROUPS += [(name, 336) for name in ("gptq-int8-zero", "awq-int8", "quark-uint4")]


def dialect_of(name):
    return Quantization(DIALECTS[name][2], torch.float16 if name == "fp16" else torch.bfloat16).of(MODULE)


@pytest.mark.parametrize(("name", "columns"), [*((name, 256) for name in DIALECTS), *WITH_SHORT_GROUPS])
def test_it_declares_sizes_and_reads_what_was_written(name, columns):
    format, write, _ = DIALECTS[name]
    matrix = torch.randn(48, columns, generator=torch.Generator().manual_seed(0)) * torch.linspace(1, 9, columns)
    tensors, values = write(matrix)
    dialect = dialect_of(name)
    declared = dialect.declare(1, 48, columns)
    own_names = {stored.alias: suffix for suffix, stored in dialect.tensors.items() if suffix not in tensors}
    tensors = {own_names.get(suffix, suffix): each[None] for suffix, each in tensors.items() if suffix not in UNREAD}
    assert {key: each.squeeze().shape for key, each in declared.items()} == {
        key: each.squeeze().shape for key, each in tensors.items()
    }
    assert (dialect.format, dialect.refusal(columns)) == (format, None)
    assert dialect.source_bytes(48, columns) == sum(each.nbytes for each in tensors.values())
    weight = dialect.read(
        {suffix: each.reshape(declared[suffix].shape) for suffix, each in tensors.items()}, columns, None
    )
    torch.testing.assert_close(reference.dequantize(weight, 0), values.double(), rtol=1e-6, atol=0)


@pytest.mark.parametrize(
    ("name", "word", "zero_points"),
    [("gptq-zero", 0x776FF65F, [0, 7, 7, 0, 1, 8, 8, 8]), ("gptq-int8-zero", 0x7F7EFEFF, [0, 0, 128, 128])],
)
def test_a_zero_point_of_0_in_gptq_v1_has_borrowed_from_the_next_row(name, word, zero_points):
    dialect = dialect_of(name)
    tensors = {suffix: torch.zeros_like(meta, device="cpu") for suffix, meta in dialect.declare(1, 16, 128).items()}
    tensors["scales"] += 1
    tensors["qzeros"] += word
    values = reference.dequantize(dialect.read(tensors, 128, None), 0)
    assert (-values[: len(zero_points), 0]).tolist() == zero_points


def test_the_writers_cover_every_dialect():
    assert {type(dialect_of(name)) for name in DIALECTS} == set(CLASSES)


def share_of_fp8(intermediate, ranks):
    shard = Checkpoint("fp8", intermediate=128).shard
    return CheckpointExperts(dataclasses.replace(shard, intermediate=intermediate // ranks, tp_size=ranks))


@pytest.mark.parametrize(("intermediate", "ranks", "side"), [(768, 2, 128), (768, 4, 64), (768, 8, 32), (352, 1, 128)])
def test_fp8_blocks_are_divided_only_where_a_ranks_share_would_cut_them(intermediate, ranks, side):
    stored = share_of_fp8(intermediate, ranks)
    stored.check()
    assert {dialect.block for dialect in stored.dialects.values()} == {(side, side)}


def test_a_share_that_would_cut_even_the_smallest_fp8_block_is_refused():
    with pytest.raises(PluginError, match=r"768 among 16 ranks.* size of 1, 2, 3, 4, 6, 8 or 12,"):
        share_of_fp8(768, 16).check()
