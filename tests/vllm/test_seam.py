"""The adapter against vLLM's own classes, with no model loaded."""

import sys
from types import SimpleNamespace

import pytest
import torch
from vllm.config import CUDAGraphMode
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.utils.argparse_utils import FlexibleArgumentParser

import moe_plugin_vllm
from moe_plugin import Activation
from moe_plugin.errors import PluginError
from moe_plugin.serving import frontend
from moe_plugin_vllm import seam


def configure(flags):
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())  # which loads the plugins
    arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(flags.split()))
    frontend.configure(seam.Arguments(arguments))
    return arguments


def test_settings_travel_in_the_config_beside_the_users_own(monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_THREADS", "3")
    config = configure('--moe-placement cpu --moe_quantize=int4 --additional-config {"theirs":1}').additional_config
    assert config["theirs"] == 1
    assert config["moe_plugin"].items() >= {"placement": "cpu", "quantize": "int4", "threads": 3}.items()
    assert configure("").additional_config == {}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--moe-quantize int5", "--moe-quantize 'int5': expected 'int8' or 'int4'"),
        ("--moe-gguf /no/such.gguf", "--moe-gguf /no/such.gguf does not exist"),
        ("--enable-lora", "cannot be combined with --enable-lora"),
        ("--enable-eplb --cpu-offload-gb 4", "cannot be combined with --cpu-offload-gb, --enable-eplb"),
        ('--weight-transfer-config {"backend":"nccl"}', "cannot be combined with --weight-transfer-config"),
        ("--moe-backend triton", "cannot be combined with --moe-backend"),
        ('--additional-config {"decode_backend":"latency_specialized"}', "with decode_backend=latency_specialized"),
        ('--kernel-config {"moe_backend":"deep_gemm_mega_moe"}', "with moe_backend=deep_gemm_mega_moe"),
    ],
)
def test_refused_before_any_worker_starts(flags, message):
    with pytest.raises((ValueError, PluginError), match=message):
        configure(f"--moe-placement cpu {flags}")


def test_on_a_gpu_cuda_graphs_and_numa_binding_are_turned_off(monkeypatch, caplog):
    monkeypatch.setattr(seam.Arguments, "is_on_cpu", lambda _: False)
    arguments = configure('--moe-placement cpu -cc {"cudagraph_mode":"FULL"}')
    assert arguments.compilation_config.cudagraph_mode == CUDAGraphMode.NONE and arguments.numa_bind is False
    assert "moe-plugin: CUDA graphs are off" in caplog.text
    assert configure("--moe-placement cpu --numa-bind").numa_bind is True
    assert configure("").compilation_config.cudagraph_mode is None


def test_an_engine_that_lacks_the_seam_is_refused_only_if_the_plugin_is_asked_for(monkeypatch):
    monkeypatch.delattr(RoutedExperts, "_get_quant_method")
    configure("")
    with pytest.raises(PluginError, match=r"lacks RoutedExperts._get_quant_method.* Install vllm==0.35.0"):
        configure("--moe-placement cpu")


def test_an_engine_that_cannot_even_take_the_flags(monkeypatch, caplog):
    monkeypatch.delattr(EngineArgs, "create_engine_config")
    moe_plugin_vllm.register()
    assert "moe-plugin is unavailable" in caplog.text
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model", "--moe-placement=cpu"])
    with pytest.raises(PluginError, match=r"lacks EngineArgs.create_engine_config"):
        moe_plugin_vllm.register()


def activation(kind, limit=None, alpha=None, beta=None, situ=(None, None)):
    values = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}
    moe = SimpleNamespace(
        activation=SimpleNamespace(value=kind),
        activation_situ_beta=situ[0],
        activation_situ_linear_beta=situ[1],
        **values,
    )
    return seam._activation("layers.3", moe)


def test_activation_parameters_are_carried_over():
    assert activation("silu", limit=10, alpha=1, beta=0) == Activation("silu", limit=10)
    assert activation("swigluoai") == Activation("swiglu_oai")
    assert activation("swigluoai_uninterleave", limit=5, alpha=1.5, beta=1) == Activation(
        "swiglu_oai", alpha=1.5, limit=5
    )
    assert activation("situ", situ=(3, 20)) == Activation("situ", beta=3, linear_beta=20)


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("swiglustep", {}),
        ("silu_no_mul", {}),
        ("silu", {"alpha": 2}),
        ("gelu", {"limit": 7}),
        ("swigluoai", {"beta": 0}),
        ("situ", {}),
    ],
)
def test_an_activation_is_never_approximated(kind, parameters):
    with pytest.raises(PluginError, match=f"layers.3 uses the activation {kind}.* no kernel"):
        activation(kind, **parameters)


def test_padded_rows_and_other_ranks_experts_are_inactive(monkeypatch):
    from vllm import forward_context

    monkeypatch.setattr(
        forward_context, "_forward_context", SimpleNamespace(is_padding=torch.tensor([False, True, True]))
    )
    method, layer = (
        SimpleNamespace(_experts=lambda x, ids, weights: ids),
        SimpleNamespace(expert_map=torch.tensor([-1, 1, 0])),
    )
    ids = seam._method_class().apply(
        method, layer, torch.ones(2, 8), torch.ones(2, 3), torch.tensor([[0, 2, -1], [1, 2, 0]])
    )
    assert ids.tolist() == [[-1, 0, -1], [-1, -1, -1]]
