"""The adapter against SGLang's own classes, with no model loaded."""

import asyncio
import contextlib
import os
import pickle
from types import SimpleNamespace
from unittest.mock import AsyncMock, MagicMock, patch

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.managers.io_struct import ReleaseMemoryOccupationReqInput
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.model_executor import forward_batch_info, forward_context
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_executor.runner import decode_cuda_graph_runner
from sglang.srt.plugins import load_plugins
from sglang.srt.plugins.hook_registry import HookRegistry
from sglang.srt.server_args import ServerArgs, prepare_server_args

import moe_plugin_sglang
from moe_plugin import Activation
from moe_plugin.engines import releases
from moe_plugin.serving.frontend import arguments as frontend
from moe_plugin.serving.frontend import sizing
from moe_plugin.serving.telemetry.monitor import Monitor
from moe_plugin.util.errors import PluginError
from moe_plugin_sglang import hooks, layers, seam
from moe_plugin_sglang.method import _local_routes, method_class
from moe_plugin_sglang.names import private
from support.models.published_configs import write_config


@pytest.fixture(autouse=True)
def own_environment():
    with patch.dict(os.environ), patch("logging.basicConfig"):
        yield


def configure(flags):
    load_plugins()
    server = prepare_server_args(["--model-path", "model", *flags.split()])
    frontend.configure(seam.Arguments(server))
    return server


