"""Tiny configs of real architectures: the class in transformers, and its settings."""

COMMON = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 1024,
    "initializer_range": 0.04,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GQA = {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 64}
_YARN = {"original_max_position_embeddings": 256, "mscale": 1.0, "mscale_all_dim": 1.0}
_DELTA_RULE = {
    **_GQA,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 8,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 128,
}
_LATENT = {"num_hidden_layers": 2, "num_key_value_heads": 4, "mlp_layer_types": ["dense", "sparse"]}

ARCHITECTURES = {
    "qwen3": ("Qwen3MoeConfig", {**_GQA, "num_experts": 8, "moe_intermediate_size": 256, "norm_topk_prob": True}),
    "deepseek": (
        "DeepseekV3Config",
        {
            "num_hidden_layers": 3,
            "first_k_dense_replace": 1,
            "num_key_value_heads": 4,
            "n_routed_experts": 8,
            "moe_intermediate_size": 256,
            "moe_layer_freq": 1,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 2.5,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
            "rope_parameters": {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, **_YARN},
            "q_lora_rank": 64,  # the other sizes of its attention are the real ones, which the engines' kernels need
        },
    ),
    "gpt-oss": ("GptOssConfig", {**_GQA, "num_local_experts": 8, "max_position_embeddings": 131072}),
    "llama4": (
        "Llama4TextConfig",
        {**_GQA, "num_local_experts": 8, "num_experts_per_tok": 1, "intermediate_size_mlp": 256},
    ),
    "nemotron": (
        "NemotronHConfig",
        {
            "layers_block_type": ["attention", "moe", "mamba", "moe"],
            "num_key_value_heads": 2,
            "head_dim": 64,
            "n_routed_experts": 8,
            "moe_intermediate_size": 352,
            "moe_shared_expert_intermediate_size": 64,
            "mamba_num_heads": 8,
            "mamba_head_dim": 64,
            "n_groups": 1,
            "ssm_state_size": 64,
            "chunk_size": 32,
        },
    ),
    "glm": (
        "Glm4MoeConfig",
        {
            **_GQA,
            "num_hidden_layers": 3,
            "n_routed_experts": 8,
            "moe_intermediate_size": 256,
            "routed_scaling_factor": 2.5,
        },
    ),
    "mixtral": ("MixtralConfig", {**_GQA, "num_local_experts": 8, "num_experts_per_tok": 2}),
    "qwen3-next": ("Qwen3NextConfig", _DELTA_RULE),
    "qwen3.5": ("Qwen3_5MoeTextConfig", _DELTA_RULE),
    "qwen3.8": (
        "Qwen4ExpTextConfig",
        {
            **_DELTA_RULE,
            "hc_lowrank": 32,
            "output_gate_type": "sigmoid",
            "indexer_n_heads": 4,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 128,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
        },
    ),
    "glm5": (
        "GlmMoeDsaConfig",
        {
            **_LATENT,
            "first_k_dense_replace": 1,
            "n_routed_experts": 8,
            "moe_intermediate_size": 256,
            "q_lora_rank": 128,
        },
    ),
    "minimax-m2": ("MiniMaxM2Config", {**_GQA, "num_local_experts": 8}),
    "gemma4": (
        "Gemma4TextConfig",
        {
            **_GQA,
            "layer_types": ["sliding_attention", "full_attention"],
            "global_head_dim": 64,
            "hidden_size_per_layer_input": 0,
            "initializer_range": 0.02,
            "tie_word_embeddings": True,
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 4,
            "moe_intermediate_size": 192,
        },
    ),
    "kimi-linear": (
        "KimiLinearConfig",
        {
            **_LATENT,
            "layer_types": ["full_attention"] * 2,
            "mlp_layer_types": ["sparse"] * 2,
            "num_experts": 8,
            "num_experts_per_token": 4,
            "moe_intermediate_size": 256,
        },
    ),
    "granite": (
        "GraniteMoeConfig",
        {**_GQA, "num_local_experts": 8, "tie_word_embeddings": True, "attention_multiplier": 0.125},
    ),
    "granite-hybrid": (
        "GraniteMoeHybridConfig",
        {
            "num_hidden_layers": 2,
            "num_key_value_heads": 2,
            "layer_types": ["mamba", "attention"],
            "num_local_experts": 8,
            "shared_intermediate_size": 128,
            "mamba_n_heads": 8,
            "mamba_d_state": 64,
            "mamba_chunk_size": 32,
            "attention_multiplier": 0.125,
        },
    ),
    "glm-flash": (
        "Glm4MoeLiteConfig",
        {**_LATENT, "first_k_dense_replace": 1, "n_routed_experts": 8, "moe_intermediate_size": 256, "q_lora_rank": 64},
    ),
    "hunyuan": ("HunYuanMoEV1Config", {**_GQA, "num_experts": 8, "moe_topk": 4}),
    "hunyuan3": ("HYV3Config", {**_GQA, "num_experts": 8, "moe_intermediate_size": 256}),
    "dense": ("Qwen3Config", _GQA),
}

# What the makers' configs have and the engines read, but transformers does not write.
AS_PUBLISHED = {
    "glm5": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "minimax-m2": {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "rotary_dim": 64},
    "qwen3-next": {"full_attention_interval": 2},
    "qwen3.5": {"full_attention_interval": 2},
    "qwen3.8": {"full_attention_interval": 2},
    "kimi-linear": {
        "mla_use_nope": True,
        "first_k_dense_replace": 0,
        "linear_attn_config": {
            "kda_layers": [],
            "full_attn_layers": [1, 2],
            "head_dim": 128,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
        },
    },
    "hunyuan": {
        "moe_intermediate_size": 256,
        "use_mixed_mlp_moe": True,
        "num_shared_expert": [1] * 2,
        "use_qk_norm": True,
    },
    "hunyuan3": {"first_k_dense_replace": 1, "route_norm": True, "expert_hidden_dim": 256, "qk_norm": True},
}
