"""Every private name of vLLM that the plugin touches. All of them are checked at start.

vLLM's model code is imported only once the plugin has been asked for.
"""

from moe_plugin.engines.private_names import PrivateNames
from moe_plugin.engines.vllm import VLLM

_MOE = "vllm.model_executor.layers.fused_moe"
_QUANTIZATION = "vllm.model_executor.layers.quantization"
_LOADERS = "vllm.model_executor.model_loader"
_LATENT_ATTENTION = "vllm.model_executor.layers.attention.mla_attention"
_VOCABULARY = "vllm.model_executor.layers.vocab_parallel_embedding"
_DENSE_METHOD = (
    "apply(layer,x,bias) "
    "create_weights(layer,input_size_per_partition,output_partition_sizes,input_size,output_size,params_dtype,...)"
)

# Engine arguments that would bypass the plugin or move its weights, with the one value of each that does not.
CONFLICTS = {
    "cpu_offload_gb": 0,
    "enable_dbo": False,
    "enable_elastic_ep": False,
    "enable_eplb": False,
    "moe_backend": "auto",
    "monokernel": False,
    "offload_group_size": 0,
    "weight_transfer_config": None,
}
PROMPT_CAPTURE_SIZES = (
    "cudagraph_capture_sizes",
    "max_cudagraph_capture_size",
    "max_prefill_cudagraph_capture_tokens",
    "prefill_cudagraph_capture_token_sizes",
)

