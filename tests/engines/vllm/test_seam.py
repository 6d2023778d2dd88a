"""The adapter against vLLM's own classes, with no model loaded."""

import re
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, call

import pytest
import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.engine.arg_utils import AsyncEngineArgs, EngineArgs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.platforms.interface import DeviceCapability
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.core import CheckpointState, EngineCore

import moe_plugin_vllm
from moe_plugin import Activation
from moe_plugin.engines import releases
from moe_plugin.serving.frontend import arguments as frontend
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.util.errors import PluginError
from moe_plugin_vllm import layers, names, seam, worker_class
from moe_plugin_vllm.method import method_class
from moe_plugin_vllm.worker import Worker
from support.models.published_configs import write_config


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
        ("--enable-eplb --cpu-offload-gb 4", "cannot be combined with --cpu-offload-gb, --enable-eplb"),
        ('--weight-transfer-config {"backend":"nccl"}', "cannot be combined with --weight-transfer-config"),
        ("--monokernel", "cannot be combined with --monokernel"),
        ('--kernel-config {"monokernel":true}', "cannot be combined with monokernel=True"),
        ("--moe-backend triton", "cannot be combined with --moe-backend"),
        ('--additional-config {"decode_backend":"latency_specialized"}', "with decode_backend=latency_specialized"),
        ('--kernel-config {"moe_backend":"deep_gemm_mega_moe"}', "with moe_backend=deep_gemm_mega_moe"),
    ],
)
def test_refused_before_any_worker_starts(flags, message):
    with pytest.raises((ValueError, PluginError), match=message):
        configure(f"--moe-placement cpu {flags}")


@pytest.fixture
def platform(monkeypatch):
    configure("")
    found = SimpleNamespace(
        is_cpu=lambda: False, is_cuda=lambda: True, get_device_capability=lambda: DeviceCapability(8, 9)
    )
    found.get_device_total_memory, found.is_rocm = lambda: 24 << 30, lambda: False
    monkeypatch.setitem(names.private._found, "current_platform", found)
    return found


def test_dense_layers_are_not_quantized_on_a_gpu_without_cuda(platform, monkeypatch):
    monkeypatch.setattr(seam.Arguments, "compute_capability", lambda _: None)
    with pytest.raises(PluginError, match="--moe-dense has kernels only for an engine on a CPU or on CUDA"):
        configure("--moe-placement cpu --moe-dense int8")


def test_on_a_gpu_graphs_stay_on_and_numa_binding_is_turned_off(platform, monkeypatch):
    monkeypatch.setattr(frontend.cache, "provide", (built := []).extend)
    arguments = configure("--moe-placement hybrid --moe-gpu-experts 25%")
    assert [library.name for library in built] == ["sm_89"] and arguments.numa_bind is False
    compilation = arguments.compilation_config
    assert compilation.cudagraph_mode == configure("").compilation_config.cudagraph_mode != CUDAGraphMode.NONE
    assert compilation.max_prefill_cudagraph_capture_tokens == 128
    for flags in (
        "cpu --max-cudagraph-capture-size 256",
        'cpu -cc {"prefill_cudagraph_capture_token_sizes":[8]}',
        "gpu",
    ):
        assert configure(f"--moe-placement {flags}").compilation_config.max_prefill_cudagraph_capture_tokens is None
    assert configure("--moe-placement cpu --numa-bind").numa_bind is True


def test_beside_a_vulkan_device_graphs_are_off(platform, caplog):
    arguments = configure("--moe-placement hybrid --moe-device vulkan:1 --moe-gpu-experts 25%")
    assert arguments.compilation_config.cudagraph_mode == CUDAGraphMode.NONE and arguments.numa_bind is False
    assert re.search("moe-plugin: warning: CUDA graphs are off, .*Vulkan", caplog.text)


