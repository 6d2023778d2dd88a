"""A store outlasts a release, so packed bytes may change only together with LAYOUT_VERSION.

If this fails, raise that, and the oldest version of what has changed. Then record again:
PYTHONPATH=tests python tests/serving/store/test_stored_layout.py
"""

import ctypes
import json
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from moe_plugin import Experts
from moe_plugin.storage.store import native
from moe_plugin.storage.store.layer_file import LAYOUT_VERSION
from support import formats
from support.models.checkpoints import DIALECTS
from support.serving.loading import Checkpoint

RECORD = Path(__file__).with_name("stored_layout.json")
RECORDED = json.loads(RECORD.read_text())


def checksum(layer):
    bank = layer.on_host.banks[0]
    native.api().moe_store_checksum(bank.address, -(-bank.size // 4096) * 4096, result := ctypes.c_uint64())
    return f"{result.value:016x}"


def of_format(case):
    size = -(-80 // formats.unit(case)) * formats.unit(case)
    weight = formats.sample(case, (1, size, size), seed=0).weight(bias=torch.arange(float(size))[None])
    return checksum(Experts(gate=weight, up=weight, down=weight)._layer)


def of_dialect(name, **settings):
    """Its tensors are filled anew, since quantizing random floats depends on the CPU."""
    checkpoint, rng = Checkpoint(name), np.random.default_rng(0)
    for key, tensor in checkpoint.tensors.items():
        if tensor.is_floating_point():
            checkpoint.tensors[key] = torch.from_numpy(rng.integers(1, 16, [1, *tensor.shape]) / 8)[0].to(tensor.dtype)
        elif key[2] != "weight_shape":
            checkpoint.tensors[key] = torch.from_numpy(rng.integers(0, 1 << 31, tensor.shape)).to(tensor.dtype)
    with patch("moe_plugin.serving.loading.conversion._require_finite"):  # random bytes include a scale of NaN
        return checksum(checkpoint.serve(**settings))


def current():
    return {
        "version": LAYOUT_VERSION,
        **{f"format {case}": of_format(case) for case in formats.TABLE},
        **{f"dialect {name}": of_dialect(name) for name in DIALECTS},
        **{f"quantized to {format}": of_dialect("bf16", quantize=format) for format in ("int4", "int8")},
    }


def test_packed_bytes_are_those_that_were_recorded_for_this_version(monkeypatch):
    monkeypatch.setattr("moe_plugin.host.cores.Cores.by_node", {None: 1})
    assert RECORDED.items() <= current().items() and len(RECORDED) > 50


if __name__ == "__main__":
    RECORD.write_text(json.dumps(current(), indent=1) + "\n")
