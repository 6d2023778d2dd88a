"""Each engine's CUDA-mode Python on made-up cards, from its flags to a decode step. See tests/rehearsal.

Starting for another architecture is slow, so the tests of each stand together.
"""

import json
import re
import shlex

import pytest
from typer.testing import CliRunner

from moe_plugin.cli import app
from moe_plugin.cli import plan as command
from support import tools
from support.engines.engine import ENGINE
from support.engines.rehearsals import CONTEXT, MTP_FLAGS, rehearse
from support.models.servable_configs import MODELS, write_servable
from support.processes import EngineError
from support.selection.marks import exhaustive_row

GIB = 1 << 30
IS_VLLM = ENGINE == "vllm"
CHUNK, REQUESTS, FEW_GRAPHS = {
    "vllm": ("--max-num-batched-tokens", "--max-num-seqs", "--max-cudagraph-capture-size 4"),
    "sglang": ("--chunked-prefill-size", "--max-running-requests", "--cuda-graph-max-bs-prefill 4"),
}[ENGINE]
QUICK = f"--moe-placement hybrid {CONTEXT} 4096 {FEW_GRAPHS}"


@pytest.fixture
def model(tmp_path):
    return lambda name, layers=None, **changes: write_servable(tmp_path / name, name, layers, **changes)


@pytest.fixture
def plan(monkeypatch):
    monkeypatch.setattr(command, "decode_gb_per_s", lambda _: 100.0)

    def run(folder, flags):
        arguments = ["plan", str(folder), "--engine", ENGINE, "--ram", "4T", "--json", *flags.split()]
        return json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)

    return run


def flags_of(planned):
    words = shlex.split(planned["command"])
    return shlex.join(words[words.index("--moe-placement") :])


def assert_agree_on_vram(planned, report):
    """What is used, within 5% of the card. The cache takes up any difference, so it is compared by itself too."""
    parts, total = planned["vram"]["parts"], planned["vram"]["available"]
    used = sum(parts.values()) - parts["margin"] - parts["kept free by the engine"]
    assert abs(total - report.vram["never used"] - used) <= 0.05 * total
    assert abs(report.vram["KV cache"] - parts["KV cache"] - parts["margin"]) <= 0.05 * total
    assert abs(report.vram["experts"] - parts.get("experts", 0)) <= 0.05 * total


@pytest.mark.exhaustive(except_on="vllm")  # test_planned_commands.py rehearses a smaller model on SGLang
def test_the_manuals_command_fills_the_card_as_the_plan_would(model, plan):
    page = (tools.ROOT / "docs/first-server.md").read_text()
    (flags,) = re.findall(rf"^{ENGINE} serve .*-FP8 (.*)", page, re.MULTILINE)
    report, planned = rehearse(folder := model("qwen3-fp8"), flags), plan(folder, "--vram 24G")
    assert 0 <= report.vram["never used"] <= 2 * GIB and report.context == 32768
    assert (report.prefill_chunk, report.requests) == (planned["prefill_chunk"], 16)
    taken = re.search("taking the plan's (.*); give", report.log)[1]
    assert taken in planned["command"] and ("--mem-fraction-static" in taken) != IS_VLLM
    assert report.events["layers captured"] > 48 and report.events["graphs replayed"] > 0
    assert report.events["stand-ins filled"] == 48 * 4
    assert report.streams and not report.uses_host_functions
    assert_agree_on_vram(planned, report)


@pytest.mark.exhaustive
def test_a_model_with_a_vision_encoder_starts_and_holds_it(model, plan):
    planned = plan(folder := model("qwen3.5", 4), "--vram 12G --context 4096")
    report = rehearse(folder, f"{QUICK} {REQUESTS} 2", vram_gib=12)
    parts = planned["vram"]["parts"]
    assert report.vram["dense weights"] - parts["dense weights"] >= 0.97 * parts["vision tower"] > 0.5 * GIB
    assert report.events["graphs replayed"] > 0


@pytest.mark.parametrize(
    ("name", "layers", "flags"),
    [exhaustive_row("granite", 1, "", except_on="sglang"), exhaustive_row("glm", 2, MTP_FLAGS)],
)
def test_a_worker_turns_graphs_off_when_no_hand_off_passes_its_check(name, layers, flags, model):
    folder = model(name, layers, moe_intermediate_size=128)
    flags = f"--moe-placement hybrid {CONTEXT} 128 {REQUESTS} 2 {flags}"
    if not IS_VLLM:  # outside graphs, FlashInfer reads lengths that a kernel would have written
        flags += " --attention-backend triton"
    report = rehearse(folder, flags, fails_check=True)
    assert "CUDA graphs are off" in report.log
    assert report.events.keys() == {"stand-ins filled", "layers run outside graphs"}


