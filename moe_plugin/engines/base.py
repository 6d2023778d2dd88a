"""The interface for what the plugin knows of an engine."""

import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import resources
from typing import Any

from moe_plugin.engines.parsers import Parsers
from moe_plugin.engines.workload import Workload
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.config import Config
from moe_plugin.util.budget import Budget, Needs

Flags = dict[str, object]  # an engine's flags and their values; one whose value is None is left out
ON = ""  # the value of a flag that takes none


class Engine(ABC):
    """An engine's release, its rules for memory, its flags, and the models that it cannot serve."""

    title: str
    distribution: str
    tested_version: str
    plugin_filter: str  # the variable that, if set, lists the plugins to load
    command: tuple[str, ...]  # starts a server; the model's name follows it
    process_bytes: tuple[int, int]  # the RAM of the front end and of each rank, less the model, as measured on a CPU
    partition_variable: str  # the variable that lists how many layers each stage of a pipeline has
    last_stages_without_extra_layer = 0  # layers that are left over go to the last stages, except for so many
    balance_variable = ""  # the variable that must be 0 for tensor parallelism over unequal GPUs
    splits_latent_prompts_on_cpu = True  # into chunks, for a model with latent attention
    keeps_dense_weights_in_ram = False  # until all have been read, if it is to quantize them
    rotary_item_bytes = 2  # of an element of the rotary tables, on a GPU
    ram_beside_prefix_cache = 0  # that must stay free, or the engine does not start
    keeps_prefix_cache_in_shared_memory = False  # so /dev/shm must have room for a prefix cache in RAM
    finds_transformers_class_by_type = False  # and not only by name, for a model that it has no code for
    runs_its_own_experts: tuple[str, ...] = ()  # prefixes of the model classes that bypass its MoE layer
    lacks_drafts_of: tuple[str, ...] = ()  # prefixes of the model classes whose MTP layers it has no code for

    @functools.cached_property
    def model_classes(self) -> frozenset[str]:
        """The `architectures` that the tested release has code for."""
        return frozenset(resources.files(__package__).joinpath(f"{self.distribution}_models.txt").read_text().split())

    @property
    def requirement(self) -> str:
        return f"{self.distribution}=={self.tested_version}"

    @abstractmethod
    def planned_needs(self, work: Workload, room: int = 0) -> Needs:
        """Return what a rank will allocate beside the weights, when it is started with `flags`.

        `room` is the VRAM that the dense weights leave.
        """

    @abstractmethod
    def sizing_flags(self, work: Workload, vram: Budget) -> Flags:
        """Return the flags for the sizes that a plan has chosen, where the engine would choose others."""

    @abstractmethod
    def flags(self, work: Workload, vram: Budget, has_fp8_dense: bool) -> Flags:
        """Return all the engine's flags that a plan needs, the sizes among them."""

    @abstractmethod
    def agent_flags(self, parsers: Parsers) -> Flags:
        """Return the flags that turn on tool calls, and the count of cached tokens in each answer."""

    @abstractmethod
    def prefix_cache_in_ram_flags(self, size: int, ranks: int) -> Flags:
        """Return the flags for a prefix cache in RAM. `size` is its bytes, for all ranks together."""

    @abstractmethod
    def refusal_of_experts(self, model: Architecture, is_on_gpu: bool) -> str | None:
        """Return why the adapter would not take over experts whose format and activation it has, or None."""

    def partition(self, model: Architecture, stages: int) -> list[range]:
        """Return the layers of each stage, as the engine in this process would divide a model over a pipeline."""
        listed = os.environ.get(self.partition_variable)
        if stages > 1 and listed:
            counts = list(map(int, listed.split(",")))
        else:
            least, extra = divmod(len(model.layers), stages)
            stop = stages - self.last_stages_without_extra_layer
            counts = [least + 1 if stop - extra <= index < stop else least for index in range(stages)]
        return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))

    def loads_encoders(self, model: Architecture, takes_images: bool) -> bool:
        """Return whether the engine loads the model's vision and audio encoders."""
        return takes_images

    def may_keep_prefix_cache_in_ram(self, model: Architecture) -> bool:
        return True

    def keeps_tables_in_ram(self, config: Config) -> bool:
        """Return whether the engine, started with `flags`, leaves a model's n-gram tables in pinned RAM."""
        return bool(config.engram_num_embeddings or config.ple_layer_ids)

    def refusal_of_fp8_dense(self, config: Config) -> str | None:
        """Return why the engine cannot quantize this model's dense weights to fp8, or None."""
        return None

    def refusal_on_gpu(self, model_type: str, quantization: Mapping[str, Any], capability: int | None) -> str | None:
        """Return why the engine cannot serve a model on an NVIDIA GPU of that compute capability, or None.

        This holds whoever runs the experts. The engine itself says so late, or obscurely.
        """
        return None
