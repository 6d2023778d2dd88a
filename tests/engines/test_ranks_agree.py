"""Ranks capture graphs together, so when one turns them off, all must."""

import dataclasses
import importlib
import re

import pytest
import torch

from moe_plugin.serving.loading.loader import Loader
from support.engines import engine
from support.models.tiny_models import PROMPT


def run_while_one_rank_asks_for_no_graphs(folder):
    worker_class = importlib.import_module(f"moe_plugin_{engine.ENGINE}.worker").Worker
    stock_device = worker_class.engine_device
    stock_prepare = Loader.prepare

    def prepare(loader, dense_bytes):
        if torch.distributed.get_rank() == 1:
            loader._engine.turn_off_graphs()
        stock_prepare(loader, dense_bytes)

    Loader.prepare = prepare
    worker_class.engine_device = lambda worker: dataclasses.replace(stock_device(worker), uses_graphs=True)
    worker_class.turn_off_graphs = lambda _: print(f"no graphs on rank {torch.distributed.get_rank()}", flush=True)
    return engine.offline.prompt_logprobs(folder, PROMPT, tp=2)


@pytest.mark.exhaustive
def test_one_ranks_wish_turns_graphs_off_on_both(tiny):
    _, log = engine._logged(None, run_while_one_rank_asks_for_no_graphs, str(tiny("qwen3").folder))
    assert sorted(re.findall(r"no graphs on rank (\d)", log)) == ["0", "1"]
