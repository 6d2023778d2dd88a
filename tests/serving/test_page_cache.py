"""Loading makes room on made-up NUMA nodes."""

import pytest
import torch
from safetensors.torch import save_file

from moe_plugin.backends.base import Options
from moe_plugin.checkpoint.location import Location
from moe_plugin.host import page_cache
from moe_plugin.host.cores import Cores
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.loader import Loader
from support.serving.loading import Checkpoint


@pytest.mark.usefixtures("pretend_cores")  # which restores the pool
@pytest.mark.parametrize("is_crowded", [False, True])
def test_the_checkpoint_leaves_the_cache_only_if_a_node_lacks_room_for_a_layer(is_crowded, tmp_path, monkeypatch):
    asked, evicted = [], []
    monkeypatch.setattr(page_cache, "crowds_a_node", lambda needed: asked.append(needed) or is_crowded)
    monkeypatch.setattr(page_cache, "evict", evicted.extend)
    save_file({"model.layers.7.mlp.experts.0.up_proj.weight": torch.zeros(1)}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    options = Options(cores=Cores(tuple((cpu,) for cpu in range(2000, 2004)), nodes=(0, 2, 2, 2)))
    loader = Loader(Settings(placement="cpu"), options, location=Location.of(str(tmp_path), None, None))
    checkpoint = Checkpoint("bf16")
    served = loader.declare(checkpoint.shard, checkpoint.declare())
    loader.prepare()
    checkpoint.load(served)
    loader.report()
    size = served.experts.nbytes  # which is the checkpoint's too, and that may be cached on either node
    assert asked == [pytest.approx({0: 1.25 * size, 2: 1.75 * size}, rel=0.01)]
    assert [path.name for path in evicted] == ["model.safetensors"] * is_crowded
