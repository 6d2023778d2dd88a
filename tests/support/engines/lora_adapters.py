"""Random LoRA adapters in PEFT's layout, with the logprobs that transformers gives once they are merged."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from support.models import tiny_models

RANK, ALPHA = 8, 16


def write(folder, shapes):
    """`shapes` gives each module's outputs and inputs. Returns what the adapter adds to each module's weight."""
    folder.mkdir()
    generator, tensors, changes = torch.Generator().manual_seed(len(shapes)), {}, {}
    for module, (outputs, inputs) in shapes.items():
        a, b = (
            (0.05 * torch.randn(shape, generator=generator)).bfloat16() for shape in ((RANK, inputs), (outputs, RANK))
        )
        tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
        changes[f"{module}.weight"] = ALPHA / RANK * b.float() @ a.float()
    save_file(tensors, folder / "adapter_model.safetensors")
    targets = sorted({module.rpartition(".")[2] for module in shapes})
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return changes


def shapes_of(model, pattern):
    """Of the checkpoint's matrices whose modules have `pattern` in their names."""
    tensors = load_file(model.folder / "model.safetensors")
    modules = {name.removesuffix(".weight"): each.shape for name, each in tensors.items() if each.dim() == 2}
    return {module: shape for module, shape in modules.items() if re.search(pattern, module)}


def build(model, folder, pattern):
    changes, merged = write(folder, shapes_of(model, pattern)), folder.with_name(f"{folder.name}-merged")
    tiny_models.rewritten(model.folder, merged, lambda all: all | {k: all[k] + more for k, more in changes.items()})
    return tiny_models.TinyModel(folder, tiny_models.evaluate(merged, tiny_models.PROMPT).logprobs)
