"""A start as an engine makes it, from a checkpoint's real files."""

from pathlib import Path

import torch
from huggingface_hub import hf_hub_download

from moe_plugin import Activation
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.rules.quantization import Quantization
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.loading.downloads import sparing_experts
from moe_plugin.serving.loading.loader import Loader
from support.serving import start_files
from support.serving.start_files import EXPERTS, LAYERS, WIDTH


class Start:
    """`found` counts the layers that the store had, and `outputs` has those of every expert of `layers`."""

    def __init__(
        self, model, store=None, revision=None, download_folder=None, layers=range(LAYERS), until=None, quantize=None
    ):
        name = str(model)
        if not Path(name).is_dir():
            hf_hub_download(name, "config.json", revision=revision)
        settings = Settings(placement="cpu", store=store, quantize=quantize)
        loader = Loader(settings, location=Location(name, revision, download_folder))
        served = {layer: _declare(loader, layer) for layer in layers}
        self.found = sum(layer.is_in_store for layer in served.values())
        loader.note_model(torch.nn.Module())
        loader.prepare()
        download = sparing_experts(start_files.download, loader, lambda _: True)
        folder = Path(name if Path(name).is_dir() else download(name, download_folder, ["*.safetensors"], revision))
        for path in sorted(folder.glob("model*.safetensors")):
            if path.name == until:
                return
            start_files.load(path, served)
        loader.report()
        self.outputs = start_files.outputs_of(served)


def _declare(loader, layer):
    sizes = WIDTH, WIDTH, tuple(range(EXPERTS)), EXPERTS
    quantization = Quantization({}, torch.bfloat16)
    shard = LayerShard(f"model.layers.{layer}.mlp.experts", *sizes, Activation("silu"), quantization)
    return loader.declare(shard, CheckpointExperts(shard).declared)
