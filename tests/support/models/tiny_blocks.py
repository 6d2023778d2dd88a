"""Checkpoints of one MoE block, for families that transformers cannot give as their makers publish them.

Each block's output is computed here in float64, from the values that the quantized tensors stand for.
"""

import json

import torch
from safetensors.torch import load_file
from torch.nn.functional import silu, softplus

from support.engines.engine import ENGINE
from support.models import checkpoints, tiny_models
from support.models.tiny_models import TinyModel, save

WIDTH, LATENT, INTERMEDIATE, EXPERTS, TOP_K, FACTOR = 256, 128, 256, 8, 4, 2.5
_COMMON = {
    "dtype": "bfloat16",
    "vocab_size": 512,
    "hidden_size": WIDTH,
    "intermediate_size": INTERMEDIATE,
    "moe_intermediate_size": INTERMEDIATE,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "routed_scaling_factor": FACTOR,
    "rms_norm_eps": 1e-6,
    "q_lora_rank": 64,
    "pad_token_id": 0,
}


class _Block:
    def __init__(self, prefix):
        self.prefix, self.tensors, self.generator = prefix, {}, torch.Generator().manual_seed(0)
        self.x = self.random(64, WIDTH, deviation=1).double()

    def random(self, *shape, deviation):
        return (deviation * torch.randn(shape, generator=self.generator)).bfloat16()

    def dense(self, name, *shape, deviation=0.06):
        self.tensors[f"{self.prefix}.{name}"] = tensor = self.random(*shape, deviation=deviation)
        return tensor.double()

    def routed(self, x, scores, bias, activation, store, write=checkpoints.mxfp4):
        """The weights are large, so that most pre-activations reach a clamp or the flat part of a tanh."""
        ids = (scores + bias).topk(TOP_K).indices
        weights = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
        weights *= FACTOR / weights.sum(1, keepdim=True)
        output = torch.zeros_like(x)
        for expert in range(EXPERTS):
            values = {}
            for name, deviation in (("w1", 0.8), ("w3", 0.8), ("w2", 0.002)):
                shape = (x.shape[1], INTERMEDIATE) if name == "w2" else (INTERMEDIATE, x.shape[1])
                parts, values[name] = write(self.random(*shape, deviation=deviation).float())
                stored = store(*parts.values())
                self.tensors |= {f"{self.prefix}.experts.{expert}.{name}.{key}": t for key, t in stored.items()}
            hidden = activation(x @ values["w1"].double().T, x @ values["w3"].double().T)
            output += weights[:, expert, None] * (hidden @ values["w2"].double().T)
        return output

    def write(self, folder, config, output):
        save(folder, self.tensors)
        (folder / "config.json").write_text(json.dumps(_COMMON | config))
        return TinyModel(folder, None, (self.x.float(), output))


def kimi_k3(folder):
    # In SGLang, it is the wrapper with the vision tower that renames this.
    block = _Block(f"model.layers.0.{'mlp' if ENGINE == 'sglang' else 'block_sparse_moe'}")

    def situ(gate, up):
        return 3 * (gate / 3).tanh() * gate.sigmoid() * 20 * (up / 20).tanh()

    scores = (block.x @ block.dense("gate.weight", EXPERTS, WIDTH).T).sigmoid()
    bias = block.dense("gate.e_score_correction_bias", EXPERTS, deviation=0.2)
    latent = block.x @ block.dense("routed_expert_down_proj.weight", LATENT, WIDTH).T
    routed = block.routed(
        latent, scores, bias, situ, lambda data, scale: {"weight_packed": data, "weight_scale": scale}
    )
    # An epsilon as large as the mean square keeps the norm from hiding the scaling factor.
    epsilon, gain = float(routed.square().mean()), block.dense("routed_expert_norm.weight", LATENT, deviation=1)
    normed = gain * routed / (routed.square().mean(1, keepdim=True) + epsilon).sqrt()
    output = normed @ block.dense("routed_expert_up_proj.weight", WIDTH, LATENT).T
    gate, up = (block.x @ block.dense(f"shared_experts.{n}_proj.weight", INTERMEDIATE, WIDTH).T for n in ("gate", "up"))
    output += situ(gate, up) @ block.dense("shared_experts.down_proj.weight", WIDTH, INTERMEDIATE, deviation=0.02).T
    config = {
        "architectures": ["KimiLinearForCausalLM"],
        "model_type": "kimi_linear",
        "rms_norm_eps": epsilon,
        "hidden_act": "situ",
        "activation_situ_beta": 3.0,
        "activation_situ_linear_beta": 20.0,
        "num_experts": EXPERTS,
        "num_experts_per_token": TOP_K,
        "num_shared_experts": 1,
        "routed_expert_hidden_size": LATENT,
        "latent_moe_use_norm": True,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "mla_use_nope": True,
        "linear_attn_config": {
            "kda_layers": [],
            "full_attn_layers": [1],
            "head_dim": 128,
            "num_heads": 4,
            "short_conv_kernel_size": 4,
        },
        "quantization_config": checkpoints.DIALECTS["ct-mxfp4"][2] | {"ignore": [r"re:(?!.*\.experts(\.|$)).*"]},
    }
    return block.write(folder, config, output)


