"""What an engine will yet allocate on a rank, once its model is declared. All but the KV cache are estimates."""

from dataclasses import dataclass

from moe_plugin.planning.architecture import Architecture
from moe_plugin.planning.budget import Needs
from moe_plugin.planning.weights import Weights

KV_CACHE, ACTIVATIONS, GRAPHS, MARGIN = "KV cache", "activations", "graphs and kernels", "margin"
BUFFERS, WITHHELD = "plugin's buffers", "kept free by the engine"
PAGE_TABLES, DRAFT, UNLOADED = "page tables of pinned RAM", "draft model", "dense weights yet to load"

MARGIN_BYTES = 512 << 20  # for rounded allocations, and for what the estimates miss
_KERNEL_BYTES = _GRAPH_BYTES = 512 << 20
_VISION_BYTES = 1536 << 20  # an allowance for encoding an image, which is over before the text runs
_SAMPLING_BYTES = 24  # for each logit: copies in fp32, and the indices of a sort
UNPACKED_TOKENS = 8192  # of a latent cache at a time. On CUDA the plugin lowers the engines' own figures to this.
_UNPACKED_ON_A_CPU = 1 << 16
_UNPACKED_COPIES = 1.5  # there are 2.5, but the room of the widest block is partly free by then
_PAGE_TOKENS = 256  # caches come in pages, and hold one back

# vLLM leaves the larger of these unused, even with a utilization of 1.
_VLLM_FLOOR_BYTES, _VLLM_SHARE_OF_ACTIVATIONS = 1 << 30, 0.75
_VLLM_BATCHES_IN_FLIGHT, _VLLM_STATES = 2, 3
_VLLM_PADDING = 1.25  # of the pages that hold DeepSeek-V4's uncompressed tokens, to the size of its other pages
_VLLM_LOGIT_ROWS = 1024  # of a prompt at a time, for its logprobs. vLLM keeps room for them, asked for or not.
_SGLANG_STATES = 5  # for each request, with its checkpoints


