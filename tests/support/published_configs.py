"""Configs with the keys and sizes of real models."""

import json

FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_LATENT_ATTENTION = {
    "hidden_size": 7168,
    "vocab_size": 163840,
    "first_k_dense_replace": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 262144,
}


def _only_experts(format, type):
    weights = {"num_bits": 4, "type": type, "strategy": "group", "group_size": 32, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": format,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
    }


_K2 = _LATENT_ATTENTION | {
    "model_type": "kimi_k2",
    "num_hidden_layers": 61,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "n_routed_experts": 384,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
}
_K3 = _LATENT_ATTENTION | {
    "model_type": "kimi_linear",
    "num_hidden_layers": 93,
    "num_attention_heads": 96,
    "intermediate_size": 33792,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "num_experts": 896,
    "num_shared_experts": 2,
    "num_experts_per_token": 16,
    "mla_use_output_gate": True,
    "linear_attn_config": {
        "full_attn_layers": [*range(4, 93, 4), 93],
        "kda_layers": [layer for layer in range(1, 93) if layer % 4],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
        "use_full_rank_gate": True,
    },
    "quantization_config": _only_experts("mxfp4-pack-quantized", "float"),
}
_QWEN3 = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "vocab_size": 151936,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 40960,
    "sliding_window": None,
}
_NEMOTRON = {
    "model_type": "nemotron_h",
    "vocab_size": 131072,
    "num_attention_heads": 32,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "mlp_hidden_act": "relu2",
    "n_shared_experts": 1,
    "max_position_embeddings": 262144,
}

CONFIGS = {
    "kimi-k3": {"model_type": "kimi_k3", "text_config": _K3, "vision_config": {"hidden_size": 1024}},
    "kimi-k2": _K2 | {"quantization_config": FP8},
    "kimi-k2.5": {
        "model_type": "kimi_k25",
        "auto_map": {"AutoConfig": "configuration.Config"},
        "text_config": _K2 | {"quantization_config": _only_experts("pack-quantized", "int")},
    },
    "deepseek-v4-flash": {
        "model_type": "deepseek_v4",
        "hidden_size": 4096,
        "vocab_size": 129280,
        "num_hidden_layers": 43,
        "num_nextn_predict_layers": 1,
        "num_attention_heads": 64,
        "num_key_value_heads": 1,
        "head_dim": 512,
        "q_lora_rank": 1024,
        "o_lora_rank": 1024,
        "o_groups": 8,
        "index_n_heads": 64,
        "index_head_dim": 128,
        "sliding_window": 128,
        "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
        "hc_mult": 4,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 6,
        "expert_dtype": "fp4",
        "quantization_config": FP8,
    },
    "qwen3": _QWEN3,
    "qwen3-fp8": _QWEN3 | {"quantization_config": FP8},
    "gpt-oss": {
        "model_type": "gpt_oss",
        "hidden_size": 2880,
        "vocab_size": 201088,
        "num_hidden_layers": 36,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "layer_types": ["sliding_attention", "full_attention"] * 18,
        "sliding_window": 128,
        "intermediate_size": 2880,
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131072,
        "quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
    },
    "nemotron-nano": _NEMOTRON
    | {
        "hidden_size": 2688,
        "num_hidden_layers": 52,
        "hybrid_override_pattern": "ME" * 23 + "*" * 6,
        "mamba_num_heads": 64,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
    },
    "nemotron-super": _NEMOTRON
    | {
        "hidden_size": 4096,
        "layers_block_type": ["mamba", "moe"] * 40 + ["attention"] * 8,
        "num_nextn_predict_layers": 1,
        "mamba_num_heads": 128,
        "moe_latent_size": 1024,
        "moe_intermediate_size": 2688,
        "moe_shared_expert_intermediate_size": 5376,
        "n_routed_experts": 512,
        "num_experts_per_tok": 22,
    },
    "granite": {
        "model_type": "granitemoe",
        "hidden_size": 1024,
        "vocab_size": 49155,
        "num_hidden_layers": 24,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "intermediate_size": 512,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": True,
    },
}


def write_config(folder, name, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name] | changes, indent=2))
    return folder
