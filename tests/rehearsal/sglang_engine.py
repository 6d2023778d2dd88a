"""SGLang's scheduler in its CUDA mode, in this process. It opens no port."""

import contextlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import itertools
import logging
import os
import re
import sys
from array import array
from importlib import metadata
from pathlib import Path
from types import SimpleNamespace

import torch

from rehearsal import card as purposes
from rehearsal import gpu_libraries, tensors

VARIABLES = {
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_PLUGINS": "moe_plugin",
    "TORCHDYNAMO_DISABLE": "1",
}
_ABSENT = ("deep_gemm", "flash_attn", "flash_mla", "sgl_fa3", "sgl_kernel")


def _like(x, *_, out=None, **__):
    return torch.empty_like(x) if out is None else out


def _halved(x, out=None, **_):
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2) if out is None else out


def _product(a, b, a_scales, b_scales, out_dtype, *_, **__):
    return a.new_empty(a.shape[0], b.shape[1], dtype=out_dtype)


def _attention(*args, out=None, return_softmax_lse=False, **kwargs):
    queries, _, values = (*args, *(kwargs[name] for name in ("q", "k", "v", "k_cache", "v_cache") if name in kwargs))[
        :3
    ]
    result, sums = _latent_attention(queries, head_dim_v=values.shape[-1])
    result = result if out is None else out
    return (result, sums.t()) if return_softmax_lse else result


def _latent_attention(q, *_, head_dim_v=512, **__):
    return q.new_empty(*q.shape[:-1], head_dim_v), q.new_empty(q.shape[:-1], dtype=torch.float32)


# The functions of those libraries that return a tensor. The others write to one that Python has allocated.
_RESULTS = {
    **dict.fromkeys(("rmsnorm", "gemma_rmsnorm"), _like),
    **dict.fromkeys(("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"), _halved),
    **dict.fromkeys(("fp8_scaled_mm", "fp8_blockwise_scaled_mm"), _product),
    **dict.fromkeys(("flash_attn_with_kvcache", "flash_attn_varlen_func"), _attention),
    "flash_mla_with_kvcache": _latent_attention,
    "flash_mla_sparse_fwd": lambda q, *_, d_v=512, **__: (*_latent_attention(q, head_dim_v=d_v), None),
    "get_scheduler_metadata": lambda *_, **__: torch.zeros(1, dtype=torch.int32, device="cuda"),
    "get_num_sms": lambda: torch.cuda.get_device_properties(0).multi_processor_count,
    "weak_ref_tensor": lambda tensor: tensors.uncounted(tensor.shape, tensor.stride(), tensor.dtype),
}


class CompressionPlanner:
    """A compiled part of DeepSeek-V4's attention, which allocates its own results: 16 bytes a token, and 8."""

    def plan_decode(self, requests, *_):
        return requests.new_empty(len(requests), 16, dtype=torch.uint8)

    def plan_prefill(self, requests, *arguments):
        return [requests.new_empty(arguments[5], size, dtype=torch.uint8) for size in (16, 8)]


class MemorySaver:
    """Stands in for torch_memory_saver, and gives nothing back."""

    enabled = False

    def region(self, *_, **__):
        return contextlib.nullcontext()

    def cuda_graph(self, tag=None, **options):
        return torch.cuda.graph(**options)

    def pause(self, tag):
        pass

    disable, resume = region, pause


class AbsentLibraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """SGLang's compiled libraries are not installed."""

    def __init__(self, names):
        self._names = names

    def find_spec(self, name, path, target=None):
        if name == "sgl_kernel.scalar_type":  # plain Python, which vLLM has too
            return importlib.util.spec_from_file_location(name, Path(torch.__file__).parents[1] / "vllm/scalar_type.py")
        is_absent = name.split(".")[0] in self._names
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_absent else None

    def exec_module(self, module):
        def function(name):
            if name.startswith("__"):
                raise AttributeError(name)
            if name[0].isupper():
                return gpu_libraries.Kernels
            return lambda *args, **kwargs: _RESULTS.get(name, gpu_libraries.compiled)(*args, **kwargs)

        module.__getattr__ = function