@dataclass(frozen=True)
class Workload:
    model: Architecture
    context: int
    batch_tokens: int
    requests: int
    ranks: int = 1  # of tensor parallelism
    stages: int = 1
    item_bytes: int = 2
    cache_item_bytes: int = 2
    uses_graphs: bool = True
    is_on_gpu: bool = True
    draft: Architecture | None = None  # for speculative decoding
    draft_tokens: int = 0  # that a step verifies for each request

    def cache_bytes(self, tokens: int, windowed_tokens: int) -> int:
        layers = self.model.layers + (self.draft.layers if self.draft else [])
        elements = sum(
            max(mixer.heads // self.ranks, 1) * (mixer.kept * tokens + mixer.windowed * windowed_tokens)
            for mixer in (layer.mixer for layer in layers)
        )
        return self._of_a_stage(elements * self.cache_item_bytes)

    @property
    def state_bytes(self) -> int:
        """Of one request."""
        return self._of_a_stage(4 * sum(layer.mixer.state for layer in self.model.layers) // self.ranks)

    @property
    def activation_bytes(self) -> int:
        """The outputs of the widest block twice over, the residual streams, and the sampler's."""
        config = self.model.config
        blocks = (block for layer in self.model.layers for block in (layer.mixer.matrices, layer.mlp))
        widest = max(sum(rows for rows, _ in block.values()) for block in blocks)
        elements = 2 * widest // self.ranks + 4 * config.hc_mult * config.hidden_size
        cached = (
            int(UNPACKED_TOKENS * _UNPACKED_COPIES) if self.is_on_gpu else min(8 * self.context, _UNPACKED_ON_A_CPU)
        )
        unpacked = cached * max(each.mixer.unpacked for each in self.model.layers)
        sampling = self.requests * config.vocab_size * _SAMPLING_BYTES
        of_text = (self.batch_tokens * elements + unpacked // self.ranks) * self.item_bytes + sampling
        return max(of_text, _VISION_BYTES) if config.vision and self.is_on_gpu else of_text

    def common_needs(self) -> Needs:
        # Latent attention keeps a second copy of the matrix that unpacks it.
        rearranged = sum(layer.mixer.unpacked for layer in self.model.layers) * self.model.config.kv_lora_rank
        return {
            "rearranged weights": self._of_a_stage(rearranged * self.item_bytes // self.ranks),
            DRAFT: Weights.calculate(self.draft).dense_on_a_rank(self.ranks) if self.draft else 0,
        }

    def running_needs(self) -> Needs:
        return {ACTIVATIONS: self.activation_bytes, GRAPHS: _KERNEL_BYTES + _GRAPH_BYTES * self.uses_graphs}

    def _of_a_stage(self, size: int) -> int:
        layers = len(self.model.layers)
        return size * -(-layers // self.stages) // layers


def vllm_cache_bytes(work: Workload, frees_windows: bool = True) -> int:
    """For one request of the whole context, without which vLLM does not start."""
    tokens, layers = work.context + _PAGE_TOKENS, work.model.layers
    in_flight = work.model.config.window + _VLLM_BATCHES_IN_FLIGHT * work.batch_tokens + _PAGE_TOKENS
    windowed = min(in_flight, tokens) if frees_windows else tokens
    waiting = 4 * sum(layer.mixer.uncompressed for layer in layers) * windowed // work.stages
    size = work.cache_bytes(tokens, windowed) + int(waiting * _VLLM_PADDING)
    recurrent = sum(layer.mixer.state > 0 for layer in layers)
    attending = sum(layer.mixer.kept + layer.mixer.windowed > 0 for layer in layers)
    if not (recurrent and attending):
        return size + (work.requests + _VLLM_STATES) * work.state_bytes
    # A page holds a layer's state, rounded up to whole tokens. A block has a page for each layer of a group.
    page = work.state_bytes // recurrent + work.cache_bytes(_PAGE_TOKENS, _PAGE_TOKENS) // attending
    fewer, more = sorted((attending, recurrent))
    group = more if more < 1.5 * fewer else fewer
    attending_groups, recurrent_groups = -(-attending // group), -(-recurrent // group)
    blocks = attending_groups + _VLLM_STATES * recurrent_groups + 1
    one_request = size * attending_groups * group // attending + blocks * group * page
    return max(one_request, (work.requests + 1) * group * page * work.uses_graphs)  # graphs need a block for each


def vllm_needs(work: Workload, cache_bytes: int, withheld: int = 0) -> Needs:
    """`withheld` is what --gpu-memory-utilization leaves of the memory that was free at the start."""
    running = work.running_needs()
    logits = _VLLM_LOGIT_ROWS * work.model.config.vocab_size * work.item_bytes * work.is_on_gpu
    activations = max(running[ACTIVATIONS], logits)
    least = max(_VLLM_FLOOR_BYTES, int(_VLLM_SHARE_OF_ACTIVATIONS * activations))
    return {
        **work.common_needs(),
        KV_CACHE: cache_bytes,
        **running,
        ACTIVATIONS: activations,
        WITHHELD: max(withheld, least),
    }


def sglang_states(work: Workload) -> int | None:
    """The Mamba states that let all the requests run at once. None for a model that has none."""
    return _SGLANG_STATES * work.requests if work.state_bytes else None


def sglang_cache_bytes(
    work: Workload, window_ratio: float = 0.8, state_ratio: float = 0.9, states: int | None = None
) -> int:
    """SGLang divides its pool by fixed ratios, unless it is given a number of states. One more state is padding."""
    tokens = work.context + _PAGE_TOKENS
    if work.is_on_gpu and work.cache_bytes(0, 1):  # or the windows' part of the pool would cut every chunk short
        tokens = max(tokens, int((work.batch_tokens + work.model.config.window + _PAGE_TOKENS) / window_ratio))
    size = work.cache_bytes(tokens, int(window_ratio * tokens))
    if not work.state_bytes:
        return size
    verified = (work.requests + 1) * work.draft_tokens
    state_bytes = ((states or _SGLANG_STATES * work.requests) + 1 + verified) * work.state_bytes
    return size + state_bytes if states else int(max(size, state_bytes / state_ratio) * (1 + state_ratio))


def sglang_needs(work: Workload, cache_bytes: int, withheld: int | None = None) -> Needs:
    """`withheld` is what --mem-fraction-static leaves for activations and graphs. By default, it is just enough."""
    running = work.running_needs()
    spare = MARGIN_BYTES if withheld is None else max(withheld - sum(running.values()), 0)
    return {**work.common_needs(), KV_CACHE: cache_bytes, **running, WITHHELD: spare}


def certain_needs(needs: Needs, needs_whole_cache: bool) -> Needs:
    """What a server cannot start without. Estimates count by half, so that a poor one refuses nobody."""
    shares = {ACTIVATIONS: 0.5, GRAPHS: 0.5, DRAFT: 0, MARGIN: 0, KV_CACHE: needs_whole_cache}
    return {name: int(size * shares.get(name, 1)) for name, size in needs.items()}
