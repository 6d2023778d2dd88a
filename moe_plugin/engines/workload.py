"""What an engine will yet allocate on a rank, once its model is declared. All but the KV cache are estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from moe_plugin.model.architecture import Architecture, DecoderLayer
from moe_plugin.model.sizes import WeightSizes
from moe_plugin.util.budget import Needs

# The names of the needs, as plans and logs show them.
KV_CACHE = "KV cache"
STATES = "states of further requests"
ACTIVATIONS = "activations"
GRAPHS = "graphs and kernels"
MARGIN = "margin"
BUFFERS = "plugin's buffers"
WITHHELD = "kept free by the engine"
PAGE_TABLES = "page tables of pinned RAM"
DRAFT = "draft model"
DRAFT_LOADING = "room to load the draft"
UNLOADED = "dense weights yet to load"
CONTEXT = "CUDA context"

CONTEXT_BYTES = 512 << 20
MARGIN_BYTES = 512 << 20  # for rounded allocations, and for what the estimates miss
GPU_HOST_BYTES = 1 << 30  # an allowance for the RAM that a GPU's driver and libraries add to a rank
_KERNEL_BYTES = 512 << 20
_FLASHINFER_BYTES = 448 << 20  # the workspace of its attention kernels
# Of graphs: for short prompts, for each further request that a step may have, and the most for all.
_PROMPT_GRAPH_BYTES = 192 << 20
_REQUEST_GRAPH_BYTES = 24 << 20
_MOST_GRAPH_BYTES = 512 << 20
_VISION_BYTES = 1536 << 20  # an allowance for encoding an image, which is over before the text runs
_SAMPLING_BYTES = 24  # for each logit: copies in fp32, and the indices of a sort
UNPACKED_TOKENS = 8192  # of a latent cache at a time. On CUDA the plugin lowers the engines' own figures to this.
_UNPACKED_ON_A_CPU = 1 << 16
_UNPACKED_COPIES = 2.5  # as the projection gives them, and again as keys and as padded values
_RESIDUAL_COPIES = 3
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
    state_item_bytes: int = 4
    uses_graphs: bool = True
    is_on_gpu: bool = True
    draft: Architecture | None = None  # for speculative decoding
    draft_tokens: int = 0  # that are guessed for each request. A step verifies them with one token more.
    takes_images: bool = True  # if the model has a vision encoder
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

    @property
    def cached_layers(self) -> list[DecoderLayer]:
        """The layers that keep something of a request on this rank, a draft's among them."""
        return self.layers + (self.draft.layers if self.draft else [])

    def cache_bytes(self, tokens: int, windowed_tokens: int) -> int:
        """Return the size of this rank's KV cache. Layers with a sliding window keep only `windowed_tokens`."""
        layers = self.cached_layers
        elements = sum(
            max(mixer.heads // self.ranks, 1) * (mixer.kept * tokens + mixer.windowed * windowed_tokens)
            for mixer in (layer.mixer for layer in layers)
        )
        indexes = sum(layer.mixer.index_bytes for layer in layers) * tokens
        return elements * self.cache_item_bytes + indexes

    @property
    def state_bytes(self) -> int:
        """The bytes of one request's Mamba or linear attention states on this rank."""
        return self.state_item_bytes * sum(layer.mixer.state for layer in self.layers) // self.ranks

    @property
    def first_chunk_bytes(self) -> int:
        """The bytes of activations for a prompt's first chunk, or for an image."""
        config = self.model.config
        layers = self.model.layers
        mlp = (len(self.model.mlp_inputs) + 1) * max(layer.intermediate for layer in layers) + config.hidden_size
        # All of attention's outputs but the last are copied once.
        mixer = max(max(2 * layer.mixer.outputs - config.hidden_size, layer.mixer.scratch) for layer in layers)
        of_text = self.chunk_bytes(max(mlp, mixer))
        encodes_images = config.vision and self.takes_images and self.is_on_gpu
        return max(of_text, _VISION_BYTES) if encodes_images else of_text

    def chunk_bytes(self, widest: int) -> int:
        """Return the bytes of a block that holds so many elements for a token, the residuals, and the sampler."""
        config = self.model.config
        elements = widest // self.ranks + _RESIDUAL_COPIES * config.hc_mult * config.hidden_size
        sampling = self.requests * (1 + self.draft_tokens) * config.vocab_size * _SAMPLING_BYTES
        return self.batch_tokens * elements * self.item_bytes + sampling

    @property
    def unpacking_bytes(self) -> int:
        """The bytes that a later chunk takes besides, where latent attention unpacks the tokens before it."""
        if self.is_on_gpu:
            cached = int(UNPACKED_TOKENS * _UNPACKED_COPIES)
        else:
            cached = min(8 * self.context, _UNPACKED_ON_A_CPU)
        return cached * max(layer.mixer.unpacked for layer in self.model.layers) // self.ranks * self.item_bytes

    @property
    def _shared_with_draft(self) -> int:
        """The bytes of one embedding on this rank, if the draft takes the model's own, and its head. MTP layers do."""
        config = self.model.config
        is_shared = self.draft and self.draft.config is config
        return config.vocab_size * config.hidden_size * self.item_bytes // self.ranks if is_shared else 0

    @property
    def draft_bytes(self) -> int:
        """A guess at the dense weights that a draft adds. One of its matrices joins a hidden state and an embedding."""
        if not self.draft:
            return 0
        weights = WeightSizes.guess(self.draft)
        shared = (weights.embedding_bytes + weights.head_bytes) // self.ranks if self._shared_with_draft else 0
        joining = 2 * self.draft.config.hidden_size**2 * self.item_bytes
        return weights.dense_on_a_rank(self.ranks) - shared + joining

    def with_weights(self, later: Needs, frees_copies_first: bool = True) -> Needs:
        """Return `later`, plus the needs for weights that the model does not declare: second copies, and a draft's.

        A draft is built with an embedding and heads of its own, and usually frees them before the later needs arise.
        """
        rearranged = sum(layer.mixer.rearranged for layer in self.cached_layers)
        copies = (1 + len(self.draft.layers)) * self._shared_with_draft if self.draft else 0
        return {
            "rearranged weights": rearranged * self.item_bytes // self.ranks,
            DRAFT: self.draft_bytes,
            DRAFT_LOADING: max(copies - sum(later.values()), 0) if frees_copies_first else copies,
            **later,
        }

    def running_needs(self, uses_flashinfer: bool = False) -> Needs:
        """Return the needs that come with running the model: activations, kernels and graphs."""
        has_workspace = uses_flashinfer and self.is_on_gpu and not self.model.config.kv_lora_rank
        kernels = _KERNEL_BYTES + (_FLASHINFER_BYTES if has_workspace else 0)
        graphs = min(_PROMPT_GRAPH_BYTES + (self.requests - 1) * _REQUEST_GRAPH_BYTES, _MOST_GRAPH_BYTES)
        return {
            ACTIVATIONS: self.first_chunk_bytes + self.unpacking_bytes,
            GRAPHS: kernels + (graphs if self.uses_graphs else 0),
        }


def ram_needs(needs: Callable[[], Needs], is_on_gpu: bool) -> Needs:
    """Return what an engine will yet take of RAM, given what it needs of its device."""
    if is_on_gpu:
        return {GRAPHS: GPU_HOST_BYTES}
    return {name: size for name, size in needs().items() if name not in (GRAPHS, WITHHELD, MARGIN, STATES)}


def with_margin(needs: Needs) -> Needs:
    """Return an engine's needs with the usual margin, unless they have one."""
    return {**needs, MARGIN: needs.get(MARGIN, MARGIN_BYTES)}


def certain_needs(needs: Needs, needs_whole_cache: bool) -> Needs:
    """Return what a server cannot start without. Estimates count by half, so that a poor one refuses nobody."""
    shares = {ACTIVATIONS: 0.5, GRAPHS: 0.5, KV_CACHE: 1 if needs_whole_cache else 0}
    shares |= dict.fromkeys((STATES, DRAFT, DRAFT_LOADING, MARGIN), 0)
    return {name: int(size * shares.get(name, 1)) for name, size in needs.items()}