class Models(dict):
    """SGLang's classes by name. It would import hundreds at once, and this imports each when it is asked for."""

    def __init__(self):
        (folder,) = importlib.util.find_spec("sglang.srt.models").submodule_search_locations
        self.modules = {path.stem: path.read_text().partition("\nEntryClass")[2] for path in Path(folder).glob("*.py")}

    def __contains__(self, name):
        return self.get(name) is not None

    def __missing__(self, name):
        for module, entry in self.modules.items():
            if re.search(rf"\b{re.escape(name)}\b", entry):
                return getattr(importlib.import_module(f"sglang.srt.models.{module}"), name)
        return None

    def get(self, name):
        return self[name]


def import_as_on_gpu():
    sys.modules["vllm"] = None  # which SGLang would use if it found it
    sys.modules["IPython.display"] = SimpleNamespace(HTML=None, display=None)  # for 0.5.23's notebooks
    sys.modules["torch_memory_saver"] = SimpleNamespace(torch_memory_saver=MemorySaver())
    sys.meta_path.insert(0, AbsentLibraries((*_ABSENT, "aiter") if torch.version.hip else _ABSENT))
    loader = importlib.import_module("sglang.kernels.jit.utils.compile.loader")
    gpu_libraries.replace_everywhere(loader.load_jit, gpu_libraries.compiled)
    importlib.import_module("sglang.srt.managers.scheduler")
    importlib.import_module("sglang.srt.managers.tp_worker")
    models = Models()
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(models.modules)
    importlib.import_module("sglang.srt.models.registry").ModelRegistry.models = models


def adapt(card):
    from sglang.kernels.jit.utils import occupancy
    from sglang.kernels.ops.attention.dsv4 import compress
    from sglang.kernels.ops.memory import small_copy
    from sglang.srt import utils
    from sglang.srt.managers.utils import GenerationBatchResult
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.model_executor.runner_backend import full_cuda_graph_backend
    from sglang.srt.plugins import load_plugins

    load_plugins()
    for asks_the_driver in (utils.get_nvgpu_memory_capacity, utils.get_amdgpu_memory_capacity):
        gpu_libraries.replace_everywhere(asks_the_driver, lambda: card.total_bytes >> 20)
    # Where these kernels decline, torch copies a batch's lengths, and their values stay known.
    small_copy.try_small_copy = lambda *_: False
    _leave_host_pools_hollow()
    if metadata.version("sglang") == "0.5.23":  # whose tree in Rust would see that the card's tensors are meta ones
        os.environ["SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND"] = "python"
    else:
        from sglang.kernels.ops.memory import small_field_copy
        from sglang.kernels.ops.sampling import softmax_jit

        small_field_copy.cached_small_field_copy = small_copy.try_small_copy
        for is_usable in (softmax_jit.can_softmax, softmax_jit.can_softmax_sample):  # they would ask the driver
            gpu_libraries.replace_everywhere(is_usable, lambda *_, **__: False)
    compress._jit_compress_plan_module, torch.from_dlpack = CompressionPlanner, lambda tensor: tensor
    occupancy._get_max_active_clusters = lambda size, _: card.properties.multi_processor_count // size
    # No draft token is accepted, but the target's own is.
    GenerationBatchResult.accept_lens = property(
        lambda result: result.lengths,
        lambda result, given: setattr(result, "lengths", None if given is None else torch.ones_like(given)),
    )
    full_cuda_graph_backend._upload_cuda_graph = lambda *_: None
    card.charge(ModelRunner, "load_model", purposes.DENSE)
    card.charge(ModelRunner, "init_lora_manager", purposes.LORA)
    card.charge(ModelRunner, "alloc_memory_pool", purposes.KV_CACHE)
    stock_attention = ModelRunner.init_attention_backends
    ModelRunner.init_attention_backends = lambda runner: card.load_kernels() or stock_attention(runner)


