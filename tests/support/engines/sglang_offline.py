"""SGLang's `Engine`."""

import contextlib
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
from unittest.mock import MagicMock, patch

from support.processes import preload

preload(["sglang.srt.entrypoints.engine", "sglang.srt.managers.tp_worker", "sglang_without_gpu.models.tested"])


def prompt_logprobs(folder, tokens, tp=1, ep=1, pp=1, dtype="bfloat16", reload_from=None, adapters=(), **options):
    from sglang.srt.entrypoints.engine import Engine

    # Spawned ranks would import everything again. The servers in test_serve.py do spawn theirs.
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    gc.freeze()
    if adapters:
        options |= {"lora_paths": [f"{adapters[0].name}={adapters[0]}"], "lora_target_modules": ["all"]}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/ranks"
        engine = Engine(
            model_path=folder,
            skip_tokenizer_init=True,
            log_level="info",
            context_length=256,
            max_total_tokens=512,
            max_running_requests=2,
            dtype=dtype,
            tp_size=tp * ep,
            ep_size=ep,
            pp_size=pp,
            **options,
        )
        try:
            if reload_from:
                print("reloading:", engine.update_weights_from_disk(str(reload_from)), flush=True)
            return _with_each_adapter(engine, tokens, adapters) if adapters else _logprobs(engine, tokens)
        finally:
            engine.shutdown()


def _logprobs(engine, tokens, adapter=None):
    sampling = {"max_new_tokens": 3, "temperature": 0, "ignore_eos": True}
    reply = engine.generate(
        input_ids=tokens, sampling_params=sampling, return_logprob=True, logprob_start_len=0, lora_path=adapter
    )
    return [logprob for logprob, *_ in reply["meta_info"]["input_token_logprobs"][1:]]


def _with_each_adapter(engine, tokens, folders):
    results = {folders[0].name: _logprobs(engine, tokens, folders[0].name)}
    for folder in folders[1:]:
        reply = engine.load_lora_adapter(folder.name, str(folder))
        results[folder.name] = _logprobs(engine, tokens, folder.name) if reply.success else reply.error_message
    return results | {None: _logprobs(engine, tokens)}


def call_after_loading(function):
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.plugins import load_plugins

    load_plugins()
    load = ModelRunner.load_model

    def load_model(runner):
        load(runner)
        with getattr(runner, "model_context", contextlib.nullcontext)():  # which 0.5.23 lacks
            function(runner.model)

    ModelRunner.load_model = load_model


def last_block(model):
    path, block = [(path, module) for path, module in model.named_modules() if hasattr(module, "experts")][-1]
    layer = model.get_submodule(path.rpartition(".")[0])
    if type(block).__name__ == "Gemma4MoE":
        layer.router.norm.with_scale = True  # on a CPU, the norm would leave out the scale that the router gives it
        return lambda x: block(layer.pre_feedforward_layernorm_2(x), layer.router(x))
    return block.forward_normal if type(block).__name__ == "MiniMaxM3MoE" else block


# The module and the class of each family that is not among those that the engine runs whole.
_MODELS = {
    "deepseek-v4": ("deepseek_v4", "DeepseekV4ForCausalLM"),
    "gemma4": ("gemma4_causal", "Gemma4ForCausalLM"),
    "glm5": ("glm4_moe", "GlmMoeDsaForCausalLM"),
    "gpt-oss": ("gpt_oss", "GptOssForCausalLM"),
    "hunyuan": ("hunyuan", "HunYuanMoEV1ForCausalLM"),
    "kimi-k3": ("kimi_k3", "KimiK3LinearForCausalLM"),
    "kimi-linear": ("kimi_linear", "KimiLinearForCausalLM"),
    "minimax-m2": ("minimax_m2", "MiniMaxM2ForCausalLM"),
    "minimax-m3": ("minimax_m3", "MiniMaxM3SparseForCausalLM"),
    "nemotron": ("nemotron_h", "NemotronHForCausalLM"),
    "qwen3-next": ("qwen3_next", "Qwen3NextForCausalLM"),
    "qwen3.5": ("qwen3_5_text", "Qwen3_5MoeForCausalLM"),
    "qwen3.8": ("qwen4_exp", "Qwen4ExpForConditionalGeneration"),
    "step3.5": ("step3p5", "Step3p5ForCausalLM"),
}
_OPTIONS = {
    "gemma4": {"attention_backend": "intel_amx"},
    "gpt-oss": {"attention_backend": "intel_amx"},
    # transformers replaces it in the config of the language model alone.
    "minimax-m3": {"json_model_override_args": '{"hidden_act": "swigluoai"}'},
    "qwen3.8": {"json_model_override_args": '{"language_model_only": true}', "disable_radix_cache": True},
}


def build_without_attention(family):
    """Gets these models past the parts of their constructors that need a GPU. Returns options for the engine."""
    import torch
    from sglang.srt.layers.attention.dsa import dsa_indexer
    from sglang.srt.models import deepseek_v2, deepseek_v4, qwen2_moe
    from sglang.srt.models.registry import ModelRegistry

    def shared_experts_activation(gate_up, output, limit):
        gate, up = gate_up.chunk(2, -1)
        output.copy_(torch.nn.functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit))

    def route_as_gemma4(logits, scales, top_k):
        best, ids = logits.float().topk(top_k)
        return best.softmax(-1) * scales[ids].float(), ids.int()

    deepseek_v2.silu_and_mul_clamp = shared_experts_activation
    with patch.object(torch.ops, "sgl_kernel", MagicMock(), create=True):  # some modules look kernels up at import
        module, name = _MODELS[family]
        model = getattr(importlib.import_module(f"sglang.srt.models.{module}"), name)
    ModelRegistry.models[name.replace("K3", "")] = model
    torch.cuda.Stream = lambda *_, **__: None
    deepseek_v4.DeepseekV4DecoderLayer._build_self_attn = MagicMock()
    deepseek_v4.DeepseekV4ForCausalLM._prewarm_mhc_kernels = MagicMock()
    stock_mm = torch.mm
    torch.mm = lambda a, b, out_dtype=None: stock_mm(a.to(out_dtype or a.dtype), b.to(out_dtype or b.dtype))
    qwen2_moe.fused_gate_sigmoid_mul_add = lambda x, gate, shared, out: out.add_((x @ gate).sigmoid()[:, None] * shared)
    if family == "gemma4":
        sys.modules[model.__module__].gemma4_fused_routing = route_as_gemma4
    if family == "glm5":
        torch.cuda.get_device_capability = lambda *_: (9, 0)
        deepseek_v2.get_rope_wrapper = dsa_indexer.get_rope_wrapper = MagicMock()
    return _OPTIONS.get(family, {})


def scale_as_on_cuda(model, plugin):
    """Makes the model's MoE block, the plugin, or both, take the branch that they take on CUDA."""
    import torch
    from sglang.srt.models import deepseek_v2, glm4_moe

    from moe_plugin_sglang import names

    def on_cuda(forward, module):
        def patched(block, *arguments, **options):
            block.gate.forward = lambda x, *_, **__: torch.nn.functional.linear(x.float(), block.gate.weight.float())
            with patch.object(module, "_is_cuda", model):
                return forward(block, *arguments, **options)

        return patched

    for module, block in ((deepseek_v2, deepseek_v2.DeepseekV2MoE), (glm4_moe, glm4_moe.Glm4MoeSparseMoeBlock)):
        block.forward_normal = on_cuda(block.forward_normal, module)
    names.private._found["utils"] = MagicMock(is_cuda=lambda: plugin)
    return {}
