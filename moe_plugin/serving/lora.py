"""LoRA adapters, which the engine applies. They may change anything but the routed experts."""

import torch

from moe_plugin.checkpoint.names import experts_module
from moe_plugin.util.budget import Needs
from moe_plugin.util.errors import PluginError


def require_no_experts(adapter: str, tensor: str) -> None:
    """Raise PluginError if this tensor of an adapter is for a routed expert.

    An engine would pass over such a tensor, and serve the rest of the adapter as if that were all of it.

    Only the name counts, so that every rank refuses, whichever layers it has.
    """
    if experts_module(tensor):
        raise PluginError(
            f"moe-plugin: the LoRA adapter {adapter} changes routed experts ({tensor}), which the plugin cannot do. "
            "Merge it into the checkpoint, or use one that leaves them alone."
        )


def needs(model: torch.nn.Module, slots: int, rank: int, item_bytes: int) -> Needs:
    """Return the most that an engine's slots for adapters take.

    It allocates them after the GPU's experts are counted.
    """
    return {"LoRA adapters": slots * rank * item_bytes * sum(map(_numbers_for_each_rank, model.modules()))}


def _numbers_for_each_rank(layer: torch.nn.Module) -> int:
    """Return how many numbers an adapter adds to a layer for each unit of its LoRA rank.

    Both engines give their layers these attributes. Each part of a fused layer has a matrix A of its own.
    """
    sizes = vars(layer)
    if "num_embeddings_per_partition" in sizes:
        return sizes["num_embeddings"] + sizes["embedding_dim"]
    if "quant_method" in sizes and "input_size" in sizes:
        parts = sizes.get("output_partition_sizes") or [sizes["output_size"]]
        return len(parts) * sizes.get("input_size_per_partition", sizes["input_size"]) + sum(parts)
    return 0
