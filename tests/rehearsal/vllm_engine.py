"""vLLM's CUDA worker and its engine core, in this process."""

import contextlib
import functools
import importlib
import itertools

import torch

from rehearsal import card as purposes
from rehearsal import tensors

VARIABLES = {
    "VLLM_DISABLE_COMPILE_CACHE": "1",  # or a later rehearsal would skip the tracing
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_PLUGINS": "moe_plugin",
}
_GRANULE = 2 << 20
_OFFLOADED_GIB = 0.25
# Inductor and these warm-ups compile kernels. Dynamo still traces the model, and vLLM still splits the graph.
_WITHOUT_COMPILERS = {"enable_jit_warmup": False, "enable_flashinfer_autotune": False, "enable_cutedsl_warmup": False}


class VirtualMemory:
    """The driver's calls with which vLLM's KV cache reserves addresses, and backs them as it grows."""

    def __init__(self, card):
        self._card, self._sizes, self._handles = card, {}, itertools.count(1)

    def granularity(self, *_):
        return _GRANULE

    def reserve(self, size):
        return next(self._handles) << 44

    def create(self, size, *_):
        self._card.take(purposes.KV_CACHE, size)
        self._sizes[handle := next(self._handles)] = size
        return handle

    def release(self, handle):
        self._card.take(purposes.KV_CACHE, -self._sizes.pop(handle))

    def _nothing(self, *_):
        return None

    ensure_context = unusable_runtime_reason = map = unmap = set_access = free_reserved = _nothing


class SleepingAllocator:
    """Stands in for the allocator of vLLM's sleep mode, and gives nothing back."""

    def use_memory_pool(self, tag=None):
        return contextlib.nullcontext()

    def get_current_usage(self):
        return 0

    def _nothing(self, *_, **__):
        return None

    sleep = wake_up = release_pools = _nothing


def import_as_on_gpu():
    from vllm import platforms

    platform = "rocm.RocmPlatform" if torch.version.hip else "cuda.CudaPlatform"
    platforms.resolve_current_platform_cls_qualname = lambda: f"vllm.platforms.{platform}"
    platforms._current_platform = None
    for name in ("engine.arg_utils", "v1.engine.llm_engine", "v1.worker.gpu_worker", "v1.worker.gpu.model_runner"):
        importlib.import_module(f"vllm.{name}")


def adapt(card):
    from vllm import _custom_ops
    from vllm.config import ModelConfig
    from vllm.model_executor.models import registry
    from vllm.utils import extensible_tensor, vmm_driver
    from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
    from vllm.v1.worker.gpu.async_utils import AsyncOutput
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.lora_model_runner_mixin import LoRAModelRunnerMixin

    # A model's encoders are built and take their VRAM, but without its tokenizer and processor no image can be made up.
    ModelConfig.supports_multimodal_inputs = False
    registry._run_in_subprocess = lambda inspect: inspect()
    if card.is_amd:  # whose KV cache is an ordinary tensor, and whose allocator for sleep needs ROCm's runtime
        card.charge(Worker, "initialize_from_config", purposes.KV_CACHE)
    else:
        cumem = importlib.import_module("vllm.device_allocator.cumem")
        cumem.cumem_available, cumem.CuMemAllocator.get_instance = True, SleepingAllocator
    vmm_driver.CudaVmmDriver = lambda: VirtualMemory(card)
    # Layers that share memory are told by their addresses.
    at_address = functools.cache(lambda _, size: tensors.uncounted([size], [1], torch.uint8))
    extensible_tensor.uint8_tensor_from_ptr = lambda address, size, _: at_address(address, size)
    CPUOffloadingSpec._uses_shared_region = lambda _: False  # so /dev/shm needs no room
    card.charge(Worker, "load_model", purposes.DENSE)
    card.charge(LoRAModelRunnerMixin, "load_lora_model", purposes.LORA)
    stock_profile = Worker.determine_available_memory
    Worker.determine_available_memory = lambda worker: card.load_kernels() or stock_profile(worker)
    tensors.RESULTS.update(_RESULTS)
    # Its sampler would ask a compiled kernel how many of its programs fit the card.
    sampler = importlib.import_module("vllm.v1.sample.ops.topk_topp_triton")
    sampler.capacity = lambda *_: card.properties.multi_processor_count
    # Its batch-invariant kernels would ask the driver, which ends the process if there is no GPU.
    shared_bytes = card.properties.shared_memory_per_block_optin
    _custom_ops.get_max_shared_memory_per_block_device_attribute = lambda _: shared_bytes
    stock_output = AsyncOutput.get_output

    def get_output(output):
        output.num_sampled_tokens_np.fill(1)  # which the sampler's kernel would have written
        return stock_output(output)

    AsyncOutput.get_output = get_output


