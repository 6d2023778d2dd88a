"""Tiny models that have a layer for multi-token prediction (MTP)."""

import json

import torch

from support.models import tiny_models

_BY_LAYER = ("layer_types", "mlp_layer_types", "indexer_types")


def as_a_draft(tensors, family, layer):
    """Turns a model's last layer into an MTP layer, under the names of its family. No two added tensors are alike."""
    generator = torch.Generator().manual_seed(2)
    head = tensors["lm_head.weight"]
    width = head.shape[1]

    def random(*shape):
        return (0.04 * torch.randn(shape, generator=generator)).bfloat16()

    def norm():
        return 1 + random(width)

    last = f"model.layers.{layer}."
    if not family.startswith("qwen"):
        added = {"enorm": norm(), "hnorm": norm(), "eh_proj": random(width, 2 * width), "shared_head.norm": norm()}
        added |= {"embed_tokens": random(*head.shape), "shared_head.head": random(*head.shape)}
        return tensors | {f"{last}{name}.weight": tensor for name, tensor in added.items()}
    added = {"fc": random(width, 2 * width), "norm": norm()}
    if family == "qwen3.8":
        added = {"fc_embedding": random(width, width), "fc_hidden": random(width, width)}
        added["hyper_connection_mixer.hc_norm"] = 1 + random(4 * width)
        for name in ("input_mix_weight_down", "input_mix_weight_up"):
            added[f"hyper_connection_mixer.{name}"] = random(
                *tensors[f"model.hyper_connection_mixer.{name}.weight"].shape
            )
    added |= {"pre_fc_norm_embedding": norm(), "pre_fc_norm_hidden": norm()}
    renamed = {name.replace(last, "mtp.layers.0."): tensor for name, tensor in tensors.items()}
    return renamed | {f"mtp.{name}.weight": tensor for name, tensor in added.items()}


def with_the_last_layer_as_a_draft(source, folder, family):
    """Returns a copy of a checkpoint that has one layer fewer, and that layer for MTP."""
    config = json.loads((source / "config.json").read_text())
    layers = config["num_hidden_layers"] - 1
    renamed = folder.with_name(f"{folder.name}-renamed")
    tiny_models.rewritten(source, renamed, lambda tensors: as_a_draft(tensors, family, layers))
    sizes = {key: config[key][:layers] for key in _BY_LAYER if config.get(key)}
    sizes |= {"num_hidden_layers": layers, "num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
    return tiny_models.reconfigured(renamed, folder, **sizes)
