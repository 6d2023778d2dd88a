"""What an engine will yet allocate on a rank, once its model is declared. All but the KV cache are estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from moe_plugin.model.architecture import Architecture, DecoderLayer
from moe_plugin.model.sizes import WeightSizes
from moe_plugin.util.budget import Needs

# The names of the needs, as plans and logs show them.
KV_CACHE = "KV cache"
ACTIVATIONS = "activations"
GRAPHS = "graphs and kernels"
MARGIN = "margin"
BUFFERS = "plugin's buffers"
WITHHELD = "kept free by the engine"
PAGE_TABLES = "page tables of pinned RAM"
DRAFT = "draft model"
UNLOADED = "dense weights yet to load"
CONTEXT = "CUDA context"

CONTEXT_BYTES = 512 << 20
MARGIN_BYTES = 512 << 20  # for rounded allocations, and for what the estimates miss
GPU_HOST_BYTES = 1 << 30  # an allowance for the RAM that a GPU's driver and libraries add to a rank
_KERNEL_BYTES = 512 << 20
_GRAPH_BYTES = 512 << 20
_VISION_BYTES = 1536 << 20  # an allowance for encoding an image, which is over before the text runs
_SAMPLING_BYTES = 24  # for each logit: copies in fp32, and the indices of a sort
UNPACKED_TOKENS = 8192  # of a latent cache at a time. On CUDA the plugin lowers the engines' own figures to this.
_UNPACKED_ON_A_CPU = 1 << 16
_UNPACKED_COPIES = 1.5  # there are 2.5, but the room of the widest block is partly free by then
PAGE_TOKENS = 256  # caches come in pages, and hold one back


@dataclass(frozen=True)
class Workload:
    """A model, and the sizes with which one rank of an engine serves it."""

    model: Architecture
    context: int
    batch_tokens: int
    requests: int
    ranks: int = 1  # of tensor parallelism
    item_bytes: int = 2
    cache_item_bytes: int = 2
    uses_graphs: bool = True
    is_on_gpu: bool = True
    draft: Architecture | None = None  # for speculative decoding
    draft_tokens: int = 0  # that a step verifies for each request
    partition: Sequence[range] = ()  # the layers of each stage of a pipeline
    stage: int = 0  # this rank's stage

    @property
    def layers(self) -> list[DecoderLayer]:
        """The decoder layers of this rank's pipeline stage."""
        indexes = self.partition[self.stage] if self.partition else range(len(self.model.layers))
        return self.model.layers[indexes.start : indexes.stop]

    @property
    def of_each_stage(self) -> list["Workload"]:
        return [replace(self, stage=stage) for stage in range(len(self.partition))] or [self]

    def cache_bytes(self, tokens: int, windowed_tokens: int) -> int:
        """Return the size of this rank's KV cache. Layers with a sliding window keep only `windowed_tokens`."""
        layers = self.layers + (self.draft.layers if self.draft else [])
        elements = sum(
            max(mixer.heads // self.ranks, 1) * (mixer.kept * tokens + mixer.windowed * windowed_tokens)
            for mixer in (layer.mixer for layer in layers)
        )
        indexes = sum(layer.mixer.index_bytes for layer in layers) * tokens
        return elements * self.cache_item_bytes + indexes

    @property
    def state_bytes(self) -> int:
        """The bytes of one request's Mamba or linear attention states on this rank."""
        return 4 * sum(layer.mixer.state for layer in self.layers) // self.ranks

    @property
    def activation_bytes(self) -> int:
        """The bytes of activations: the widest block's outputs twice over, the residual streams, and the sampler's."""
        config = self.model.config
        mlp = len(self.model.mlp_inputs) * max(layer.intermediate for layer in self.model.layers) + config.hidden_size
        widest = max(mlp, *(layer.mixer.outputs for layer in self.model.layers))
        elements = 2 * widest // self.ranks + 4 * config.hc_mult * config.hidden_size
        if self.is_on_gpu:
            cached = int(UNPACKED_TOKENS * _UNPACKED_COPIES)
        else:
            cached = min(8 * self.context, _UNPACKED_ON_A_CPU)
        unpacked = cached * max(layer.mixer.unpacked for layer in self.model.layers)
        sampling = self.requests * config.vocab_size * _SAMPLING_BYTES
        of_text = (self.batch_tokens * elements + unpacked // self.ranks) * self.item_bytes + sampling
        return max(of_text, _VISION_BYTES) if config.vision and self.is_on_gpu else of_text

    def common_needs(self) -> Needs:
        """Return the needs that are the same on every engine: rearranged copies of weights, and a draft's weights."""
        rearranged = sum(layer.mixer.rearranged for layer in self.layers)
        return {
            "rearranged weights": rearranged * self.item_bytes // self.ranks,
            DRAFT: self._draft_bytes(),
        }

    def _draft_bytes(self) -> int:
        """Return a guess at a draft's dense weights. One of its matrices joins a hidden state and an embedding."""
        if not self.draft:
            return 0
        joining = 2 * self.draft.config.hidden_size**2 * self.item_bytes
        return WeightSizes.guess(self.draft).dense_on_a_rank(self.ranks) + joining

    def running_needs(self) -> Needs:
        """Return the needs that come with running the model: activations, kernels and graphs."""
        graphs = _GRAPH_BYTES if self.uses_graphs else 0
        return {ACTIVATIONS: self.activation_bytes, GRAPHS: _KERNEL_BYTES + graphs}


def ram_needs(needs: Callable[[], Needs], is_on_gpu: bool) -> Needs:
    """Return what an engine will yet take of RAM, given what it needs of its device."""
    if is_on_gpu:
        return {GRAPHS: GPU_HOST_BYTES}
    return {name: size for name, size in needs().items() if name not in (GRAPHS, WITHHELD)}


def certain_needs(needs: Needs, needs_whole_cache: bool) -> Needs:
    """Return what a server cannot start without. Estimates count by half, so that a poor one refuses nobody."""
    shares = {ACTIVATIONS: 0.5, GRAPHS: 0.5, DRAFT: 0, MARGIN: 0, KV_CACHE: 1 if needs_whole_cache else 0}
    return {name: int(size * shares.get(name, 1)) for name, size in needs.items()}
