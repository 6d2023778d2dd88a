"""`moe-plugin plan`, from what a user types to the command that it prints."""

import copy
import json
import re
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from moe_plugin.cli import plan as command
from moe_plugin.engines.vllm import cache_bytes as vllm_cache_bytes
from moe_plugin.engines.workload import Workload
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.sizes import WeightSizes
from moe_plugin.util.errors import BuildError
from support.models.checkpoints import DIALECTS
from support.models.gguf_files import write_gguf
from support.models.published_configs import CONFIGS, write_config
from support.planning import GIB, invoke, plan
from support.serving.loading import EXPERTS, Checkpoint

# The sizes of support.serving.loading.Checkpoint.
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 256, "sym": True}
TINY = {"hidden_size": 256, "moe_intermediate_size": 512, "num_experts": EXPERTS, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("name", "layers", "experts", "expert_bytes"),
    [
        ("kimi-k3", 92, 896, 3 * 3584 * 3072 * 17 // 32),
        ("kimi-k2.5", 60, 384, 3 * 7168 * 2048 * 9 // 16),
        ("kimi-k2", 60, 384, 3 * (7168 * 2048 + 56 * 16 * 4)),
        ("deepseek-v4-flash", 43, 256, 3 * 4096 * 2048 * 17 // 32),
        ("qwen3", 48, 128, 3 * 2048 * 768 * 2),
        ("qwen3-fp8", 48, 128, 3 * (2048 * 768 + 16 * 6 * 4)),
        ("gpt-oss", 36, 128, 3 * (2880 * 2880 * 17 // 32 + 2880 * 2)),
        ("nemotron-nano", 23, 128, 2 * 2688 * 1856 * 2),
        ("nemotron-super", 40, 512, 2 * 1024 * 2688 * 2),
        ("gemma4", 30, 128, 3 * 2816 * 704 * 2),
        ("minimax-m3", 57, 128, 3 * 6144 * 3072 * 2),
        ("step3.5", 42, 288, 3 * 4096 * 1280 * 2),
        ("hunyuan", 32, 64, 3 * 4096 * 3072 * 2),
        ("longcat", 28, 512, 3 * 6144 * 2048 * 2),
        ("granite", 24, 32, 3 * 1024 * 512 * 2),
    ],
)
def test_expert_bytes_of_real_shapes(name, layers, experts, expert_bytes, folder):
    report = plan(folder(name))
    assert (report["moe_layers"], report["expert_bytes"]) == (layers, layers * experts * expert_bytes)
    assert report["fits"] and report["basis"] == "config"


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_config_gives_the_bytes_that_each_dialect_stores(dialect):
    format, _, quantization = DIALECTS[dialect]
    values = CONFIGS["qwen3"] | TINY | {"quantization_config": quantization}
    values["dtype"] = "float16" if dialect == "fp16" else "bfloat16"
    layer = WeightSizes.calculate(Architecture.parse(values)).routed[0]
    tensors = Checkpoint(dialect).tensors.items()
    stored = sum(tensor.nbytes for (*_, suffix), tensor in tensors if "input" not in suffix and "shape" not in suffix)
    assert (layer.format, layer.source_bytes) == (format, stored)


@pytest.mark.parametrize("dialect", ["bf16", "ct-int4", "fp8", "nvfp4"])
def test_planned_ram_is_what_the_dialect_packs(dialect, folder):
    model = folder("qwen3", **TINY, num_hidden_layers=1, quantization_config=DIALECTS[dialect][2])
    shard = Checkpoint(dialect).shard
    packed = sum(
        shard.quantization.of(f"{shard.name}.0.up_proj").packed_bytes(*shard.shape(each)) for each in shard.projections
    )
    assert plan(model)["ram"]["parts"]["experts"] == EXPERTS * packed


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_loading_takes_two_layers_more(engine, folder):
    parts = plan(folder("kimi-k2.5"), f"--vram 48G --engine {engine}")["ram"]["parts"]
    layer = 384 * 3 * 7168 * 2048 * 9 // 16
    assert (parts["experts"], parts["room to load"]) == (60 * layer, 2 * layer)


@pytest.mark.parametrize(("target", "format"), [("Linear", "int4"), ("linear ", "bf16")])
def test_a_quantization_that_misses_the_experts_is_pointed_out(target, format, folder):
    quantization = copy.deepcopy(DIALECTS["ct-int4"][2])
    for group in quantization["config_groups"].values():
        group["targets"] = [target]
    report = plan(folder("qwen3", quantization_config=quantization))
    assert (report["format"], "covers no routed expert" in str(report["notes"])) == (format, format == "bf16")


def test_modelopt_may_describe_each_layer_in_a_file_of_its_own(folder):
    layers = {f"backbone.layers.{index}.mixer.experts.0.up_proj": {"quant_algo": "NVFP4"} for index in range(3, 52)}
    quantization = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    (model := folder("nemotron-nano")).joinpath("hf_quant_config.json").write_text(
        json.dumps({"quantization": quantization})
    )
    assert plan(model)["expert_bytes"] == 128 * 2 * (2688 * 1856 * 2 + 22 * (2688 * 1856 * 9 // 16 + 4))


@pytest.mark.parametrize(
    ("name", "for_a_token", "windowed", "state"),
    [
        ("qwen3", 48 * 2 * 4 * 128, 0, 0),
        ("kimi-k2", 61 * 576, 0, 0),
        ("gpt-oss", 18 * 2 * 8 * 64, 18 * 2 * 8 * 64, 0),
        ("deepseek-v4-flash", 21 * (512 + 128) // 4 + 20 * 512 // 128, 43 * 512, 0),
        ("kimi-k3", 24 * 576, 0, 69 * (96 * 128 * 128 * 4 + 3 * 3 * 96 * 128 * 2)),
        ("nemotron-nano", 6 * 2 * 2 * 128, 0, 23 * (4096 * 128 * 4 + 3 * (4096 + 2 * 8 * 128) * 2)),
    ],
)
def test_the_cache_of_each_kind_of_layer(name, for_a_token, windowed, state):
    work = Workload(Architecture.parse(CONFIGS[name]), context=1, batch_tokens=1, requests=1)
    assert (work.cache_bytes(1, 0), work.cache_bytes(0, 1), work.state_bytes) == (2 * for_a_token, 2 * windowed, state)


def test_vllm_keeps_states_in_whole_pages_and_needs_a_block_for_each_request():
    model = Architecture.parse(CONFIGS["nemotron-nano"])
    page_tokens = 2176  # a layer's state, in whole blocks of 128 tokens
    block = 6 * page_tokens * 1024
    for requests, blocks in ((1, -(-8192 // page_tokens) + 4 * 3 + 1), (256, 257)):
        size = vllm_cache_bytes(Workload(model, context=8192, batch_tokens=2048, requests=requests))
        assert blocks * block <= size <= 1.15 * blocks * block


def test_vllm_keeps_deepseek_v4s_tokens_uncompressed_while_they_are_in_flight():
    work = Workload(Architecture.parse(CONFIGS["deepseek-v4-flash"]), context=32768, batch_tokens=16384, requests=16)
    assert 12.55 * GIB <= vllm_cache_bytes(work) <= 1.05 * 12.55 * GIB  # which is what vLLM asks for


def test_ranks_divide_heads_but_not_a_latent_cache(folder):
    def cache(name, ranks):
        return plan(folder(name), f"--vram 80G --tp {ranks}")["vram"]["parts"]["KV cache"]

    assert cache("qwen3", 1) == 4 * cache("qwen3", 4) == 4 * cache("qwen3", 8)
    assert cache("kimi-k2", 1) == cache("kimi-k2", 4)


def test_headers_win_over_the_config_and_leave_out_further_layers(folder):
    model = folder("qwen3", num_hidden_layers=1)
    sizes = {
        "model.layers.0.mlp.experts.0.up_proj.weight": 1000,
        "model.layers.0.mlp.shared_experts.up_proj.weight": 200,
        "model.embed_tokens.weight": 30,
        "model.layers.1.mlp.experts.0.up_proj.weight": 4,
        "mtp.layers.0.mlp.experts.0.up_proj.weight": 5,
    }
    save_file({name: torch.zeros(size, dtype=torch.uint8) for name, size in sizes.items()}, model / "model.safetensors")
    report = plan(model)
    assert (report["basis"], report["expert_bytes"], report["ram"]["parts"]["dense weights"]) == ("headers", 1000, 230)

    (model / "model.safetensors").write_text("version of a pointer to a large file")
    assert plan(model)["basis"] == "config" and "headers cannot be read" in plan(model)["notes"][0]
    (model / "model.safetensors.index.json").write_text('{"weight_map": {"a": "yet-to-come.safetensors"}}')
    assert plan(model)["expert_bytes"] == 128 * 3 * 2048 * 768 * 2


@pytest.mark.parametrize(
    ("machine_flags", "flags"),
    [
        ("--vram 80G --ram 8G", "--moe-placement gpu --max"),
        ("--vram 24G --ram 64G", "--moe-placement hybrid --max"),
        ("--vram 24G --ram 48G", "--moe-placement hybrid --moe-adapt off"),
        ("--ram 40G --quantize int4", "--moe-placement cpu --moe-quantize int4"),
    ],
)
def test_the_placement_suits_the_machine(machine_flags, flags, folder):
    report = plan(folder("qwen3"), machine_flags)
    assert report["fits"] and flags in report["command"]
    ram, vram = (report[name]["parts"].get("experts", 0) for name in ("ram", "vram"))
    assert ram + vram * (not report["adapt"]) == report["expert_bytes"] * (9 / 32 if "int4" in flags else 1)
    if report["placement"] == "hybrid":
        assert 0 <= report["vram"]["available"] - report["vram"]["needed"] < report["expert_bytes"] / 48 / 128


def test_the_prefill_chunk_is_large_unless_vram_is_short(folder):
    roomy, tight = (plan(folder("kimi-k2.5"), f"--vram {size} --engine sglang") for size in ("96G", "29G"))
    assert f"--chunked-prefill-size {roomy['prefill_chunk']}" in roomy["command"]
    assert tight["fits"] and tight["prefill_chunk"] < 8192 <= roomy["prefill_chunk"]


def test_what_does_not_fit_says_by_how_much_and_each_remedy_works(folder):
    model, small = folder("qwen3"), "--vram 12G --ram 32G"
    report = plan(model, small)
    assert not report["fits"] and report["ram"]["short"] == report["ram"]["needed"] - 32 * GIB > 0
    assert f"lacks {report['ram']['short'] / GIB:.2f} GiB of RAM" in invoke(model, small).stdout
    store, quantize, ram, vram, *others = report["remedies"]
    assert store.endswith("with 54.00 GiB free: --store DIR") and plan(model, f"{small} --store {model}")["fits"]
    for flag, remedy in (("--ram", ram), ("--vram", vram)):
        size = int(remedy.split()[0])
        assert [plan(model, f"{small} {flag} {each}G")["fits"] for each in (size - 1, size)] == [False, True]
    assert all(plan(model, f"{small} {remedy.split(': ')[1]}")["fits"] for remedy in (quantize, *others))
    context = int(re.search(r"'a shorter context: --context (\d+)", str(plan(model, "--vram 7G")["remedies"]))[1])
    assert [plan(model, f"--vram 7G --context {each}")["fits"] for each in (context, 2 * context)] == [True, False]
    assert "of RAM together with" in plan(folder("kimi-k3"), small)["remedies"][0]


@pytest.mark.parametrize("vram", ["0", "24G"])
def test_a_store_gives_experts_the_ram_that_is_left_and_the_drive_sets_the_speed(vram, folder, tmp_path):
    model, flags = folder("deepseek-v4-flash"), f"--vram {vram} --store {tmp_path}/new"
    roomy, tight = plan(model, flags), plan(model, f"{flags} --ram 64G")
    held = tight["ram"]["parts"]["experts"]
    assert tight["fits"] and tight["ram"]["needed"] == 64 * GIB and tight["disk"]["needed"] == tight["expert_bytes"]
    assert f"--moe-store {tmp_path}/new --moe-ram {-(-held >> 20)}MiB" in tight["command"]
    assert "--moe-store" in roomy["command"] and "--moe-ram" not in roomy["command"]
    absent = tight["expert_bytes"] - held - tight["vram"]["parts"].get("experts", 0)
    fast, slow = (1 / report["decode_estimate"]["tokens_per_s"] for report in (roomy, tight))
    assert slow - fast == pytest.approx(6 / 256 * absent / 5e9, rel=0.01)
    assert "5.0 GB/s measured on that drive" in invoke(model, f"{flags} --ram 64G").stdout
    assert not (tmp_path / "new").exists()


def test_a_store_on_a_tmpfs_takes_ram(folder, tmp_path, monkeypatch):
    model = folder("qwen3")
    flags = f"--vram 24G --store {tmp_path} --ram"
    assert plan(model, f"{flags} 32G")["fits"]
    monkeypatch.setattr(command.drive, "is_in_ram", lambda _: True)
    report = plan(model, f"{flags} 32G")
    assert not report["fits"] and report["ram"]["parts"]["store on a tmpfs"] == report["expert_bytes"]
    assert "is on a tmpfs" in report["notes"][0] and any("a drive" in remedy for remedy in report["remedies"])
    assert plan(model, f"{flags} 80G")["ram"]["needed"] == 80 * GIB


def test_a_store_needs_room_on_its_drive(folder, tmp_path):
    report = plan(folder("kimi-k2.5"), f"--vram 48G --ram 128G --store {tmp_path}")
    assert not report["fits"] and report["disk"]["short"] == report["expert_bytes"] - 200 * GIB
    assert report["remedies"][0].startswith("a drive with room")


@pytest.mark.parametrize(
    ("engine", "dense", "cache"),
    [
        ("vllm", "--quantization-config.linear fp8_per_block", "--kv-cache-dtype fp8 "),
        ("sglang", '"linear_fp8_config":{', "--kv-cache-dtype fp8_e4m3"),
    ],
)
def test_dense_weights_and_a_cache_in_fp8(engine, dense, cache, folder):
    model, machine = folder("kimi-k2.5"), f"--vram 24G --engine {engine}"
    usual, smaller = plan(model, machine), plan(model, f"{machine} --dense fp8 --kv-cache fp8")
    before, after = (report["vram"]["parts"] for report in (usual, smaller))
    attention = 7168 * (1536 + 576 + 8192) + 1536 * 12288 + 512 * 16384
    assert before["dense weights"] - after["dense weights"] == 61 * attention + 3 * 7168 * (18432 + 60 * 2048)
    assert before["KV cache"] == 2 * after["KV cache"]
    assert dense in smaller["command"] and cache in smaller["command"] and "fp8" not in usual["command"]
    remedy = next(each for each in usual["remedies"] if "--dense" in each)
    assert not usual["fits"] and plan(model, f"{machine} {remedy.split(': ')[1]}")["fits"]


@pytest.mark.parametrize(
    ("engine", "flag"),
    [("vllm", "--quantization online --quantization-config.linear"), ("sglang", "linear_fp8_config")],
)
def test_dense_weights_of_a_16_bit_checkpoint_in_fp8(engine, flag, folder):
    assert flag in plan(folder("qwen3"), f"--vram 24G --engine {engine} --dense fp8")["command"]


def test_pinning_takes_vram_and_a_vision_tower_is_counted(folder):
    tower = {"vt_num_hidden_layers": 27, "vt_hidden_size": 1152, "vt_intermediate_size": 4304}
    blind, seeing = (plan(folder("kimi-k2.5", **more), "--vram 48G") for more in ({}, {"vision_config": tower}))
    assert blind["vram"]["parts"]["page tables of pinned RAM"] == -(-blind["expert_bytes"] * 3 // 1024)
    assert seeing["vram"]["parts"]["dense weights"] == blind["vram"]["parts"]["dense weights"]
    matrices = 27 * 1152 * (4 * 1152 + 2 * 4304) + 4608 * (4608 + 7168)
    assert seeing["vram"]["parts"]["vision tower"] == pytest.approx(2 * matrices, rel=0.02)


def test_sglang_gets_mamba_states_for_every_request(folder):
    report = plan(folder("nemotron-nano"), "--vram 24G --engine sglang --requests 16")
    assert "--max-mamba-cache-size 80" in report["command"]
    assert "--max-mamba" not in plan(folder("qwen3"), "--vram 24G --engine sglang")["command"]


def test_a_small_card_gets_fewer_requests_where_each_has_mamba_states(folder):
    report = plan(folder("nemotron-nano"), "--vram 9G --engine sglang")
    requests, states = re.search(r"requests (\d+) --max-mamba-cache-size (\d+)", report["command"]).groups()
    assert report["fits"] and 1 <= int(requests) < 16 and int(states) == 5 * int(requests)


def test_a_shell_reads_the_command_as_it_was_meant(tmp_path):
    model = write_config(tmp_path / "Ann's $models [new]; *", "kimi-k2.5")
    line = invoke(model, "--context 8k").stdout.splitlines()[-1]
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {line}"], text=True).splitlines()
    assert words[:3] == ["vllm", "serve", str(model)] and words[-1] == "--trust-remote-code"
    assert words[words.index("--max-model-len") + 1] == "8192"


def test_the_speed_is_an_estimate_from_the_bytes_that_a_token_reads(folder, monkeypatch):
    model = folder("granite")
    parts = (report := plan(model))["ram"]["parts"]
    assert report["decode_estimate"]["tokens_per_s"] == pytest.approx(
        1e11 / (parts["experts"] / 4 + parts["dense weights"])
    )
    assert "an estimate: up to" in invoke(model, "--quantize int4").stdout

    def no_compiler(*_):
        raise BuildError("there is no compiler.")

    monkeypatch.setattr(command, "decode_gb_per_s", no_compiler)
    assert plan(model)["notes"] == ["There is no estimate of speed: there is no compiler."]


def test_a_large_models_prefill_is_bound_by_the_link_and_a_resident_ones_by_the_gpu(folder):
    report = plan(folder("kimi-k2.5"), "--vram 48G --ram 768G")
    absent = report["ram"]["parts"]["experts"] - report["vram"]["parts"]["experts"]
    by_the_link = report["prefill_chunk"] / (absent / 25e9)
    assert 0.8 * by_the_link < report["prefill_estimate"]["tokens_per_s"] < by_the_link
    model = folder("granite")
    # Granite 3.1 1B-A400M multiplies a token by 430 million weights.
    assert plan(model, "--vram 24G")["prefill_estimate"]["tokens_per_s"] == pytest.approx(100e12 / 860e6, rel=0.02)
    assert "Prefill speed, an estimate" in invoke(model, "--vram 24G").stdout
    assert plan(model, "--vram 0")["prefill_estimate"] is None


def test_sizes_and_configs_as_people_write_them(folder):
    model = folder("granite")
    expected, text = plan(model, "--vram 24GiB --context 8192"), (model / "config.json").read_text()
    for size in ("24G", "'24 GB'", "24gib", "24576M"):
        assert plan(model, f"--vram {size} --context 8,192") == expected
    nested = json.dumps({"hidden_size": 7, "text_config": CONFIGS["granite"]})
    for data in (text.replace("\n", "\r\n").encode("utf-8-sig"), text.encode("utf-16"), nested.encode()):
        (model / "config.json").write_bytes(data)
        assert plan(model / "config.json", "--vram 24G --context 8K") == expected


def test_a_gguf_file_alone_and_with_its_model(folder, tmp_path):
    bank = (np.zeros((EXPERTS, 256, 144), np.uint8), "Q4_K")
    tensors = {f"blk.{layer}.ffn_{name}_exps.weight": bank for layer in range(2) for name in ("gate", "up", "down")}
    tensors["token_embd.weight"] = np.zeros((10, 256), np.float32)
    tensors |= {f"blk.{layer}.attn_output.weight": np.zeros((1, 256), np.float32) for layer in range(2)}
    sizes = {"attention.head_count": 32, "attention.head_count_kv": 4, "attention.key_length": 128}
    file = write_gguf(tmp_path / "my model.gguf", tensors, sizes=sizes | {"expert_used_count": 2}, split_max_tensors=4)
    model = folder("qwen3", **TINY | {"moe_intermediate_size": 256}, num_hidden_layers=2)
    alone, both = plan(file), plan(model, f"--gguf '{file}'")
    for report, name in ((alone, "HF_MODEL"), (both, str(model))):
        assert (report["expert_bytes"], report["format"]) == (6 * bank[0].nbytes, "q4_k")
        assert f"serve {name} " in report["command"] and f"--moe-gguf '{file}'" in report["command"]
    assert alone["ram"]["parts"]["dense weights"] == 2 * 12 * 256 and "in place of HF_MODEL" in alone["notes"][0]
    assert alone["ram"]["parts"]["KV cache"] == both["ram"]["parts"]["KV cache"]
    assert "it has 2 layers, and the model 24" in invoke(folder("granite"), f"--gguf '{file}'").stderr
    assert "down projections have 1 blocks" in invoke(model, f"--gguf '{file}' --vram 24G --tp 2").stderr


@pytest.mark.parametrize(("dialect", "is_offered"), [("gptq", True), ("auto-round-awq", True), ("awq", False)])
def test_a_gguf_file_is_no_remedy_for_a_checkpoint_that_awq_has_rescaled(folder, dialect, is_offered):
    report = plan(folder("qwen3", quantization_config=DIALECTS[dialect][2]), "--vram 0 --ram 14GiB --context 1k")
    assert not report["fits"] and any("--gguf FILE" in remedy for remedy in report["remedies"]) == is_offered


def test_recoding_is_counted_for_the_tensors_that_have_it(tmp_path):
    kinds = {"gate": (66, "IQ2_XXS"), "up": (50, "IQ1_S"), "down": (144, "Q4_K")}
    tensors = {
        f"blk.0.ffn_{name}_exps.weight": (np.zeros((EXPERTS, 256, size), np.uint8), kind)
        for name, (size, kind) in kinds.items()
    }
    tensors |= {name: np.zeros((10, 256), np.float32) for name in ("token_embd.weight", "blk.0.attn_output.weight")}
    sizes = {"attention.head_count": 32, "attention.key_length": 128, "expert_used_count": 2}
    file = write_gguf(tmp_path / "model.gguf", tensors, layers=1, sizes=sizes)
    usual, recoded = plan(file), plan(file, "--recode")
    assert [
        sum(each["ram"]["parts"][part] for part in each["ram"]["parts"] if "experts" in part)
        for each in (usual, recoded)
    ] == [EXPERTS * 256 * size for size in (260, 317)]
    assert "--moe-recode on" in recoded["command"] and "--moe-recode" not in usual["command"]


@pytest.mark.parametrize(
    ("changes", "flags", "message"),
    [
        ({}, "--recode", "--recode is for GGUF's iq1 to iq3 formats"),
        ({}, "--vram 24", "--vram '24': expected a size with its unit"),
        ({}, "--ram lots", "--ram 'lots': expected a size"),
        ({}, "--context 0", "--context '0': expected a number of tokens"),
        ({}, "--context 1m", "the model takes 40960. Lower it"),
        ({}, "--engine ollama", "--engine: expected vllm or sglang"),
        ({}, "--tp 3", "--tp 3 does not divide the model's 32 attention heads"),
        ({}, "--tp 4", "768 rows, in blocks of 128. Use 1 or 2"),
        ({}, "--quantize int4", "these are fp8. Drop it"),
        ({}, "--dense int2", "--dense: expected int8, int6, int4 or fp8"),
        ({}, "--kv-cache fp8", "are for an engine on a GPU"),
        ({}, "--vram 24G --dense fp8", "these have fp8. Drop it"),
        ({"quantization_config": GPTQ}, "--vram 24G --dense fp8 --engine sglang", "only in a 16-bit checkpoint, or"),
        ({"quantization_config": GPTQ | {"desc_act": True}}, "", "activation-ordered GPTQ"),
        ({"quantization_config": GPTQ | {"dynamic": {"+:.*experts.*": {"desc_act": True}}}}, "", "activation-ordered"),
        ({"quantization_config": GPTQ | {"group_size": 8}}, "", "in groups of 8 have no format"),
        ({"num_experts": None}, "", "is a dense model"),
        ({"hidden_act": "xielu"}, "", "their activation, xielu, has no kernel"),
        ({"architectures": ["NewMoe"], "model_type": "new"}, "", "neither vLLM 0.36.0 nor transformers has NewMoe"),
        ({"architectures": ["AfmoeForCausalLM"]}, "--engine sglang", "cannot take over. Try --engine vllm"),
        ({"architectures": ["NewMoe"], "swiglu_limit": 7}, "", "would then take its activation for plain silu"),
        ({"quantization_config": {"quant_method": "mxfp4"}}, "--engine sglang", "only for gpt-oss. Try --engine vllm"),
        ({"architectures": ["BailingMoeForCausalLM"], "routed_scaling_factor": 2}, "--engine sglang", "on a CPU, it"),
        ({}, "--draft", "has no layers that predict further tokens"),
        ({"hidden_size": 10**400}, "", "hidden_size is unusable"),
        ({"rope_scaling": {"factor": float("inf")}}, "", "rope_scaling is unusable"),
        ({"num_hidden_layers": 0, "hybrid_override_pattern": "ME" * 10**5}, "", "it lists 200000 layers"),
        ({"hidden_size": None}, "", "hidden_size is missing"),
        ({"num_experts_per_tok": None}, "", "num_experts_per_tok is missing"),
        ({"num_experts": "many"}, "", "num_experts is unusable"),
        ({"layer_types": ["full_attention"]}, "", "the types of only 1 are given"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "", "bitsandbytes, is none of those"),
        ({"quantization_config": {"quant_method": "awq"}}, "", "quantization_config is incomplete"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": "x"}}, "", "or malformed"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": ["x", 1]}}, "", "or malformed"),
    ],
)
def test_a_bad_option_or_config_is_named(changes, flags, message, folder):
    result = invoke(folder("qwen3-fp8", **changes), f"{flags} --json")
    assert result.exit_code == 2 and message in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", "<html>", "config.json is not JSON"),
        ("config.json", '{"n_embd": 768}', "is a dense model"),
        ("config.json", "[]", "holds no JSON object"),
        ("model.safetensors", "", "neither a config.json nor a .gguf file"),
        ("model.gguf", "text", "model.gguf is not a GGUF file"),
        ("model.gguf", None, "model.gguf does not exist"),
        (".", None, "Give the folder that holds config.json"),
        ("./no/such/folder", None, "does not exist. Give a folder"),
        ("made-up/model", None, "HF_HUB_OFFLINE is set"),
    ],
)
def test_a_model_that_cannot_be_read(name, text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if text is not None:
        (tmp_path / name).write_text(text)
    result = invoke(name)
    assert result.exit_code == 2 and message in result.stderr