def fill_stand_ins_with(fill):
    """Have the dummy loader give that function each of the plugin's stand-ins."""
    from vllm.model_executor.model_loader import dummy_loader, weight_utils

    stock = weight_utils.initialize_single_dummy_weight

    def initialize(tensor, *args, **kwargs):
        return fill(tensor) if type(tensor).__name__ == "StandIn" else stock(tensor, *args, **kwargs)

    dummy_loader.initialize_single_dummy_weight = weight_utils.initialize_single_dummy_weight = initialize


def _attention(queries, keys, values, out, *_, **__):
    out = queries.new_empty(*queries.shape[:-1], values.shape[-1]) if out is None else out
    return [out, queries.new_empty(queries.shape[1], queries.shape[0], dtype=torch.float32)]


def _attention_on_hopper(queries, keys, values, new_keys, new_values, latent_queries, out, *_, **__):
    out, sums = _attention(queries, keys, values, out)
    return out, sums, sums.new_empty(0), sums.new_empty(0)


def _sparse_attention(queries, results):
    """The output goes to a tensor that vLLM has allocated, and it reads nothing else."""
    return tuple(queries.new_empty(0) for _ in range(results))


def _index_logits(queries, query_scales, keys, *_, **__):
    return queries.new_empty(len(queries), len(keys), dtype=torch.float32)


def _paged_index_logits(queries, query_scales, cache, weights, lengths, blocks, schedule, longest, *_, **__):
    return queries.new_empty(len(weights), longest, dtype=torch.float32)


def _index_schedule(lengths, block_tokens, processors, *_, **__):
    return lengths.new_zeros(processors + 1, 2)


def _padded_queries(queries, keys, cache, slots, positions, angles, heads, *_, **__):
    return queries.new_empty(len(queries), heads, queries.shape[-1])


_RESULTS = {
    "_C::weak_ref_tensor": lambda tensor: tensors.uncounted(tensor.shape, tensor.stride(), tensor.dtype),
    "_C::get_cuda_view_from_cpu_tensor": lambda host: tensors.uncounted(host.shape, host.stride(), host.dtype),
    "_C::fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert": _padded_queries,
    "_flashmla_C::sparse_decode_fwd": lambda queries, *_, **__: _sparse_attention(queries, 4),
    "_flashmla_C::sparse_prefill_fwd": lambda queries, *_, **__: list(_sparse_attention(queries, 3)),
    "_vllm_fa2_C::varlen_fwd": _attention,
    "_vllm_fa3_C::fwd": _attention_on_hopper,
    "_vllm_fa3_C::get_scheduler_metadata": lambda *_, **__: torch.zeros(1, dtype=torch.int32, device="cuda"),
    "deep_gemm::fp8_fp4_mqa_logits": _index_logits,
    "deep_gemm::fp8_fp4_paged_mqa_logits": _paged_index_logits,
    "deep_gemm::get_num_sms": lambda: torch.cuda.get_device_properties(0).multi_processor_count,
    "deep_gemm::get_paged_mqa_logits_metadata": _index_schedule,
    "deep_gemm::transform_sf_into_required_layout": lambda scales, *_, **__: scales.clone(),
}


class Server:
    def __init__(self, folder, flags, has_weights, scratch):
        from vllm.engine.arg_utils import AsyncEngineArgs
        from vllm.entrypoints.common.cli_args import make_arg_parser, validate_parsed_serve_args
        from vllm.usage.usage_lib import UsageContext
        from vllm.utils.argparse_utils import FlexibleArgumentParser
        from vllm.v1.engine.llm_engine import LLMEngine

        own = ["--skip-tokenizer-init", *([] if has_weights else ["--load-format", "dummy"])]
        parsed = make_arg_parser(FlexibleArgumentParser()).parse_args(["--model", folder, *own, *flags])
        validate_parsed_serve_args(parsed)
        arguments = AsyncEngineArgs.from_cli_args(parsed)
        arguments.reasoning_parser = ""  # which needs the tokenizer
        if arguments.kv_offloading_size:  # it would take this machine's RAM
            arguments.kv_offloading_size = _OFFLOADED_GIB
        arguments.compilation_config.backend = "eager"
        vars(arguments.kernel_config).update(_WITHOUT_COMPILERS)
        self._engine = LLMEngine.from_engine_args(arguments, UsageContext.OPENAI_API_SERVER)
        config = self._engine.vllm_config
        self.context = config.model_config.max_model_len
        self.prefill_chunk = config.scheduler_config.max_num_batched_tokens
        self.requests = config.scheduler_config.max_num_seqs
        self.may_sleep, self.sleep, self.wake = arguments.enable_sleep_mode, self._engine.sleep, self._engine.wake_up

    def generate(self, prompts, new_tokens, most_steps):
        from vllm import SamplingParams

        sampling = SamplingParams(max_tokens=new_tokens, top_p=0.9, top_k=20, ignore_eos=True, detokenize=False)
        for prompt in prompts:
            self._engine.add_request(str(prompt[0]), {"prompt_token_ids": prompt}, sampling)
        for _ in range(most_steps):
            if not self._engine.has_unfinished_requests():
                return
            self._engine.step()
        raise RuntimeError(f"the requests are not finished after {most_steps} steps")
