"""What `torch.cuda` and `torch.accelerator` would do on the made-up card."""

import contextlib
from collections import defaultdict

import torch
import torch.distributed as dist

from rehearsal import tensors


def _nothing(*_, **__):
    return None


def _constant(value):
    return lambda *_, **__: value


class _Scope(contextlib.nullcontext):
    id = (0, 1)  # of a memory pool

    def __init__(self, *_, **__):
        super().__init__()


class Stream(_Scope):
    """The current one never changes and gets all the work, so there is no order to keep between them."""

    device, device_index, device_type, stream_id, priority, cuda_event = tensors.CUDA, 0, 1, 0, 0, 0
    wait = wait_event = wait_stream = record = _nothing
    query, elapsed_time, priority_range = _constant(True), _constant(1.0), staticmethod(_constant((0, -5)))

    def record_event(self, event=None):
        return event or Event()


class Event(Stream):
    pass


def _graphs(card, runtime):
    class Graph:
        reset = instantiate = register_generator_state = enable_debug_mode = _nothing
        pool, raw_cuda_graph_exec = _constant(_Scope.id), _constant(0)

        def __init__(self, *_, **__):
            pass

        def capture_begin(self, *_, **__):
            card.begin_capture()
            runtime.begin_capture()

        def capture_end(self):
            card.end_capture()
            self._replay = runtime.end_capture()

        def replay(self):
            card.events["graphs replayed"] += 1
            self._replay()

    class Capturing:
        default_capture_stream = None

        def __init__(self, cuda_graph, *_, **__):
            self._graph = cuda_graph

        def __enter__(self):
            self._graph.capture_begin()

        def __exit__(self, *_):
            self._graph.capture_end()

    return {"CUDAGraph": Graph, "graph": Capturing, "is_current_stream_capturing": lambda: card.is_capturing}


def _memory(card):
    def statistics(*_, **__):
        values = {
            "allocated_bytes.all.current": card.allocated,
            "allocated_bytes.all.peak": card.peak,
            "reserved_bytes.all.current": card.reserved,
            "reserved_bytes.all.peak": max(card.reserved, card.peak),
        }
        return defaultdict(int, values)

    def limit(fraction, *_):
        card.torch_limit = int(fraction * card.total_bytes)

    return {
        **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda *_, **__: (card.free_bytes, card.total_bytes)),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), lambda *_, **__: card.peak),
        "memory_allocated": lambda *_, **__: card.allocated,
        "memory_reserved": lambda *_, **__: card.reserved,
        "memory_stats": statistics,
        "memory_snapshot": _constant([]),
        "reset_peak_memory_stats": lambda *_, **__: setattr(card, "peak", card.allocated),
        "empty_cache": lambda: card.empty_cache(),
        "set_per_process_memory_fraction": limit,
    }


def install(card, runtime):
    """The plugin's native code runs on `runtime`, so that is what streams and graphs lead to."""

    def synchronize(*_, **__):
        if card.is_capturing:
            raise RuntimeError("the GPU is waited for while a graph is being captured, which CUDA forbids")
        runtime.synchronize()

    current = Stream()
    Stream.synchronize = synchronize
    Stream.cuda_stream = property(lambda stream: runtime.stream() if stream is current else id(stream))
    properties = card.properties
    idle = "_lazy_init init set_device set_device_index set_stream empty_host_cache ipc_collect"
    replacements = {
        **dict.fromkeys(f"{idle} manual_seed manual_seed_all set_rng_state".split(), _nothing),
        **dict.fromkeys(("is_available", "is_bf16_supported"), _constant(True)),
        **dict.fromkeys(("device_count", "_device_count_nvml"), _constant(1)),
        **dict.fromkeys(("current_device", "current_device_index"), _constant(0)),
        **dict.fromkeys(("current_stream", "default_stream"), _constant(current)),
        **dict.fromkeys(("stream", "device", "device_index", "MemPool", "use_mem_pool"), _Scope),
        "current_accelerator": _constant(torch.device("cuda")),
        "get_device_properties": _constant(properties),
        "get_device_capability": _constant((properties.major, properties.minor)),
        "get_device_name": _constant(properties.name),
        "get_rng_state": _constant(torch.zeros(16, dtype=torch.uint8)),
        "graph_pool_handle": _constant(_Scope.id),
        "synchronize": synchronize,
        "Stream": Stream,
        "Event": Event,
        **_memory(card),
        **_graphs(card, runtime),
    }
    for module in (torch.cuda, torch.accelerator):
        for name in replacements.keys() & dir(module):
            setattr(module, name, _distinct(replacements[name]))
    torch.cuda.nvtx.range_push, torch.cuda.nvtx.range_pop = _distinct(_nothing), _distinct(_nothing)
    torch.Stream, torch.Event, torch._C._cuda_getCurrentRawStream = Stream, Event, _constant(0)
    _keep_generators_on_the_cpu()
    _keep_collectives_on_the_cpu()


def _distinct(value):
    """Dynamo has a rule for each of torch's functions, and refuses one object under two names."""
    return value if isinstance(value, type) else lambda *args, **kwargs: value(*args, **kwargs)


def _keep_generators_on_the_cpu():
    stock = torch.Generator

    class Generator(stock):
        def __new__(cls, device=None):
            return stock("cpu")

    torch.Generator = Generator


def _keep_collectives_on_the_cpu():
    """There is one rank, so a collective has nothing to do."""
    stock_init, stock_group = dist.init_process_group, dist.new_group

    def init_process_group(backend=None, *args, **kwargs):
        return stock_init("gloo", *args, **kwargs | {"pg_options": None, "device_id": None})

    def skipping(stock):
        return lambda tensor, *args, **kwargs: None if tensors.is_on_card(tensor) else stock(tensor, *args, **kwargs)

    dist.init_process_group = init_process_group
    dist.new_group = lambda ranks=None, **_: stock_group(ranks, backend="gloo")
    for name in ("all_reduce", "broadcast", "all_gather_into_tensor", "reduce_scatter_tensor"):
        setattr(dist, name, skipping(getattr(dist, name)))