_NAMES = {
    "EngineArgs": (
        "vllm.engine.arg_utils",
        "add_cli_args(parser) from_cli_args(args) create_engine_config additional_config compilation_config "
        "kernel_config numa_bind numa_bind_nodes numa_bind_cpus max_num_batched_tokens max_num_seqs kv_cache_dtype "
        "_set_default_max_num_seqs_and_batched_tokens_args(usage_context,model_config,parallel_config) "
        "model tokenizer revision served_model_name generation_config "
        f"quantization speculative_config get_batch_defaults {' '.join(CONFLICTS)}",
    ),
    "UsageContext": ("vllm.usage.usage_lib", "OPENAI_API_SERVER"),
    "get_world_group": ("vllm.distributed", "()"),
    "GroupCoordinator": ("vllm.distributed", "cpu_group"),
    "WorkerBase": (
        "vllm.v1.worker.worker_base",
        "load_model compile_or_warm_up_model execute_model add_lora(lora_request) vllm_config local_rank",
    ),
    "Worker": ("vllm.v1.worker.gpu_worker", "init_snapshot requested_memory reload_weights sleep wake_up(tags)"),
    "EngineCore": ("vllm.v1.engine.core", "sleep(level) vllm_config"),
    "envs": (
        "vllm",
        "VLLM_ROCM_USE_AITER VLLM_ROCM_USE_AITER_MOE VLLM_BATCH_INVARIANT VLLM_USE_MODELSCOPE "
        "VLLM_CPU_OMP_THREADS_BIND VLLM_ENABLE_V1_MULTIPROCESSING",
    ),
    "MemorySnapshot": ("vllm.utils.mem_utils", "free_memory"),
    "current_platform": ("vllm.platforms", "is_cpu is_cuda is_rocm get_device_capability get_device_total_memory"),
    "CUDAGraphMode": ("vllm.config", "NONE"),
    "CompilationConfig": ("vllm.config", f"cudagraph_mode {' '.join(PROMPT_CAPTURE_SIZES)}"),
    "SchedulerConfig": ("vllm.config", "max_num_batched_tokens max_num_seqs disable_hybrid_kv_cache_manager"),
    "CacheConfig": ("vllm.config", "cache_dtype kv_cache_memory_bytes"),
    "SpeculativeConfig": ("vllm.config", "method draft_model_config draft_load_config num_speculative_tokens"),
    "MultiModalConfig": ("vllm.config", "get_limit_per_prompt(modality)"),
    "LoadConfig": ("vllm.config", "load_format download_dir"),
    "ModelConfig": (
        "vllm.config",
        "model revision is_moe hf_config hf_text_config dtype head_dtype max_model_len original_max_model_len "
        "enable_sleep_mode enforce_eager multimodal_config _apply_dict_overrides(config,overrides)",
    ),
    "model": ("vllm.config", "get_config"),
    "ParallelConfig": (
        "vllm.config",
        "local_world_size tensor_parallel_size pipeline_parallel_size data_parallel_size_local "
        "data_parallel_rank_local decode_context_parallel_size nnodes worker_cls",
    ),
    "MLACommonMetadataBuilder": (_LATENT_ATTENTION, "determine_chunked_prefill_workspace_size(vllm_config)"),
    "align_mla_chunked_context_workspace_size": (_LATENT_ATTENTION, "(vllm_config,workspace_size)"),
    "get_model_loader": (_LOADERS, "(load_config)"),
    "register_model_loader": (_LOADERS, "(load_format)"),
    "BaseModelLoader": (_LOADERS, "create_model(vllm_config,model_config,prefix) load_weights(model,model_config)"),
    "AutoWeightsLoader": ("vllm.model_executor.models.utils", ""),
    "DefaultModelLoader": (
        _LOADERS,
        "_prepare_weights(model_name_or_path,subfolder,revision,fall_back_to_pt,allow_patterns_overrides)",
    ),
    "list_filtered_repo_files": ("vllm.transformers_utils.repo_utils", "(model_name_or_path,allow_patterns,revision)"),
    "RoutedExperts": (
        _MOE,
        "_get_quant_method(prefix,quant_config,moe_config) layer_name moe_config expert_map expert_map_manager "
        "apply_router_weight_on_input quant_method weight_loader",
    ),
    "ExpertMapManager": (f"{_MOE}.expert_map_manager", "expert_map"),
    "FusedMoEMethodBase": (
        _MOE,
        "__init__(moe) create_weights(layer,...) apply(layer,x,topk_weights,topk_ids,...) "
        "process_weights_after_loading(layer) get_fused_moe_quant_config(layer) "
        "maybe_roundup_sizes(hidden_size,intermediate_size_per_partition,...) "
        "requires_device_loading is_monolithic",
    ),
    "FusedMoEConfig": (
        _MOE,
        "activation hidden_dim intermediate_size_per_partition num_experts has_bias tp_rank tp_size swiglu_limit "
        "swiglu_alpha swiglu_beta activation_situ_beta activation_situ_linear_beta moe_parallel_config "
        "intermediate_size_per_partition_unpadded experts_per_token is_lora_enabled",
    ),
    "FusedMoEParallelConfig": (_MOE, "use_all2all_kernels all2all_backend"),
    "get_moe_padding_mask": (f"{_MOE}.router.base_router", "(num_tokens)"),
    "QuantizeMethodBase": (f"{_QUANTIZATION}.base_config", "apply process_weights_after_loading tie_weights"),
    "UnquantizedLinearMethod": ("vllm.model_executor.layers.linear", _DENSE_METHOD),
    "LinearBase": ("vllm.model_executor.layers.linear", "prefix"),
    "VocabParallelEmbedding": (_VOCABULARY, "prefix use_fused_embedding weight_loader"),
    "ParallelLMHead": (_VOCABULARY, ""),
    "UnquantizedEmbeddingMethod": (_VOCABULARY, f"{_DENSE_METHOD} embedding"),
    "QuantizationConfig": (_QUANTIZATION, "online_quantization_config"),
    "OnlineQuantizationConfig": (f"{_QUANTIZATION}.online.base", "resolve_quant_method_cls(layer_cls,prefix)"),
    "LoRAConfig": ("vllm.config", "max_loras max_lora_rank lora_dtype target_modules"),
    "MoERunner": (_MOE, ""),
    "model_manager": ("vllm.lora", "is_supported_lora_module(module_name,module,...) from_layer(layer,...)"),
    "lora_model": ("vllm.lora", "parse_fine_tuned_lora_name(name,...)"),
    "WorkerLoRAManager": ("vllm.lora.worker_manager", "_load_adapter(lora_request)"),
}

private = PrivateNames(VLLM, _NAMES, {})

_PLANNING = "vllm.v1.core.kv_cache_planning"
# Names without which the plugin still serves. They are not checked at start.
optional = PrivateNames(
    VLLM,
    {
        "get_kv_cache_layer_configs": ("vllm.v1.worker.gpu.attn_utils", ""),
        "resolve_kv_cache_layout": ("vllm.v1.attention.backends.utils", ""),
        "get_global_kv_cache_groups": (_PLANNING, ""),
        "get_kv_cache_config_builder": (_PLANNING, ""),
        "_max_memory_usage_bytes_from_groups": (_PLANNING, ""),
        "_pool_bytes_per_block_from_builder": (_PLANNING, ""),
    },
    {},
)
