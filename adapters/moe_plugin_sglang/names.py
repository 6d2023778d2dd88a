"""Every private name of SGLang that the plugin touches. Those in the table are checked at start.

`_resolution_finished` is not: only `resolve_once` shows it, and another plugin may have wrapped that method.
"""

from moe_plugin.engines.private_names import PrivateNames
from moe_plugin.engines.sglang import SGLANG

_MOE = "sglang.srt.layers.moe"
_QUANTIZATION = "sglang.srt.layers.quantization"
_EXECUTOR = "sglang.srt.model_executor"
_DENSE_METHOD = (
    "apply(layer,x,bias,...) "
    "create_weights(layer,input_size_per_partition,output_partition_sizes,input_size,output_size,params_dtype,...)"
)

# With any other back end, the layer pads its sizes and models take paths that only that back end has.
PLAIN_BACK_ENDS = {
    "moe_runner_backend": "triton",
    "moe_a2a_backend": "none",
    "speculative_moe_runner_backend": "triton",
    "speculative_moe_a2a_backend": "none",
}
_FROM_CHECKPOINTS = ("dummy", "pt", "safetensors", "mistral", "fastsafetensors", "instanttensor", "runai_streamer")
# Options that would bypass the plugin or move its weights, with the values beside the default that do not.
CONFLICTS: dict[str, tuple[object, ...]] = {
    **{name: (value, "auto") for name, value in PLAIN_BACK_ENDS.items()},
    "load_format": _FROM_CHECKPOINTS,
    "speculative_draft_load_format": ("auto", *_FROM_CHECKPOINTS),
    **dict.fromkeys(
        (
            "checkpoint_engine_wait_weights_before_ready",
            "cpu_offload_gb",
            "dwdp_size",
            "elastic_ep_backend",
            "enable_amd_monokernel",
            "enable_eplb",
            "enable_nvidia_megakernel",
            "enable_paged_experts",
            "enable_single_batch_overlap",
            "enable_two_batch_overlap",
            "enable_waterfill",
            "enforce_shared_experts_fusion",
            "ep_num_redundant_experts",
            "init_expert_location",
            "kt_cpuinfer",
            "kt_max_deferred_experts_per_token",
            "kt_method",
            "kt_num_gpu_experts",
            "kt_threadpool_count",
            "kt_weight_path",
            "offload_group_size",
            "startup_weight_load_mode",
            "weight_cache_mode",
        ),
        (),
    ),
}
GRAPHS_OFF = {"cuda_graph_backend_decode": "disabled", "cuda_graph_backend_prefill": "disabled"}