def test_settings_travel_with_the_servers_arguments(monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_THREADS", "3")
    server = pickle.loads(pickle.dumps(configure("--moe-placement cpu --moe-quantize=int4")))
    assert seam.Arguments(server).settings.items() >= {"placement": "cpu", "quantize": "int4", "threads": 3}.items()
    assert server.disable_shared_experts_fusion and server.moe_a2a_backend == "none"
    assert configure("--moe-placement cpu --moe-runner-backend triton").moe_runner_backend == "auto"  # until resolved
    untouched = configure("")
    assert seam.Arguments(untouched).settings == {} and untouched.moe_runner_backend == "auto"


def test_settings_from_a_config_file(tmp_path):
    (tmp_path / "server.yaml").write_text("moe-placement: cpu\nmoe-threads: 5\n")
    assert seam.Arguments(configure(f"--config {tmp_path}/server.yaml")).settings["threads"] == 5


@pytest.mark.parametrize(
    "flags",
    [
        "--cpu-offload-gb 4",
        "--enable-eplb",
        "--enable-paged-experts",
        "--enforce-shared-experts-fusion",
        "--ep-num-redundant-experts 8",
        "--kt-cpuinfer 8",
        "--kt-num-gpu-experts 0",
        "--kt-weight-path weights",
        "--load-format sharded_state",
        "--moe-a2a-backend deepep",
        "--moe-a2a-backend megamoe",
        "--moe-runner-backend marlin",
        "--startup-weight-load-mode overlap",
    ],
)
def test_a_conflicting_option_is_refused_by_name(flags):
    configure(flags)
    with pytest.raises(PluginError, match=f"cannot be combined with {flags.split()[0]}"):
        configure(f"--moe-placement cpu {flags}")


def test_a_bad_value_is_refused_before_any_worker_starts():
    with pytest.raises(ValueError, match="--moe-quantize 'int5': expected 'int8' or 'int4'"):
        configure("--moe-placement cpu --moe-quantize int5")


@pytest.fixture
def on_cuda(monkeypatch):
    monkeypatch.setattr("sglang.srt.utils.is_cuda", lambda: True)
    monkeypatch.setattr("sglang.srt.utils.get_device_capability", lambda: (12, 0))


@pytest.mark.parametrize(
    ("flags", "draft_tokens"),
    [
        ("", 0),
        ("--speculative-algorithm EAGLE --speculative-num-steps 2", 2),
        ("--speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-draft-model-path model", 2),
        ("--speculative-algorithm EAGLE --speculative-num-steps 2 --speculative-draft-model-path another", 0),
    ],
)
def test_default_sizes_count_a_draft_that_is_the_models_own_mtp(flags, draft_tokens, monkeypatch):
    planned_flags = MagicMock(return_value={})
    monkeypatch.setattr(sizing, "planned_flags", planned_flags)
    monkeypatch.setitem(private._found, "get_device_memory_capacity", lambda _: 24 << 10)
    server = prepare_server_args(["--model-path", "model", *flags.split()])
    seam.Arguments(server)._take_planned_sizes({})
    assert planned_flags.call_args.args[0].draft_tokens == draft_tokens


def test_on_a_gpu_graphs_stay_on_and_numa_binding_is_turned_off(on_cuda, monkeypatch, caplog):
    monkeypatch.setattr(frontend.cache, "provide", (built := []).extend)
    server = configure("--device cuda --moe-placement cpu --numa-node 0 --cuda-graph-max-bs-prefill 512")
    assert "SGLANG_AUTO_NUMA_BIND" not in os.environ and server.cuda_graph_max_bs_prefill == 512
    assert [library.name for library in built] == ["sm_120"]
    assert configure("--device cuda --moe-placement gpu").cuda_graph_max_bs_prefill is None
    server = configure("--device cuda --moe-placement hybrid --moe-gpu-experts 25%")
    assert (server.cuda_graph_backend_decode, server.cuda_graph_max_bs_prefill) == (None, 128)
    assert os.environ["SGLANG_AUTO_NUMA_BIND"] == "0" and "--numa-node overrides" in caplog.text


def test_beside_a_vulkan_device_graphs_are_off(on_cuda, caplog):
    server = configure("--device cuda --moe-placement gpu --moe-device vulkan")
    assert (server.cuda_graph_backend_decode, server.cuda_graph_backend_prefill) == ("disabled", "disabled")
    assert "CUDA graphs are off" in caplog.text and "Vulkan" in caplog.text


def test_on_rocm_aiter_is_refused(monkeypatch):
    monkeypatch.setattr("sglang.srt.utils.is_hip", lambda: True)
    assert configure("--device cuda --moe-placement cpu").cuda_graph_backend_decode == "disabled"
    os.environ["SGLANG_USE_AITER"] = "1"
    with pytest.raises(PluginError, match="SGLANG_USE_AITER=0 turns it off"):
        configure("--device cuda --moe-placement cpu")


@pytest.mark.parametrize(
    ("flags", "tags", "is_refused"),
    [
        ("--moe-placement cpu", None, True),
        ("--moe-placement cpu", ["weights"], True),
        ("--moe-placement cpu", ["kv_cache"], False),
        ("--moe-placement cpu --enable-weights-cpu-backup", None, False),
        ("", None, False),
    ],
)
def test_releasing_weights_with_no_backup_is_refused_before_any_scheduler_hears_of_it(flags, tags, is_refused):
    manager = MagicMock(server_args=configure(f"--enable-memory-saver {flags}"))
    manager.release_memory_occupation_communicator = AsyncMock(return_value=[SimpleNamespace(success=True, message="")])
    refusal = pytest.raises(PluginError, match="Start with --enable-weights-cpu-backup")
    with refusal if is_refused else contextlib.nullcontext():
        asyncio.run(TokenizerManager.release_memory_occupation(manager, ReleaseMemoryOccupationReqInput(tags=tags)))
    assert manager.release_memory_occupation_communicator.called != is_refused


def test_without_nvcc_only_cpu_placement_serves(on_cuda, tmp_path, caplog):
    os.environ.update(CUDACXX="/no/such/nvcc", MOE_PLUGIN_CACHE_DIR=str(tmp_path))
    server = configure('--device cuda --moe-placement cpu --cuda-graph-config {"decode":{"backend":"full"}}')
    assert (server.cuda_graph_backend_decode, server.cuda_graph_backend_prefill) == ("disabled", "disabled")
    assert server.cuda_graph_config is None and "moe-plugin: warning: CUDA graphs are off" in caplog.text
    with pytest.raises(PluginError, match="no nvcc"):
        configure("--device cuda --moe-placement gpu")


def test_the_runners_steps_are_watched(monkeypatch):
    server, calls = configure("--moe-placement cpu"), []
    monkeypatch.setattr(Monitor, "_count", lambda *_: calls.append("check"))
    monkeypatch.setattr(seam, "taking_over", lambda *_: contextlib.suppress(Exception))  # there is no model to load
    runner = SimpleNamespace(server_args=server, forward=calls.append)
    ModelRunner.load_model(runner)
    runner.forward("step")
    assert calls == ["check", "step"]


def test_auto_follows_sglangs_own_options(tmp_path):
    model = write_config(tmp_path / "target", "qwen3", architectures=["Qwen3MoeForCausalLM"], dtype="bfloat16")
    runner = SimpleNamespace(model_config=ModelConfig(str(model), context_length=32768), pre_model_load_memory=24)
    runner.server_args = SimpleNamespace(mamba_ssm_dtype=None)

    def needs(**options):
        with runtime_context.get_context().override_server_args(mem_fraction_static=0.75, **options):
            return seam.Worker(runner)._needs(uses_graphs=True)

    usual = needs(chunked_prefill_size=4096)
    assert usual["KV cache"] == pytest.approx(3 << 30, rel=0.01) and usual["draft model"] == 0
    assert sum(usual.values()) - usual["KV cache"] - usual["margin"] == 6 << 30
    assert needs(max_total_tokens=131072, kv_cache_dtype="fp8_e4m3")["KV cache"] == pytest.approx(6 << 30, rel=0.01)
    draft = write_config(tmp_path / "draft", "granite")
    drafting = needs(speculative_algorithm="STANDALONE", speculative_draft_model_path=str(draft))
    assert drafting["KV cache"] == 1.5 * usual["KV cache"]
    assert drafting["draft model"] == 2 * 1024 * (49155 + 24 * (3 * 1024 + 32) + 2 * 1024)


def test_an_engine_that_lacks_the_seam_is_refused_only_if_the_plugin_is_asked_for(monkeypatch):
    monkeypatch.delattr(FusedMoE, "use_padded_loading")
    configure("")
    with pytest.raises(PluginError, match=r"lacks FusedMoE.use_padded_loading.* Install sglang==1.0.1"):
        configure("--moe-placement cpu")


@pytest.mark.parametrize("target", ["ServerArgs.resolve_once", "ModelRunner.load_model", "FusedMoE.__init__"])
def test_a_hook_that_sglang_could_not_apply_stops_only_a_server_that_asks_for_the_plugin(target, monkeypatch, caplog):
    server = configure("")
    monkeypatch.setattr(HookRegistry, "_patched", HookRegistry._patched - {hooks._path(target)})
    configure("")
    with pytest.raises(SystemExit):
        configure("--moe-placement cpu")
    assert f"lacks a hook on {target}" in caplog.text
    monkeypatch.setenv("MOE_PLUGIN_PLACEMENT", "cpu")
    with pytest.raises(PluginError, match=f"lacks a hook on {target}"):
        configure("")
    with pytest.raises(PluginError, match=f"lacks a hook on {target}"):
        ModelRunner.load_model(SimpleNamespace(server_args=server))


@pytest.mark.parametrize("flags", ["--enable-deterministic-inference", "--rl-on-policy-target fsdp"])
def test_deterministic_inference_is_refused_where_a_gpu_would_run_experts(flags):
    configure(f"--moe-placement cpu {flags}")
    with pytest.raises(PluginError, match=f"{flags.split()[0]} cannot be honoured .* Use --moe-placement cpu"):
        configure(f"--moe-placement hybrid {flags}")


def test_with_another_number_this_release_would_be_tried_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(releases, "is_tested", lambda *_: False)
    configure("--moe-placement cpu")
    assert "is tried, since it has every name and signature" in caplog.text
    monkeypatch.setattr(topk.BypassedTopKOutput, "to_standard", lambda output, layer: None)
    with pytest.raises(PluginError, match=r"lacks BypassedTopKOutput.to_standard\(\)"):
        configure("--moe-placement cpu")


def test_an_engine_that_cannot_even_take_the_flags(monkeypatch, caplog):
    monkeypatch.delattr(ServerArgs, "resolve_once")
    moe_plugin_sglang.register()
    assert "moe-plugin is unavailable" in caplog.text
    monkeypatch.setenv("MOE_PLUGIN_PLACEMENT", "cpu")
    with pytest.raises(SystemExit, match=r"lacks ServerArgs.resolve_once"):
        moe_plugin_sglang.register()


def activation(kind, **parameters):
    return layers.activation_of("layers.3", MoeRunnerConfig(activation=kind, **parameters))


def test_activation_parameters_are_carried_over():
    assert activation("silu", swiglu_limit=10) == Activation("silu", limit=10)
    assert activation("silu", gemm1_alpha=1.5, gemm1_clamp_limit=5) == Activation("swiglu_oai", alpha=1.5, limit=5)
    assert activation("situ", gemm1_alpha=3.0, gemm1_clamp_limit=20.0) == Activation("situ", beta=3, linear_beta=20)
    assert activation("silu", gemm1_clamp_limit=5) == Activation("swiglu_step", limit=5)
    assert activation("relu2", is_gated=False) == Activation("relu2")


@pytest.mark.parametrize(
    ("kind", "parameters"),
    [
        ("silu", {"gemm1_clamp_limit": 7, "swiglu_limit": 7}),
        ("silu", {"gemm1_alpha": 2, "gemm1_clamp_limit": 7, "gemm1_beta": 0}),
        ("silu", {"is_gated": False}),
        ("relu2", {"is_gated": False, "gemm1_clamp_limit": 7}),
        ("gelu", {"swiglu_limit": 7}),
        ("situ", {"gemm1_alpha": 4}),
        ("silu_rounded", {}),
    ],
)
def test_an_activation_is_never_approximated(kind, parameters):
    with pytest.raises(PluginError, match=f"layers.3 uses the activation .*{kind}.* no kernel"):
        activation(kind, **parameters)


IDS = torch.tensor([[5, 2], [7, 4], [6, -1]], dtype=torch.int32)
WEIGHTS = torch.tensor([[0.75, 0.25], [1.5, -0.5], [0.625, 0.375]])
LOCAL = torch.tensor([[1, -1], [3, 0], [2, -1]], dtype=torch.int32)  # on the second of two ranks


@pytest.mark.parametrize("real_rows", [None, 3, 1, 0])
@pytest.mark.parametrize("form", ["standard", "precomputed", "packed", "bypassed"])
def test_every_form_of_routes_gives_local_ids_and_no_work_for_padding(form, real_rows, monkeypatch):
    monkeypatch.setattr(topk, "select_experts", lambda **_: topk.StandardTopKOutput(WEIGHTS, IDS, None))
    logits, bits = torch.zeros(3, 8), WEIGHTS.bfloat16().view(torch.uint16).int()
    routes = {
        "standard": topk.StandardTopKOutput(WEIGHTS, LOCAL.long(), logits),
        "precomputed": topk.StandardTopKOutput(WEIGHTS, LOCAL, None),
        "packed": topk.PackedTopKOutput(IDS * 2**16 + bits, logits),
        "bypassed": topk.BypassedTopKOutput(None, logits, topk.TopKConfig(top_k=2)),
    }[form]
    context = forward_context.ForwardContext(None, lambda: None if real_rows is None else torch.tensor(real_rows))
    with forward_context.forward_context(context):
        ids, weights, route_filter = _local_routes(SimpleNamespace(moe_ep_rank=1, num_local_experts=4), routes)
        ids = route_filter.apply(ids)
    expected = [row if real_rows is None or index < real_rows else [-1, -1] for index, row in enumerate(LOCAL.tolist())]
    assert ids.clamp(min=-1).tolist() == expected and torch.equal(weights, WEIGHTS)


def test_graph_runners_count_the_real_rows():
    load_plugins()
    with hooks.adding("forward_batch_info.enable_num_token_non_padded", seam._count_padded_rows):
        assert forward_batch_info.enable_num_token_non_padded()
        assert decode_cuda_graph_runner.enable_num_token_non_padded()


def meet(**config):
    layer = MagicMock(should_fuse_routed_scaling_factor_in_topk=False, moe_runner_config=MoeRunnerConfig(**config))
    method = MagicMock()
    method.served.shard.activation = Activation("silu")
    method_class().attach_to_block(method, layer, torch.nn.Identity())


def test_off_cuda_an_unknown_models_scaling_is_not_guessed():
    with pytest.raises(PluginError, match="whether Identity applies routed_scaling_factor"):
        meet(routed_scaling_factor=2.5)


def test_an_activation_that_a_model_changes_after_building_its_layer_is_refused():
    meet()
    with pytest.raises(PluginError, match="runs its experts its own way"):
        meet(gemm1_clamp_limit=7.0)