def _leave_host_pools_hollow():
    """The prefix cache in RAM gets addresses, and is never touched or pinned."""
    from sglang.srt.mem_cache.pool_host import base, common

    base.available_host_memory_bytes = lambda *_, **__: 1 << 50
    common.HostTensorAllocator.allocate = lambda _, dims, dtype, device: torch.empty(dims, dtype=dtype)
    common._cuda_host_register = lambda *_, **__: None


def fill_stand_ins_with(fill):
    """Have the dummy loader give that function each of the plugin's stand-ins, and touch no other weight."""
    from sglang.srt.model_loader import loader

    def initialize(model, *_, **__):
        for parameter in model.parameters():
            if type(parameter).__name__ == "StandIn":
                fill(parameter)

    loader.initialize_dummy_weights = initialize


class Server:
    def __init__(self, folder, flags, has_weights, scratch):
        from sglang.srt.managers import scheduler
        from sglang.srt.runtime_context import get_schedule
        from sglang.srt.server_args import PortArgs, prepare_server_args

        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/ranks"
        own = ["--host", "127.0.0.1", "--skip-tokenizer-init", "--grammar-backend", "none"]
        own += [] if has_weights else ["--load-format", "dummy"]
        arguments = prepare_server_args(["--model-path", folder, *own, *flags])
        logging.basicConfig(level=logging.INFO, force=True)
        arguments.resolve_once()
        arguments.check_server_args()
        scheduler.publish(arguments, role="scheduler", ranks=scheduler.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        self._scheduler = scheduler.Scheduler(arguments, PortArgs.init_new(arguments))
        self.context = min(self._scheduler.model_config.context_len, self._scheduler.max_total_num_tokens)
        self.prefill_chunk = get_schedule().chunked_prefill_size
        self.requests = self._scheduler.max_running_requests
        self.may_sleep = arguments.enable_memory_saver

    def sleep(self):
        from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqInput

        self._scheduler.weight_updater.release_memory_occupation(ReleaseMemoryOccupationReqInput())

    def wake(self):
        from sglang.srt.managers.io_struct import ResumeMemoryOccupationReqInput

        self._scheduler.weight_updater.resume_memory_occupation(ResumeMemoryOccupationReqInput())

    def generate(self, prompts, new_tokens, most_steps):
        scheduler, steps = self._scheduler, itertools.count()
        if max(map(len, prompts)) >= scheduler.max_req_input_len:  # of which SGLang would tell only its client
            raise RuntimeError(f"the server takes prompts of fewer than {scheduler.max_req_input_len} tokens")

        def ingest_requests():
            if (step := next(steps)) == 0:
                scheduler.process_input_requests([_request(prompt, new_tokens) for prompt in prompts])
            elif step > most_steps:
                raise RuntimeError(f"the requests are not finished after {most_steps} steps")

        scheduler.ingest_requests, scheduler.gracefully_exit = ingest_requests, False
        scheduler.on_idle = lambda: setattr(scheduler, "gracefully_exit", True)
        scheduler.run_event_loop()


def _request(prompt, new_tokens):
    from sglang.srt.managers.io_struct import TokenizedGenerateReqInput
    from sglang.srt.sampling.sampling_params import SamplingParams

    sampling = SamplingParams(max_new_tokens=new_tokens, top_p=0.9, top_k=20, ignore_eos=True)
    sampling.normalize(None)
    return TokenizedGenerateReqInput(
        rid=str(prompt[0]),
        input_text="",
        input_ids=array("q", prompt),
        sampling_params=sampling,
        logprob_start_len=-1,
        top_logprobs_num=0,
        **dict.fromkeys(("input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")),
        **dict.fromkeys(("return_logprob", "stream"), False),
    )
