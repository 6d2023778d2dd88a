"""The files of a small checkpoint, and an engine's reading of them. The released commit's code imports this too."""

import json
import re

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save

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


def download(name, folder, _patterns, revision):
    return snapshot_download(name, cache_dir=folder, revision=revision)


def load(path, served):
    for name, tensor in load_file(path).items():
        if (match := _EXPERT.fullmatch(name)) and int(match[1]) in served:
            stem, rows = _PLACES[match[3]]
            served[int(match[1])].parameters[f"{stem}_weight"].data[int(match[2]), rows].copy_(tensor)


def outputs_of(served):
    """Returns the outputs of every expert of these layers."""
    x = torch.randn(EXPERTS, WIDTH, generator=torch.Generator().manual_seed(0))
    routes = torch.arange(EXPERTS)[:, None], torch.ones(EXPERTS, 1)
    return [layer.experts(x, *routes).tolist() for layer in served.values()]
