"""scripts/bench-peers, with made-up peers."""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from moe_plugin.core import reference
from moe_plugin.tools.bench.workload import Shape
from support.tools import ROOT, python

sys.path.append(str(ROOT / "benchmarks"))
from peers import contender, ggml
from peers.race import OURS, race
from peers.workload import Call, UnsupportedError, Workload

WORKLOAD = Workload("int4", Shape(2, 2, 32, 32))


class Peer:
    kernel = "made up"

    def __init__(self, factor=1, calls=10**9):
        self.factor, self.calls = factor, calls

    def bind(self, x, weights):
        def run():
            self.calls -= 1
            if self.calls < 0:
                os._exit(3)

        ids = torch.zeros(weights.shape, dtype=torch.int32)
        return Call(ids, run, lambda: self.factor * reference.forward(WORKLOAD.definition(), x, ids, weights))


def race_against(peer, monkeypatch):
    monkeypatch.setattr(contender, "_TURN_SECONDS", 0)
    with contextlib.ExitStack() as stack:
        entries = ((OURS, Peer), ("a peer", lambda: peer))
        both = [stack.enter_context(contextlib.closing(contender.Contender(*each, WORKLOAD))) for each in entries]
        return list(race(both, WORKLOAD, "tiny", [1], 5))


def test_every_peer_runs_every_round(monkeypatch):
    assert [result.rounds for result in race_against(Peer(), monkeypatch)] == [5, 5]


@pytest.mark.parametrize(("peer", "message"), [(Peer(calls=6), "died with status 3"), (Peer(factor=2), "100% off")])
def test_a_peer_that_drops_out_fails_the_run(peer, message, monkeypatch):
    with pytest.raises(SystemExit, match=f"a peer .*{message}"):
        race_against(peer, monkeypatch)


def test_another_library_than_iks_is_named():
    library = Path(torch.__file__).parent / "lib/libc10.so"
    result = python("-m", "peers", "--ik-ggml", library, check=False, PYTHONPATH=f"{ROOT}:{ROOT / 'benchmarks'}")
    assert result.returncode == 2 and "--ik-ggml: expected ik_llama.cpp's libggml.so" in result.stderr


@pytest.mark.parametrize("changes_type", [True, False])
def test_iks_repacked_entry_runs_only_if_it_was_repacked(changes_type, monkeypatch):
    tensors = [ctypes.c_int(2) for _ in range(3)]

    def repack(tensor):
        ctypes.c_int.from_address(tensor.value).value += 200 * changes_type

    def build(layer, *_):
        layer._weights = list(map(ctypes.addressof, tensors))
        layer._ggml = SimpleNamespace(native=SimpleNamespace(iqk_repack_tensor=repack))

    monkeypatch.setattr(ggml.Ggml, "__init__", build)
    with contextlib.nullcontext() if changes_type else pytest.raises(UnsupportedError):
        ggml.IkGgml(WORKLOAD, 1, None, repack=True)
    assert [each.value for each in tensors] == [2 + 200 * changes_type] * 3
