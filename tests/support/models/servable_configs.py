"""Configs that the engines can build a model from: the real sizes, with the keys that planning does not need."""

import copy
import json

from support.models.published_configs import CONFIGS, FP8

_USUAL = {
    "dtype": "bfloat16",
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SIGMOID_ROUTER = {
    "routed_scaling_factor": 2.5,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
    "moe_layer_freq": 1,
}
_YARN = {"type": "yarn", "factor": 64.0, "original_max_position_embeddings": 4096, "beta_fast": 32.0, "beta_slow": 1.0}
_DEEPSEEK_V3 = _SIGMOID_ROUTER | {
    "model_type": "deepseek_v3",
    "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}


def _mixed_nvfp4(block):
    names = (f"{block.format(layer)}.experts.0.{name}_proj" for layer in range(52) for name in ("gate", "up", "down"))
    return {
        "quantization_config": {
            "quant_method": "modelopt",
            "quant_algo": "MIXED_PRECISION",
            "producer": {"name": "modelopt"},
            "quantized_layers": {name: {"quant_algo": "W4A16_NVFP4", "group_size": 16} for name in names},
        }
    }


_KIMI_K3 = CONFIGS["kimi-k3"]["text_config"] | {
    "architectures": ["KimiLinearForCausalLM"],
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "attn_res_block_size": 12,
    "latent_moe_use_norm": True,
    "mla_use_nope": True,
    "routed_scaling_factor": 1.0,
}
_QWEN3 = CONFIGS["qwen3"] | {"norm_topk_prob": True}
_NEMOTRON = (
    CONFIGS["nemotron-nano"]
    | _SIGMOID_ROUTER
    | {
        "hybrid_override_pattern": "ME*E" + "ME" * 21 + "M" + "*" * 5,
        "intermediate_size": 1856,
        "conv_kernel": 4,
        "chunk_size": 128,
    }
)
_DELTA_RULE = {
    "hidden_size": 2048,
    "full_attention_interval": 4,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "max_position_embeddings": 262144,
}

# By name: the engines' class, and the config.
MODELS = {
    "granite": ("GraniteMoeForCausalLM", CONFIGS["granite"]),
    "qwen3": ("Qwen3MoeForCausalLM", _QWEN3),
    "qwen3-fp8": ("Qwen3MoeForCausalLM", _QWEN3 | {"quantization_config": FP8}),
    "qwen3-w4a16": ("Qwen3MoeForCausalLM", _QWEN3 | _mixed_nvfp4("model.layers.{}.mlp")),
    "kimi-k2": ("DeepseekV3ForCausalLM", CONFIGS["kimi-k2"] | _DEEPSEEK_V3),
    "kimi-k2.5": ("DeepseekV3ForCausalLM", CONFIGS["kimi-k2.5"]["text_config"] | _DEEPSEEK_V3),
    "kimi-k3": (
        "KimiK3ForConditionalGeneration",
        {"model_type": "kimi_k3", "text_config": _USUAL | _KIMI_K3, "vision_config": {}},
    ),
    "deepseek-v4": (
        "DeepseekV4ForCausalLM",
        CONFIGS["deepseek-v4-flash"]
        | _SIGMOID_ROUTER
        | {
            "scoring_func": "sqrtsoftplus",
            "swiglu_limit": 10.0,
            "num_hash_layers": 1,
            "qk_rope_head_dim": 64,
            "index_topk": 512,
            "hc_eps": 1e-6,
            "hc_sinkhorn_iters": 20,
            "max_position_embeddings": 262144,
            "rope_theta": 10000,
            "compress_rope_theta": 160000,
            "rope_scaling": _YARN,
            "quantization_config": FP8 | {"scale_fmt": "ue8m0", "fmt": "e4m3"},
        },
    ),
    "glm": (
        "Glm4MoeForCausalLM",
        _SIGMOID_ROUTER
        | {
            "model_type": "glm4_moe",
            "hidden_size": 4096,
            "vocab_size": 151552,
            "num_hidden_layers": 46,
            "num_attention_heads": 96,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "partial_rotary_factor": 0.5,
            "intermediate_size": 10944,
            "moe_intermediate_size": 1408,
            "n_routed_experts": 128,
            "n_shared_experts": 1,
            "num_experts_per_tok": 8,
            "first_k_dense_replace": 1,
            "num_nextn_predict_layers": 1,
            "max_position_embeddings": 131072,
        },
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        CONFIGS["gpt-oss"] | {"swiglu_limit": 7.0, "attention_bias": True, "experts_per_token": 4},
    ),
    "nemotron": ("NemotronHForCausalLM", _NEMOTRON),
    "nemotron-w4a16": ("NemotronHForCausalLM", _NEMOTRON | _mixed_nvfp4("backbone.layers.{}.mixer")),
    "mixtral": (
        "MixtralForCausalLM",
        {
            "model_type": "mixtral",
            "hidden_size": 4096,
            "vocab_size": 32000,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "intermediate_size": 14336,
            "num_local_experts": 8,
            "num_experts_per_tok": 2,
            "max_position_embeddings": 32768,
        },
    ),
    "llama4": (
        "Llama4ForCausalLM",
        {
            "model_type": "llama4_text",
            "hidden_size": 5120,
            "vocab_size": 202048,
            "num_hidden_layers": 48,
            "num_attention_heads": 40,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "attention_chunk_size": 8192,
            "intermediate_size": 8192,
            "intermediate_size_mlp": 16384,
            "num_local_experts": 16,
            "num_experts_per_tok": 1,
            "max_position_embeddings": 131072,
        },
    ),
    "qwen3-next": (
        "Qwen3NextForCausalLM",
        _DELTA_RULE
        | {
            "model_type": "qwen3_next",
            "vocab_size": 151936,
            "num_hidden_layers": 48,
            "num_experts": 512,
            "num_experts_per_tok": 10,
        },
    ),
    "qwen3.5": (
        "Qwen3_5MoeForConditionalGeneration",
        {
            "model_type": "qwen3_5_moe",
            "text_config": _USUAL
            | _DELTA_RULE
            | {
                "model_type": "qwen3_5_moe_text",
                "vocab_size": 248320,
                "num_hidden_layers": 40,
                "num_experts": 256,
                "num_experts_per_tok": 8,
                "rope_parameters": {
                    "rope_type": "default",
                    "rope_theta": 1e7,
                    "partial_rotary_factor": 0.25,
                    "mrope_interleaved": True,
                    "mrope_section": [11, 11, 10],
                },
            },
            "vision_config": {
                "depth": 27,
                "hidden_size": 1152,
                "intermediate_size": 4304,
                "num_heads": 16,
                "out_hidden_size": 2048,
            },
        },
    ),
}


def write_servable(folder, name, layers=None, **changes):
    """With `layers`, the model has only its first so many, each of its real size."""
    architecture, values = MODELS[name]
    whole = copy.deepcopy(_USUAL | values | {"architectures": [architecture]} | changes)
    if layers:
        _keep_layers(whole.get("text_config", whole), layers)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(whole, indent=2))
    return folder


def _keep_layers(values, layers):
    values["num_hidden_layers"] = layers
    for key in values.keys() & {"layer_types", "hybrid_override_pattern"}:
        values[key] = values[key][:layers]
    if ratios := values.get("compress_ratios"):
        values["compress_ratios"] = [*ratios[:layers], ratios[-1]]  # the last is that of the predicting layer
    if linear := values.get("linear_attn_config"):
        for key in ("full_attn_layers", "kda_layers"):
            linear[key] = [each for each in linear[key] if each <= layers]
