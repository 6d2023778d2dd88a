"""Writes stores with the released commit's package and helpers, which must come first on the path.

Its arguments are a folder to work in, and whether to write a store of every dialect. It prints the layers' outputs.
"""

import json
import sys
from pathlib import Path

import start_files
import torch
from huggingface_hub import hf_hub_download
from moe_plugin.checkpoint.quantization import Quantization
from moe_plugin.serving.downloads import sparing_experts
from moe_plugin.serving.loader import Loader
from moe_plugin.serving.settings import Settings
from start_files import EXPERTS, LAYERS, WIDTH

import moe_plugin
from moe_plugin.checkpoint.experts import CheckpointExperts
from moe_plugin.checkpoint.layer_shard import LayerShard
from moe_plugin.checkpoint.location import Location
from support.checkpoints import DIALECTS
from support.stores import Model


def start(name, store, quantize=None):
    is_folder = Path(name).is_dir()
    if not is_folder:
        hf_hub_download(name, "config.json")
    loader = Loader(Settings(placement="cpu", store=store, quantize=quantize), location=Location(name))
    served = {}
    for layer in range(LAYERS):
        sizes = WIDTH, WIDTH, tuple(range(EXPERTS)), EXPERTS
        kind = moe_plugin.Activation("silu"), Quantization({}, torch.bfloat16)
        shard = LayerShard(f"model.layers.{layer}.mlp.experts", *sizes, *kind)
        served[layer] = loader.declare(shard, CheckpointExperts(shard).declared)
    loader.meet(torch.nn.Module())
    loader.prepare()
    download = sparing_experts(start_files.download, loader, lambda _: True)
    folder = Path(name if is_folder else download(name, None, ["*.safetensors"], None))
    for path in sorted(folder.glob("model*.safetensors")):
        start_files.load(path, served)
    loader.report()
    return start_files.outputs_of(served)


work = Path(sys.argv[1])
assert Path(moe_plugin.__file__).is_relative_to(work)
outputs = start("made-up/model", work / "of-hub")
start(str(work / "model"), work / "of-folder")
in_int4 = start(str(work / "model"), work / "in-int4", "int4")
(work / "in-int4.json").write_text(json.dumps(in_int4))
for dialect in DIALECTS if sys.argv[2] == "True" else ():
    (work / "dialects" / dialect).mkdir(parents=True)
    Model(work / "dialects" / dialect, dialect).serve()
print(json.dumps(outputs))