_NAMES = {
    "ServerArgs": (
        "sglang.srt.server_args",
        "add_cli_args(parser) from_cli_args(args) resolve_once() device numa_node nnodes dp_size cuda_graph_config "
        f"disable_shared_experts_fusion cuda_graph_max_bs_prefill cuda_graph_bs_prefill "
        "max_total_tokens max_running_requests mem_fraction_static swa_full_tokens_ratio disable_hybrid_swa_memory "
        "mamba_full_memory_ratio max_mamba_cache_size kv_cache_dtype speculative_algorithm "
        "speculative_draft_model_path speculative_num_draft_tokens chunked_prefill_size context_length tp_size "
        "speculative_num_steps mamba_ssm_dtype "
        "enable_lora lora_paths max_lora_rank max_device_loras enable_memory_saver enable_weights_cpu_backup "
        "model_path tokenizer_path served_model_name "
        "json_model_override_args quantization trust_remote_code revision download_dir "
        "enable_deterministic_inference rl_on_policy_target enable_hierarchical_cache "
        "enable_unified_cache_external_linker "
        f"{' '.join([*CONFLICTS, *GRAPHS_OFF])}",
    ),
    "load_plugins": ("sglang.srt.plugins", "()"),
    "HookRegistry": ("sglang.srt.plugins.hook_registry", "register(target,hook,hook_type) _patched"),
    "HookType": ("sglang.srt.plugins.hook_registry", "AROUND"),
    "get_context": ("sglang.srt.runtime_context", "()"),
    "RuntimeContext": ("sglang.srt.runtime_context", "override(source)"),
    "with_phase": (f"{_EXECUTOR}.cuda_graph_config", "(config,phase)"),
    "hybrid_kda_config": ("sglang.srt.configs.hybrid_arch", "(model_config)"),
    "declare_resolution": ("sglang.srt.arg_groups.overrides", "(server_args,source)"),
    "get_config": ("sglang.srt.hf_transformers.config", "(model,trust_remote_code,revision,model_override_args)"),
    "get_device_memory_capacity": ("sglang.srt.utils", ""),
    "envs": ("sglang.srt.environ", "SGLANG_AUTO_NUMA_BIND SGLANG_MAX_KV_CHUNK_CAPACITY SGLANG_USE_AITER"),
    "utils": ("sglang.srt", "is_cpu is_cuda is_hip get_device_capability"),
    **dict.fromkeys(
        ("get_exec", "get_lora", "get_model", "get_parallel", "get_schedule", "get_spec", "max_prefill_buffer_tokens"),
        ("sglang.srt.runtime_context", ""),
    ),
    "ModelRunner": (
        f"{_EXECUTOR}.model_runner",
        "load_model() forward(forward_batch,...) server_args device model_config is_draft_worker pre_model_load_memory",
    ),
    "ModelConfig": (
        "sglang.srt.configs.model_config",
        "model_path revision hf_config hf_text_config context_len dtype is_fp4_experts is_multimodal",
    ),
    "Scheduler": ("sglang.srt.managers.scheduler", "handle_freeze_gc(recv_req)"),
    "TokenizerControlMixin": ("sglang.srt.managers.tokenizer_control_mixin", "release_memory_occupation(obj)"),
    "_TorchMemorySaverAdapterReal": ("sglang.srt.utils.torch_memory_saver_adapter", "pause(tag) resume(tag)"),
    "HEALTH_CHECK_RID_PREFIX": ("sglang.srt.constants", ""),
    "ForwardBatch": (f"{_EXECUTOR}.forward_batch_info", "rids"),
    "forward_batch_info": (_EXECUTOR, "enable_num_token_non_padded()"),
    "forward_context": (_EXECUTOR, "has_forward_context get_forward_context"),
    "ForwardContext": (f"{_EXECUTOR}.forward_context", "moe_num_token_non_padded"),
    "loader": (
        "sglang.srt.model_loader",
        "_initialize_model(model_config,load_config,...) device_loading_context(module,target_device) "
        "download_weights_from_hf(model_name_or_path,cache_dir,allow_patterns,revision)",
    ),
    "weight_updater": (f"{_EXECUTOR}.model_runner_components", "_unsupported_derived_weight_cache_error"),
    "FusedMoE": (
        f"{_MOE}.fused_moe_triton.layer",
        "layer_name layer_id quant_config quant_method moe_runner_config moe_tp_rank moe_tp_size moe_ep_rank "
        "num_experts num_local_experts num_fused_shared_experts is_shared_fused_moe "
        "use_padded_loading should_fuse_routed_scaling_factor_in_topk",
    ),
    "MoeRunnerConfig": (
        f"{_MOE}.moe_runner.base",
        "activation is_gated apply_router_weight_on_input no_combine routed_scaling_factor gemm1_alpha gemm1_beta "
        "gemm1_clamp_limit swiglu_limit gate_up_interleaved top_k",
    ),
    "TopKOutputChecker": (f"{_MOE}.topk", "format_is_standard(topk_output) format_is_bypassed(topk_output)"),
    "BypassedTopKOutput": (f"{_MOE}.topk", "to_standard()"),
    "PackedTopKOutput": (f"{_MOE}.topk", "packed_topk_ids"),
    "StandardCombineInput": (f"{_MOE}.token_dispatcher", "hidden_states"),
    "FusedMoEMethodBase": (
        f"{_QUANTIZATION}.base_config",
        "create_weights(layer,...) create_moe_runner(layer,moe_runner_config) process_weights_after_loading(layer) "
        "apply(layer,dispatch_output) runner",
    ),
    "LoRAConfig": ("sglang.srt.lora.lora_config", "r"),
    "LoRAAdapter": ("sglang.srt.lora.lora", "_process_weight(name,...)"),
    "LoRAManager": (
        "sglang.srt.lora.lora_manager",
        "load_lora_weights(lora_ref,...) load_lora_weights_from_tensors(lora_ref,...)",
    ),
    "LoRAMemoryPool": ("sglang.srt.lora.mem_pool", "_get_num_local_experts"),
    "Fp8Config": (f"{_QUANTIZATION}.fp8", "is_checkpoint_fp8_serialized"),
    "QuarkConfig": (f"{_QUANTIZATION}.quark.quark", "is_prequantized"),
    "Fp8LinearMethod": (
        f"{_QUANTIZATION}.fp8",
        "create_weights(layer,...) process_weights_after_loading(layer) is_checkpoint_fp8_serialized",
    ),
    "QuantizeMethodBase": (f"{_QUANTIZATION}.base_config", "apply process_weights_after_loading"),
    "UnquantizedLinearMethod": (f"{_QUANTIZATION}.unquant", _DENSE_METHOD),
    "UnquantizedEmbeddingMethod": (f"{_QUANTIZATION}.unquant", f"{_DENSE_METHOD} embedding"),
    "VocabParallelEmbedding": ("sglang.srt.layers.vocab_parallel_embedding", "weight_loader"),
    "ParallelLMHead": ("sglang.srt.layers.vocab_parallel_embedding", ""),
    "LinearBase": ("sglang.srt.layers.linear", "quant_method"),
    "Mxfp4Config": (f"{_QUANTIZATION}.mxfp4", "is_checkpoint_mxfp4_serialized"),
    "ModelOptFp4Config": (f"{_QUANTIZATION}.modelopt_quant", "is_checkpoint_nvfp4_serialized"),
    "ModelOptFp8Config": (f"{_QUANTIZATION}.modelopt_quant", "is_checkpoint_fp8_serialized"),
}
_IN_PREVIOUS_RELEASE = {
    "get_config": "sglang.srt.utils.hf_transformers.config.get_config",
    "max_device_loras": "max_loras_per_batch",
}

private = PrivateNames(SGLANG, _NAMES, _IN_PREVIOUS_RELEASE)

# Names without which the plugin still serves. They are not checked at start.
optional = PrivateNames(SGLANG, {"EagleDraftWorker": ("sglang.srt.speculative.eagle_worker_v2", "")}, {})
