"""Checkpoints of one MoE block, for families that transformers cannot give as their makers publish them.

Each block's output is computed here in float64, from the values that the quantized tensors stand for.
"""

import json

import torch
from torch.nn.functional import silu, softplus

from support import checkpoints
from support.engine import ENGINE
from support.tiny_models import TinyModel, save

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

    def routed(self, x, scores, bias, activation, store):
        """The weights are large, so that most pre-activations reach a clamp or the flat part of a tanh."""
        ids = (scores + bias).topk(TOP_K).indices
        weights = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))
        weights *= FACTOR / weights.sum(1, keepdim=True)
        output = torch.zeros_like(x)
        for expert in range(EXPERTS):
            values = {}
            for name, deviation in (("w1", 0.8), ("w3", 0.8), ("w2", 0.002)):
                shape = (x.shape[1], INTERMEDIATE) if name == "w2" else (INTERMEDIATE, x.shape[1])
                parts, values[name] = checkpoints.mxfp4(self.random(*shape, deviation=deviation).float())
                stored = store(parts["weight"], parts["weight_scale"])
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


def deepseek_v4(folder):
    block = _Block("layers.0.ffn")

    def clamped(gate, up):
        return silu(gate.clamp(max=10)) * up.clamp(-10, 10)

    def store(data, scale):
        return {"weight": data.view(torch.int8), "scale": scale.view(torch.float8_e8m0fnu)}

    scores = softplus(block.x @ block.dense("gate.weight", EXPERTS, WIDTH).T).sqrt()
    output = block.routed(block.x, scores, block.dense("gate.bias", EXPERTS, deviation=0.2), clamped, store)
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
    return block.write(folder, config, output)