@pytest.mark.exhaustive
def test_batch_invariance_keeps_graphs_and_streams_nothing(model):
    flags = f"--moe-placement cpu {CONTEXT} 4096 {FEW_GRAPHS} {REQUESTS} 2"
    if IS_VLLM:
        report = rehearse(model("qwen3", 1), flags, variables={"VLLM_BATCH_INVARIANT": "1"})
    else:
        report = rehearse(model("qwen3", 1), f"{flags} --enable-deterministic-inference")
    assert not report.streams and report.events["graphs replayed"] > 0


@pytest.mark.exhaustive
def test_the_users_own_sizes_stand(model):
    report = rehearse(model("granite", 1), f"{QUICK} {CHUNK} 1000")
    assert (report.prefill_chunk, report.requests) == (1000, 16)
    assert CHUNK not in re.search("taking the plan's .*", report.log)[0]


@pytest.mark.exhaustive
def test_kimi_starts_on_24_gib_with_dense_weights_in_fp8(model, plan):
    folder = model("kimi-k2.5")
    planned = plan(folder, "--vram 24G --dense fp8")
    report = rehearse(folder, f"{flags_of(planned)} {FEW_GRAPHS}")
    assert planned["fits"] and report.context == planned["context"] >= 16384
    assert_agree_on_vram(planned, report)


@pytest.mark.exhaustive
@pytest.mark.skipif(not IS_VLLM, reason="only vLLM measures its activations")
def test_vllm_keeps_room_for_the_later_chunks_of_latent_attention(model):
    """Without it, the second chunk would run out of memory. vLLM's own nvfp4 counts at 4.5 bits a weight."""
    flags = f"--moe-placement hybrid {CONTEXT} 32768 {CHUNK} 8192 {REQUESTS} 1 {FEW_GRAPHS}"
    report = rehearse(model("kimi-k2.5", 3), f"{flags} --quantization-config.linear nvfp4_weight_only", vram_gib=13)
    attention = 7168 * (1536 + 576 + 8192) + 1536 * 12288 + 512 * 16384
    unloaded = float(re.search(r"([\d.]+) MiB dense weights yet to load", report.log)[1]) * 2**20
    assert unloaded == pytest.approx((3 * attention + 3 * 7168 * (18432 + 2 * 2048)) * 4.5 / 8, rel=0.01)
    assert report.vram["activations"] > 1.75 * GIB


@pytest.mark.exhaustive
def test_a_set_up_that_cannot_start_says_so_before_any_weight_is_read(model):
    for vram_gib, message in ((4, "not routed experts do not fit the GPU"), (6.5, "would not start")):
        with pytest.raises(EngineError, match=f"{message}.*moe-plugin plan") as refusal:
            rehearse(model("kimi-k2.5", 2), QUICK, vram_gib=vram_gib)
        assert "of experts, in" not in refusal.value.log


@pytest.mark.exhaustive(except_on="sglang")
def test_a_draft_has_its_share_of_the_gpu(model):
    report = rehearse(model("glm", 2), f"{QUICK} {REQUESTS} 2 {MTP_FLAGS}", vram_gib=13)
    own, drafts = [count for counts in report.gpu_experts for count in counts]
    assert 0 < own < 128 and abs(drafts - own) <= 2


@pytest.mark.exhaustive
def test_the_plans_command_with_a_draft(model, plan):
    planned = plan(folder := model("glm", 2), "--vram 13G --context 4096 --draft")
    report = rehearse(folder, f"{flags_of(planned)} {FEW_GRAPHS}", vram_gib=13)
    own, drafts = [count for counts in report.gpu_experts for count in counts]
    assert min(own, drafts) == pytest.approx(planned["gpu_experts"], rel=0.1)


@pytest.mark.exhaustive
def test_an_agents_command_leaves_little_unused(model, plan):
    """On a much smaller card, the fixed margin that the cache takes up would be over 5% by itself."""
    text = MODELS["qwen3.5"][1]["text_config"] | {"mtp_num_hidden_layers": 1}
    folder = model("qwen3.5", 32, text_config=text)
    planned = plan(folder, "--vram 16G --quantize int4 --requests 1 --text-only --draft")
    report = rehearse(folder, f"{flags_of(planned)} {FEW_GRAPHS}", vram_gib=16)
    parts = planned["vram"]["parts"]
    kept_free = parts["kept free by the engine"] if IS_VLLM else 0  # which is vLLM's own rule
    assert report.vram["never used"] - kept_free + report.vram["KV cache"] - parts["KV cache"] <= GIB
    assert report.context == 32768 and min(map(min, report.gpu_experts)) > 0
    assert_agree_on_vram(planned, report)


@pytest.mark.exhaustive(except_on="sglang")
def test_a_store_serves_from_a_part_of_the_ram(model, tmp_path):
    flags = f"{QUICK} {REQUESTS} 2 --moe-gpu-experts 25% --moe-store {tmp_path / 'store'} --moe-ram 50%"
    report = rehearse(model("granite", 2), flags)
    assert 8 <= int(re.search(r"RAM has slots for (\d+) of 64 experts", report.log)[1]) <= 32
    assert report.gpu_experts == [[8, 8]] and report.events["layers captured"] > 0
    assert not (tmp_path / "store").exists()