def deepseek_v4(folder, is_nvfp4=False):
    """With `is_nvfp4` it is as NVIDIA publishes it, whose config still says fp8 and fp4."""
    block = _Block("layers.0.ffn")

    def clamped(gate, up):
        return silu(gate.clamp(max=10)) * up.clamp(-10, 10)

    def store(data, scale):
        return {"weight": data.view(torch.int8), "scale": scale.view(torch.float8_e8m0fnu)}

    scores = softplus(block.x @ block.dense("gate.weight", EXPERTS, WIDTH).T).sqrt()

    def store_nvfp4(scale, data, last, inputs):
        return {"weight": data, "weight_scale": scale, "weight_scale_2": last, "input_scale": inputs}

    storing = (store_nvfp4, checkpoints.nvfp4) if is_nvfp4 else (store,)
    output = block.routed(block.x, scores, block.dense("gate.bias", EXPERTS, deviation=0.2), clamped, *storing)
    gate, up = (block.x @ block.dense(f"shared_experts.{name}.weight", INTERMEDIATE, WIDTH).T for name in ("w1", "w3"))
    output += clamped(gate, up) @ block.dense("shared_experts.w2.weight", WIDTH, INTERMEDIATE).T
    # Neither engine has an fp8 kernel here for the shared expert.
    names = {"vllm": ("w1", "w3", "w2"), "sglang": ("gate_proj", "up_proj", "down_proj")}[ENGINE]
    in_bf16 = [f"model.layers.0.{'mlp' if ENGINE == 'sglang' else 'ffn'}.shared_experts.{name}" for name in names]
    config = {
        "architectures": ["DeepseekV4ForCausalLM"],
        "model_type": "deepseek_v4",
        "expert_dtype": "fp4",
        "swiglu_limit": 10.0,
        "n_routed_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "n_shared_experts": 1,
        "num_hash_layers": 0,
        "compress_ratios": [0],
        "sliding_window": 128,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "num_key_value_heads": 1,
        "o_groups": 2,
        "o_lora_rank": 128,
        "index_head_dim": 128,
        "index_n_heads": 4,
        "index_topk": 512,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
        "topk_method": "noaux_tc",
        "scoring_func": "sqrtsoftplus",
        "norm_topk_prob": True,
        "quantization_config": checkpoints.DIALECTS["fp8"][2] | {"scale_fmt": "ue8m0", "ignored_layers": in_bf16},
    }
    if is_nvfp4:
        layers = {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}
        config["quantization_config"] |= {"moe_quant_algo": "NVFP4", "group_size": 16, "ignore": ["*.attn.*", "mtp.*"]}
        config["quantization_config"] |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return block.write(folder, config, output)


