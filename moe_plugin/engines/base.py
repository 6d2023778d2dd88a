"""What each engine's file provides."""

import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import resources
from typing import Any

from moe_plugin.engines.workload import Workload
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.config import Config
from moe_plugin.util.budget import Budget, Needs

Flags = dict[str, object]  # one whose value is None is left out


class Engine(ABC):
    title: str
    distribution: str
    tested_version: str
    plugin_filter: str  # the variable that, if set, lists the plugins to load
    command: tuple[str, ...]  # which the model's name follows
    process_bytes: tuple[int, int]  # of the front end and of each rank, less the model, as measured on a CPU
    partition_variable: str  # that lists how many layers each stage of a pipeline has
    last_stages_without_extra_layer = 0  # otherwise, the layers that are left over go to the last stages
    balance_variable = ""  # that must be 0 for tensor parallelism over unequal GPUs
    splits_latent_prompts_on_cpu = True  # into chunks, for a model with latent attention
    keeps_dense_weights_in_ram = False  # until all have been read, if it is to quantize them
    rotary_item_bytes = 2  # on a GPU
    draft_tokens = 0  # for which it keeps Mamba states of each request, with its own sizes for speculative decoding
    finds_transformers_class_by_type = False  # and not only by name, for a model that it has no code for
    runs_its_own_experts: tuple[str, ...] = ()  # how the names of the classes that bypass its MoE layer begin
    lacks_drafts_of: tuple[str, ...] = ()  # likewise, of those whose layers that predict tokens it has no code for

    @functools.cached_property
    def model_classes(self) -> frozenset[str]:
        """The `architectures` that the tested release has code for."""
        return frozenset(resources.files(__package__).joinpath(f"{self.distribution}_models.txt").read_text().split())

    @property
    def requirement(self) -> str:
        return f"{self.distribution}=={self.tested_version}"

    @abstractmethod
    def planned_needs(self, work: Workload, room: int = 0) -> Needs:
        """What a rank will allocate beside the weights, when it is started with the flags below.

        `room` is the VRAM that the dense weights leave.
        """

    @abstractmethod
    def sizing_flags(self, work: Workload, vram: Budget) -> Flags:
        """The sizes that a plan has chosen, where the engine would choose others."""

    @abstractmethod
    def flags(self, work: Workload, vram: Budget, has_fp8_dense: bool) -> Flags:
        """All of the engine's own that a plan needs, the sizes among them."""

    @abstractmethod
    def refusal_of_experts(self, model: Architecture, is_on_gpu: bool) -> str | None:
        """Why the adapter would not take over a model's experts, although they have a format and an activation."""

    def partition(self, model: Architecture, stages: int) -> list[range]:
        """As the engine in this process divides a model over a pipeline."""
        if stages > 1 and (listed := os.environ.get(self.partition_variable)):
            counts = list(map(int, listed.split(",")))
        else:
            (each, extra), stop = divmod(len(model.layers), stages), stages - self.last_stages_without_extra_layer
            counts = [each + (stop - extra <= index < stop) for index in range(stages)]
        return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)])))

    def loads_towers(self, config: Config) -> bool:
        return True

    def keeps_tables_in_ram(self, config: Config) -> bool:
        """Whether it leaves a model's n-gram tables in pinned RAM, when it is started with its flags above."""
        return bool(config.engram_num_embeddings or config.ple_layer_ids)

    def refusal_of_fp8_dense(self, config: Config) -> str | None:
        return None

    def refusal_on_gpu(self, model_type: str, quantization: Mapping[str, Any], architecture: int | None) -> str | None:
        """Why it cannot serve a model on an NVIDIA GPU, whoever runs the experts. It says so late, or obscurely."""
        return None