@pytest.mark.exhaustive
def test_auto_leaves_room_for_lora_adapters(model):
    slots = "--max-loras 16" if IS_VLLM else "--max-device-loras 16 --lora-target-modules qkv_proj o_proj down_proj"
    flags = f"{QUICK} {REQUESTS} 2 --enable-lora --max-lora-rank 512 {slots}"
    report = rehearse(model("qwen3", 4), flags, vram_gib=12)
    reserved = float(re.search(r"([\d.]+) GiB LoRA adapters", report.log)[1]) * GIB
    assert GIB <= report.vram["LoRA adapters"] <= reserved
    assert 0 < report.gpu_experts[0][0] < 128 and report.context == 4096 and report.events["graphs replayed"] > 0


@pytest.mark.exhaustive(except_on="vllm")
def test_sleep_gives_the_plugins_vram_back_and_graphs_replay_after_it(model):
    flags = "--enable-sleep-mode" if IS_VLLM else "--enable-memory-saver --enable-weights-cpu-backup"
    report = rehearse(model("qwen3", 2), f"{QUICK} {REQUESTS} 2 --moe-gpu-experts 50% {flags}", vram_gib=12)
    assert report.asleep < 8 << 20 and report.vram["experts"] > GIB and report.events["graphs replayed"] > 0
    assert re.search(r"asleep: gave back 1\.\d+ GiB.*moe-plugin: awake", report.log, re.DOTALL)


@pytest.mark.exhaustive(except_on="sglang")
def test_every_request_has_its_mamba_states(model):
    report = rehearse(model("qwen3-next", 4), f"{QUICK} {REQUESTS} 16", vram_gib=8)
    assert report.requests == 16 and 0 < report.gpu_experts[0][0] < 512


@pytest.mark.skipif(IS_VLLM, reason="only SGLang asks for the types of a graph's nodes")
@pytest.mark.exhaustive
def test_a_layered_cache_under_kda_attention_gets_host_functions(model):
    folder = model("kimi-k3", 4, text_config=MODELS["kimi-k3"][1]["text_config"] | {"moe_intermediate_size": 32})
    flags = f"{QUICK} {REQUESTS} 2 --moe-gpu-experts 25% --enable-hierarchical-cache"
    flags += " --cuda-graph-backend-prefill breakable"  # which is the default only for GLM's models with KDA
    with pytest.raises(EngineError, match=r"with --enable-hierarchical-cache .* --moe-hand-off memory\. Drop"):
        rehearse(folder, f"{flags} --moe-hand-off memory", vram_gib=80)
    assert rehearse(folder, flags, vram_gib=80, only_loads=1).uses_host_functions


# With as many layers as it takes to have every kind.
FAMILIES = {"granite": 1, "qwen3": 1, "kimi-k2": 2, "kimi-k2.5": 2, "kimi-k3": 4, "deepseek-v4": 4, "glm": 2}
FAMILIES |= {"gpt-oss": 2, "nemotron": 4, "mixtral": 1, "llama4": 4, "nemotron-w4a16": 4, "qwen3-w4a16": 1}
BY_DEFAULT = {"vllm": [(89, "gpt-oss")], "sglang": [(89, "nemotron-w4a16")]}[ENGINE]
STARTS = [(sm, family) for sm in (89, 80, 86, 90, 100, 120) for family in FAMILIES]


@pytest.mark.parametrize(("sm", "family"), [row if row in BY_DEFAULT else exhaustive_row(*row) for row in STARTS])
def test_each_family_starts_split_and_captured(sm, family, model):
    start = [model(family, FAMILIES[family]), f"{QUICK} {REQUESTS} 2 --moe-gpu-experts 25%", sm, 80]
    if IS_VLLM and family == "deepseek-v4" and sm < 90:
        with pytest.raises(EngineError, match=f"no attention kernel for DeepSeek-V4 on sm_{sm}. Use"):
            rehearse(*start)
        return
    report = rehearse(*start)
    assert all(kernel.startswith(f"sm_{sm}+") for kernel in report.kernels) and min(report.gpu_experts[0]) > 0
    assert report.events["layers captured"] > 0 and report.events["graphs replayed"] > 0


@pytest.mark.exhaustive
def test_the_command_fails_for_a_server_that_would_not_start(model):
    command = [tools.ROOT / "scripts/rehearse", "--engine", ENGINE, "--vram", "1G", model("mixtral", 1), *QUICK.split()]
    result = tools.run(*command, check=False)
    assert result.returncode == 1 and re.fullmatch("No server would start.* do not fit the GPU.*\n", result.stdout)