def minimax_m3(folder):
    block = _Block("model.layers.0.block_sparse_moe")

    def swiglu(gate, up):
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)

    def store(data, scale):
        return {"weight": data, "weight_scale_inv": scale}

    scores = (block.x @ block.dense("gate.weight", EXPERTS, WIDTH).T).sigmoid()
    bias = block.dense("e_score_correction_bias", EXPERTS, deviation=0.2)
    output = block.routed(block.x, scores, bias, swiglu, store, checkpoints.mxfp8)
    gate, up = (block.x @ block.dense(f"shared_experts.{n}_proj.weight", INTERMEDIATE, WIDTH).T for n in ("gate", "up"))
    output += swiglu(gate, up) @ block.dense("shared_experts.down_proj.weight", WIDTH, INTERMEDIATE, deviation=0.02).T
    in_bf16 = [f"{block.prefix}.shared_experts.{name}_proj" for name in ("gate", "up", "down")]
    in_bf16 += [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"] + ["lm_head"]
    config = {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "model_type": "minimax_m3_vl_text",
        "hidden_act": "swigluoai",
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": TOP_K,
        "n_shared_experts": 1,
        "shared_intermediate_size": INTERMEDIATE,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
        "moe_layer_freq": [1],
        "num_key_value_heads": 2,
        "head_dim": 128,
        "use_gemma_norm": True,
        "use_qk_norm": True,
        "qk_norm_type": "per_head",
        "quantization_config": checkpoints.DIALECTS["mxfp8"][2] | {"ignored_layers": in_bf16},
    }
    return block.write(folder, config, output)


def step3_5(folder):
    """A projection's experts are one tensor. Only vLLM's block has the shared expert, so that adds nothing."""
    block, limit = _Block("model.layers.0.moe"), 7.0

    def clamped(gate, up):
        return silu(gate).clamp(max=limit) * up.clamp(-limit, limit)

    def store(data, scale):
        return {"weight": data, "weight_scale_inv": scale}

    scores = (block.x @ block.dense("gate.weight", EXPERTS, WIDTH).T).sigmoid()
    bias = block.dense("router_bias", EXPERTS, deviation=0.2)
    output = block.routed(block.x, scores, bias, clamped, store, checkpoints.fp8)
    for short, name in {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.items():
        block.tensors[f"model.layers.0.share_expert.{name}.weight"] = torch.zeros(WIDTH, WIDTH).bfloat16()
        for suffix in ("weight", "weight_scale_inv"):
            experts = [block.tensors.pop(f"{block.prefix}.experts.{each}.{short}.{suffix}") for each in range(EXPERTS)]
            block.tensors[f"{block.prefix}.{name}.{suffix}"] = torch.stack(experts)
    others = {"self_attn.q_proj": (WIDTH, WIDTH), "self_attn.o_proj": (WIDTH, WIDTH), "self_attn.g_proj": (4, WIDTH)}
    others |= {f"self_attn.{name}_proj": (128, WIDTH) for name in "kv"} | {
        f"self_attn.{name}_norm": (64,) for name in "qk"
    }
    others |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    others = {f"model.layers.0.{name}": shape for name, shape in others.items()}
    others |= {"model.embed_tokens": (512, WIDTH), "lm_head": (512, WIDTH), "model.norm": (WIDTH,)}
    block.tensors |= {
        f"{name}.weight": torch.zeros(shape).bfloat16() for name, shape in others.items()
    }  # SGLang insists
    in_bf16 = [f"model.layers.0.share_expert.{name}_proj" for name in ("gate", "up", "down")]
    in_bf16 += [f"model.layers.0.self_attn.{name}_proj" for name in "qkvog"]
    config = {
        "architectures": ["Step3p5ForCausalLM"],
        "model_type": "step3p5",
        "num_attention_groups": 2,
        "head_dim": 64,
        "layer_types": ["full_attention"],
        "partial_rotary_factors": [1.0],
        "rope_theta": [10000.0],
        "yarn_only_types": ["full_attention"],
        "use_head_wise_attn_gate": True,
        "moe_layers_enum": "0",
        "moe_num_experts": EXPERTS,
        "moe_top_k": TOP_K,
        "moe_router_activation": "sigmoid",
        "moe_router_scaling_factor": FACTOR,
        "share_expert_dim": WIDTH,
        "use_moe_router_bias": True,
        "need_fp32_gate": True,
        "norm_expert_weight": True,
        "swiglu_limits": [limit],
        "swiglu_limits_shared": [0.0],
        "quantization_config": checkpoints.DIALECTS["fp8"][2] | {"modules_to_not_convert": in_bf16},
    }
    return block.write(folder, config, output)


def qwen3_8(folder):
    """As published: within a model that could have a vision tower, and with a layer's experts in two tensors."""
    model = tiny_models.build(folder, "qwen3.8")
    tensors = load_file(folder / "model.safetensors")
    for prefix in {name.partition(".experts.")[0] for name in tensors if ".experts." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.experts.{each}.{name}_proj.weight") for each in range(EXPERTS)])
            for name in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{prefix}.experts.down_proj": down}
    save(folder, {name.replace("model.", "model.language_model."): tensor for name, tensor in tensors.items()})
    wrap_qwen3_8(folder)
    return model


def wrap_qwen3_8(folder):
    """Makes a language model's config that of a model which could have a vision tower."""
    text = json.loads((folder / "config.json").read_text())
    del text["architectures"]
    config = {"architectures": ["Qwen4ExpForConditionalGeneration"], "model_type": "qwen4_exp", "text_config": text}
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
