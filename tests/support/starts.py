"""A start as an engine makes it, from a checkpoint's real files.

The released commit's code runs this too, so it imports nothing that the release lacks.
"""

import json
import re
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors.torch import load_file, save

from moe_plugin import Activation
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from moe_plugin.checkpoint.quantization import Quantization
from moe_plugin.serving.downloads import sparing_experts
from moe_plugin.serving.loader import Loader
from moe_plugin.serving.settings import Settings

LAYERS, EXPERTS, WIDTH = 3, 4, 64
LAYER_BYTES = EXPERTS * 3 * WIDTH * WIDTH * 2
INDEX = "model.safetensors.index.json"
_PLACES = {"gate": ("w13", slice(0, WIDTH)), "up": ("w13", slice(WIDTH, None)), "down": ("w2", slice(None))}
_EXPERT = re.compile(r"model\.layers\.(\d+)\.mlp\.experts\.(\d+)\.(\w+)_proj\.weight")


def checkpoint(seed=0):
    """Returns the files of a bf16 model: a shard for each layer, and one that has no experts."""
    generator = torch.Generator().manual_seed(seed)
    shards = {"model-head.safetensors": ["lm_head.weight"]}
    for layer in range(LAYERS):
        modules = [f"mlp.experts.{expert}.{part}_proj" for expert in range(EXPERTS) for part in _PLACES]
        shards[f"model-{layer}.safetensors"] = [f"model.layers.{layer}.{name}.weight" for name in (*modules, "attn")]
    files = {"config.json": json.dumps({"num_hidden_layers": LAYERS}).encode()}
    for shard, names in shards.items():
        files[shard] = save({name: (torch.randn(WIDTH, WIDTH, generator=generator) / 8).bfloat16() for name in names})
    index = {"weight_map": {name: shard for shard, names in shards.items() for name in names}}
    return files | {INDEX: json.dumps(index).encode()}


def write_folder(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


class Start:
    """`found` counts the layers that the store had, and `outputs` has those of every expert of `layers`."""

    def __init__(self, model, store=None, revision=None, download_folder=None, layers=range(LAYERS), until=None):
        name = str(model)
        if not Path(name).is_dir():
            hf_hub_download(name, "config.json", revision=revision)
        loader = Loader(Settings(placement="cpu", store=store), location=Location(name, revision, download_folder))
        served = {layer: _declare(loader, layer) for layer in layers}
        self.found = sum(bool(layer.file) for layer in served.values())
        loader.meet(torch.nn.Module())
        loader.prepare()
        download = sparing_experts(_download, loader, lambda _: True)
        folder = Path(name if Path(name).is_dir() else download(name, download_folder, ["*.safetensors"], revision))
        for path in sorted(folder.glob("model*.safetensors")):
            if path.name == until:
                return
            _load(path, served)
        loader.report()
        x = torch.randn(EXPERTS, WIDTH, generator=torch.Generator().manual_seed(0))
        routes = torch.arange(EXPERTS)[:, None], torch.ones(EXPERTS, 1)
        self.outputs = [layer.experts(x, *routes).tolist() for layer in served.values()]


def _declare(loader, layer):
    sizes = WIDTH, WIDTH, tuple(range(EXPERTS)), EXPERTS
    quantization = Quantization({}, torch.bfloat16)
    shard = LayerShard(f"model.layers.{layer}.mlp.experts", *sizes, Activation("silu"), quantization)
    return loader.declare(shard, CheckpointExperts(shard).declared)


def _download(name, folder, _patterns, revision):
    return snapshot_download(name, cache_dir=folder, revision=revision)


def _load(path, served):
    for name, tensor in load_file(path).items():
        if (match := _EXPERT.fullmatch(name)) and int(match[1]) in served:
            stem, rows = _PLACES[match[3]]
            served[int(match[1])].parameters[f"{stem}_weight"].data[int(match[2]), rows].copy_(tensor)