@pytest.mark.parametrize("problem", ["no nvcc", "not sm_75", "no CUDA device"])
def test_without_cuda_kernels_only_cpu_placement_serves(problem, platform, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CUDACXX", "/no/such/nvcc")
    monkeypatch.setenv("MOE_PLUGIN_CACHE_DIR", str(tmp_path))
    platform.is_cuda = lambda: problem != "no CUDA device"
    platform.get_device_capability = lambda: DeviceCapability(*((7, 5) if "75" in problem else (9, 0)))
    arguments = configure('--moe-placement cpu -cc {"cudagraph_mode":"FULL"}')
    assert arguments.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
    assert re.search(f"moe-plugin: warning: CUDA graphs are off, .*{problem}", caplog.text)
    with pytest.raises(PluginError, match=problem):
        configure("--moe-placement gpu")


def test_on_rocm_aiters_moe_is_refused(platform, monkeypatch):
    platform.is_cuda, platform.is_rocm = lambda: False, lambda: True
    monkeypatch.setenv("VLLM_ROCM_USE_AITER", "1")
    with pytest.raises(PluginError, match="VLLM_ROCM_USE_AITER_MOE=0 turns it off"):
        configure("--moe-placement cpu")
    monkeypatch.setenv("VLLM_ROCM_USE_AITER_MOE", "0")
    assert configure("--moe-placement cpu").compilation_config.cudagraph_mode == CUDAGraphMode.NONE


def test_sleep_that_discards_the_weights_is_refused_before_anything_stops():
    configure("")
    core = MagicMock(vllm_config=VllmConfig(additional_config={"moe_plugin": {"placement": "cpu"}}))
    core._checkpoint_state, core.pause_scheduler.return_value = CheckpointState.RUNNING, None
    with pytest.raises(PluginError, match=r"sleep at level 2 discards the weights.* Use level 1"):
        EngineCore.sleep(core, level=2)
    assert core.mock_calls == []
    EngineCore.sleep(core, 1)
    core.vllm_config = VllmConfig()
    EngineCore.sleep(core, 2)
    assert core.model_executor.sleep.mock_calls == [call(1), call(2)]


class UsersWorker:
    def __init__(self):
        self.calls = MagicMock()

    def execute_model(self, step):
        self.calls.execute_model(step)

    def sleep(self, level):
        self.calls.engine_sleeps()

    def wake_up(self, tags):
        self.calls.engine_wakes(tags)


def test_the_experts_sleep_first_and_wake_with_the_weights():
    worker = worker_class.with_plugin(UsersWorker)()
    worker._moe_sleeper = worker.calls
    worker.sleep(level=1)
    worker.wake_up(tags=["kv_cache"])
    assert worker.calls.mock_calls == [call.sleep(), call.engine_sleeps(), call.engine_wakes(["kv_cache"])]
    worker.wake_up(tags=["weights"])
    assert worker.calls.mock_calls[3:] == [call.wake(), call.engine_wakes(["weights"])]


def test_the_workers_steps_are_watched(monkeypatch):
    worker = worker_class.with_plugin(UsersWorker)()
    monkeypatch.setattr(Monitor, "_count", lambda *_: worker.calls.check())
    worker.execute_model("step")
    assert worker.calls.mock_calls == [call.check(), call.execute_model("step")]


def test_batch_invariance_is_refused_where_a_gpu_would_run_experts(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    configure("--moe-placement cpu")
    with pytest.raises(PluginError, match=r"VLLM_BATCH_INVARIANT cannot be honoured .* Use --moe-placement cpu"):
        configure("--moe-placement hybrid")


def test_auto_follows_vllms_own_options(tmp_path):
    model = write_config(tmp_path, "qwen3", architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16")
    arguments = EngineArgs(str(model), skip_tokenizer_init=True, max_model_len=32768, enforce_eager=True)
    config = arguments.create_engine_config()
    worker = SimpleNamespace(init_snapshot=SimpleNamespace(free_memory=24 << 30), requested_memory=18 << 30)
    config.cache_config.kv_cache_memory_bytes = None
    needs = Worker(config, 0, worker).engine_device().needs
    assert needs()["KV cache"] == pytest.approx(3 << 30, rel=0.01) and needs()["kept free by the engine"] == 6 << 30

    config.cache_config.cache_dtype = "fp8"
    config.speculative_config = SimpleNamespace(
        method="ngram", draft_model_config=config.model_config, num_speculative_tokens=3
    )
    assert needs()["KV cache"] == pytest.approx(3 << 29, rel=0.01) and needs()["draft model"] == 0
    config.speculative_config = SimpleNamespace(method="mtp", draft_model_config=object(), num_speculative_tokens=1)
    assert needs()["draft model"] == 2 * 2048 * (2 * 4096 + 2 * 512 + 128 + 2 * 2048)
    config.cache_config.kv_cache_memory_bytes = 12345
    assert needs()["KV cache"] == 12345 and needs()["kept free by the engine"] < 6 << 30


def test_an_engine_that_lacks_the_seam_is_refused_only_if_the_plugin_is_asked_for(monkeypatch):
    monkeypatch.delattr(RoutedExperts, "_get_quant_method")
    configure("")
    with pytest.raises(PluginError, match=r"lacks RoutedExperts._get_quant_method.* Install vllm==0.36.0"):
        configure("--moe-placement cpu")


def test_with_another_number_this_release_would_be_tried_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(releases, "is_tested", lambda *_: False)
    configure("--moe-placement cpu")
    assert "is tried, since it has every name and signature" in caplog.text
    monkeypatch.setattr(RoutedExperts, "_get_quant_method", lambda layer, quant_config, prefix, moe_config: None)
    with pytest.raises(PluginError, match=r"lacks RoutedExperts._get_quant_method\(prefix,"):
        configure("--moe-placement cpu")


def test_an_engine_whose_reloading_could_not_be_refused_is_refused(monkeypatch):
    monkeypatch.delattr("vllm.v1.worker.gpu_worker.Worker.reload_weights")
    with pytest.raises(PluginError, match=r"lacks Worker.reload_weights"):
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
    return layers._activation("layers.3", moe)


def test_activation_parameters_are_carried_over():
    assert activation("silu", limit=10, alpha=1, beta=0) == Activation("silu", limit=10)
    assert activation("swigluoai") == Activation("swiglu_oai")
    assert activation("swigluoai_uninterleave", limit=5, alpha=1.5, beta=1) == Activation(
        "swiglu_oai", alpha=1.5, limit=5
    )
    assert activation("swiglustep", limit=5) == Activation("swiglu_step", limit=5)
    assert activation("situ", situ=(3, 20)) == Activation("situ", beta=3, linear_beta=20)


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("swiglustep", {"alpha": 2}),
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
        SimpleNamespace(_experts=lambda x, ids, weights, route_filter: route_filter.apply(ids)),
        SimpleNamespace(expert_map=torch.tensor([-1, 1, 0])),
    )
    ids = method_class().apply(method, layer, torch.ones(2, 8), torch.ones(2, 3), torch.tensor([[0, 2, -1], [1, 2, 0]]))
    assert ids.tolist() == [[-1, 0, -1], [-1, -1, -1]]
