"""One layer of a checkpoint, loaded as an engine would load it."""

import torch

from moe_plugin import Activation
from moe_plugin.checkpoint.dialects.base import UNREAD, without_block_axes
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.loader import Loader
from support.formats import Sample
from support.models.checkpoints import DIALECTS
from support.oracle import Layer

EXPERTS = 3


class Checkpoint:
    def __init__(self, dialect, width=256, intermediate=512, activation="silu", name="model.layers.7.mlp.experts"):
        _, write, config = DIALECTS[dialect] if isinstance(dialect, str) else dialect
        self.shard = LayerShard(
            name,
            width,
            intermediate,
            tuple(range(EXPERTS)),
            EXPERTS,
            Activation(activation),
            Quantization(config, torch.float16 if dialect == "fp16" else torch.bfloat16),
        )
        sample = write(torch.eye(32, 256))[0]
        self.axis = int(any(sample[name].dtype == torch.int32 for name in sample.keys() & {"weight", "qweight"}))
        self.tensors, samples, generator = {}, {}, torch.Generator().manual_seed(0)
        for projection in self.shard.projections:
            shape = self.shard.shape(projection)
            written = [write(torch.randn(shape, generator=generator) / shape[1] ** 0.5) for _ in range(EXPERTS)]
            samples[projection] = Sample("", {}, torch.stack([values for _, values in written]).double().numpy())
            for expert, (tensors, _) in enumerate(written):
                self.tensors |= {(projection, expert, suffix): t for suffix, t in tensors.items() if suffix != "g_idx"}
        self.layer = Layer(samples, activation)

    def declare(self):
        return CheckpointExperts(self.shard).declared

    def load(self, served, keys=None):
        dialect = self.shard.quantization.of(f"{self.shard.name}.0.up_proj")
        for projection, expert, suffix in keys or self.tensors:
            if suffix in UNREAD:
                continue
            tensor = without_block_axes(self.tensors[projection, expert, suffix])
            name = f"{'w2' if projection == 'down' else 'w13'}_{dialect.own_suffix(suffix)}"
            target = served.parameters[name].data[expert]
            if projection != "down" and self.shard.gated:
                target = target.chunk(2, self.axis)[projection == "up"]
            target[tuple(map(slice, tensor.shape[: target.dim()]))].copy_(tensor)

    def serve(self, **settings):
        loader = Loader(Settings(placement="cpu", **settings))
        served = loader.declare(self.shard, self.declare())
        loader.prepare()
        self.load(served)
        loader.report()
        return served.experts
