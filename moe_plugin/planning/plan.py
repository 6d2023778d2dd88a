"""A plan: what goes where on a machine, and the command that starts such a server."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from moe_plugin.engines.base import ON
from moe_plugin.engines.workload import Workload
from moe_plugin.model.sizes import EXPERTS, ExpertBytes
from moe_plugin.planning.gpus import Card, Placement
from moe_plugin.planning.request import Request
from moe_plugin.util.budget import Budget
from moe_plugin.util.rounding import ceil_div

PREFIX_CACHE = "prefix cache in RAM"


@dataclass(frozen=True)
class Plan:
    """One way to serve a request: a placement, the engine's sizes, and what it needs of each kind of memory."""

    request: Request
    work: Workload
    placement: Placement
    adapts: bool
    routed: list[ExpertBytes]  # as they are served
    cards: list[Card]  # in the order of the request's GPUs
    ram: Budget
    disk: Budget = field(default_factory=lambda: Budget(0, {}))

    @property
    def stages(self) -> list[list[Card]]:
        """The cards of each stage of the pipeline."""
        return [
            self.cards[first : first + self.request.ranks] for first in range(0, len(self.cards), self.request.ranks)
        ]

    @property
    def vram(self) -> Budget:
        """The budget of the GPU that lacks the most, or else of the smallest."""
        budgets = (card.vram for card in self.cards)
        return max(budgets, key=lambda budget: (budget.short, -budget.available), default=Budget(0, {}))

    @property
    def gpu_experts(self) -> list[int]:
        """How many experts of each layer are on a GPU, for the rank that holds the fewest."""
        by_stage = (zip(*(card.gpu_experts for card in stage), strict=True) for stage in self.stages)
        return [min(counts) for layers in by_stage for counts in layers] or [0] * len(self.routed)

    @property
    def gpu_expert_bytes(self) -> int:
        return sum(card.vram.needs[EXPERTS] for card in self.cards)

    @property
    def fits(self) -> bool:
        return self.fits_in_memory and not self.disk.short

    @property
    def fits_in_memory(self) -> bool:
        return not (self.ram.short or self.vram.short)

    @property
    def bytes_only_on_disk(self) -> int:
        return max(self.disk.needed - self.ram.needs[EXPERTS] - self.gpu_expert_bytes, 0)

    @property
    def command(self) -> list[str]:
        """The words that start a server as planned."""
        request = self.request
        model = request.model
        store = request.store
        engine = request.engine
        prefix_cache = self.ram.needs.get(PREFIX_CACHE)
        flags = {
            "--host": "127.0.0.1",
            "--moe-placement": self.placement,
            "--moe-adapt": "off" if self.placement == "hybrid" and not self.adapts else None,
            "--moe-quantize": request.quantize,
            "--moe-dense": None if request.has_fp8_dense else request.dense,
            "--moe-gguf": None if model.is_named_by_file else model.gguf,
            "--moe-recode": "on" if request.recodes else None,
            "--moe-store": store.folder if store else None,
            "--moe-ram": f"{ceil_div(self.ram.needs[EXPERTS], 2**20)}MiB" if store and store.names_ram else None,
            "--tensor-parallel-size": request.ranks if request.ranks > 1 else None,
            "--pipeline-parallel-size": request.stages if request.stages > 1 else None,
            **engine.flags(self.work, self.smallest_vram, request.has_fp8_dense),
            **(engine.prefix_cache_in_ram_flags(prefix_cache, request.ranks) if prefix_cache else {}),
            **engine.agent_flags(request.parsers),
            "--trust-remote-code": ON if model.architecture.config.auto_map else None,
        }
        given = (word for flag, value in flags.items() if value is not None for word in (flag, value))
        words = [str(word) for word in given if word != ON]
        variables = list(self._variables())
        prefix = ["env", *variables] if variables else []
        name = str(model.gguf) if model.is_named_by_file else model.name
        return [*prefix, *engine.command, name, *words]

    @property
    def smallest_vram(self) -> Budget:
        """The budget of the smallest GPU. A share of memory that is given to an engine is a share of this."""
        return min((card.vram for card in self.cards), key=lambda budget: budget.available, default=self.vram)

    def _variables(self) -> Iterator[str]:
        """Yield the environment variables that the command needs, as NAME=VALUE."""
        request = self.request
        engine = request.engine
        if request.has_unequal_gpus:
            yield "CUDA_DEVICE_ORDER=PCI_BUS_ID"  # which is nvidia-smi's. CUDA's own puts the fastest first.
            if request.ranks > 1 and engine.balance_variable:
                yield f"{engine.balance_variable}=0"
        if request.stages > 1:
            yield f"{engine.partition_variable}={','.join(str(len(stage[0].layers)) for stage in self.stages)}"
