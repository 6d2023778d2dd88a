"""Where a plan's sizes come from, and where each kind of weight is counted."""

import json
import struct

import pytest
import torch
import transformers
from safetensors.torch import save_file

from moe_plugin.engines.workload import Workload
from moe_plugin.model.architecture import Architecture
from support.models.published_configs import CONFIGS, FP8
from support.planning import invoke, plan

NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
TINY = {"hidden_size": 64, "vocab_size": 96, "num_hidden_layers": 2, "moe_intermediate_size": 32, "num_experts": 4}


def dense(report):
    return report["ram"]["parts"]["dense weights"]


@pytest.mark.parametrize(
    ("name", "billions"),  # of parameters in the language model, to the digits that are usually quoted
    [
        ("qwen3", 30.5),
        ("qwen3.5", 34.7),
        ("gemma4", 25.2),
        ("kimi-linear", 49.1),
        ("minimax-m2", 228.7),
        ("step3.5", 197.0),
        ("hunyuan", 80.9),
        ("longcat", 560.7),
        ("glm5.2", 743.4),
    ],
)
def test_every_weight_of_a_family_is_counted(name, billions, folder):
    report = plan(folder(name))
    assert round((report["expert_bytes"] + dense(report)) / 2e9, 1) == billions and not report["guessed"]


@pytest.mark.parametrize(
    ("name", "token_bytes", "windowed_bytes", "state_bytes"),
    [
        ("qwen3.5", 10 * 2 * 2 * 256 * 2, 0, 30 * (32 * 128 * 128 * 4 + 3 * 64 * 128 * 2)),
        ("qwen3.8", 12 * (2 * 2 * 256 + 128 // 4) * 2, 0, 36 * (48 * 128 * 128 * 4 + 3 * 80 * 128 * 2)),
        ("glm5.2", 78 * 576 * 2 + 21 * 132, 0, 0),
        ("minimax-m2", 62 * 2 * 8 * 128 * 2, 0, 0),
        ("minimax-m3", (60 * 2 * 4 + 57) * 128 * 2, 0, 0),
        ("gemma4", 5 * 2 * 2 * 512 * 2, 25 * 2 * 8 * 256 * 2, 0),
        ("step3.5", 12 * 2 * 8 * 128 * 2, 33 * 2 * 8 * 128 * 2, 0),
        ("kimi-linear", 7 * 576 * 2, 0, 20 * (32 * 128 * 128 * 4 + 3 * 3 * 32 * 128 * 2)),
        ("hunyuan", 32 * 2 * 8 * 128 * 2, 0, 0),
        ("longcat", 56 * 576 * 2, 0, 0),
    ],
)
def test_a_cache_is_the_same_from_the_file_and_from_what_transformers_makes_of_it(
    name, token_bytes, windowed_bytes, state_bytes
):
    """A plan reads the first, and `auto` the second."""
    written = CONFIGS[name]
    rewritten = transformers.AutoConfig.for_model(**json.loads(json.dumps(written))).to_dict()
    for values in (written, rewritten):
        work = Workload(Architecture.parse(values), context=1, batch_tokens=1, requests=1)
        assert (work.cache_bytes(1, 0), work.cache_bytes(0, 1)) == (token_bytes, windowed_bytes)
        assert work.state_bytes == state_bytes


@pytest.mark.parametrize(("engine", "item_bytes"), [("vllm", 2), ("sglang", 4)])
def test_each_size_of_head_has_a_rotary_table(engine, item_bytes, folder):
    parts = plan(folder("gemma4", max_position_embeddings=262144), f"--vram 24G --engine {engine}")["vram"]["parts"]
    assert parts["rotary tables"] == 262144 * (256 + 512) * item_bytes


def test_exclusions_name_real_modules(folder):
    blocks = ["*.linear_attn*", "*.self_attn*", "*.mlp.shared_expert*"]
    whole, without, within = (
        dense(plan(folder("qwen3.5", quantization_config=each)))
        for each in (None, NVFP4 | {"ignore": blocks}, NVFP4 | {"ignore": blocks[1:]})
    )
    linear_attention = 30 * 2048 * (8192 + 4096 + 2 * 32 + 4096)
    assert whole == without and whole - within == pytest.approx(linear_attention * (2 - 9 / 16), rel=1e-5)

    report = plan(folder("gemma4", quantization_config=NVFP4 | {"ignore": ["model.language_model.layers.*.mlp*"]}))
    assert report["format"] == "nvfp4"
    report = plan(folder("step3.5", quantization_config=NVFP4 | {"ignore": ["model.layers.3.moe.down_proj"]}))
    assert report["expert_bytes"] == 288 * (125 * (4096 * 1280 * 9 // 16 + 4) + 4096 * 1280 * 2)


def test_the_output_layer_is_quantized_only_where_it_is_named(folder):
    def mixed(*modules):
        layers = {name: {"quant_algo": "FP8"} for name in modules}
        rules = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        return dense(plan(folder("qwen3", quantization_config=rules)))

    assert mixed() - mixed("lm_head") == 151936 * 2048 - 4
    assert dense(plan(folder("qwen3-fp8"))) > 2 * 2 * 151936 * 2048 + 48 * 2048 * 9216


def test_dense_weights_in_a_format_that_only_the_engine_knows_are_a_guess(folder):
    layers = {"model.layers.0.self_attn.q_proj": {"quant_algo": "NEW"}, "experts": {"quant_algo": "FP8"}}
    rules = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    report = plan(folder("qwen3", quantization_config=rules))
    assert (report["format"], report["guessed"]) == ("fp8", ["dense weights"])


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_tables_of_n_grams_stay_in_ram_and_a_tower_goes_to_the_gpu(engine, folder):
    report = plan(folder("qwen3.8"), f"--vram 24G --engine {engine}")
    assert report["ram"]["parts"]["n-gram tables"] == pytest.approx(16 * 20e6 * 160 * 2, rel=1e-4)
    assert report["fits"] and "n-gram tables" not in report["vram"]["parts"]
    assert 0.8e9 < report["vram"]["parts"]["vision tower"] < 1e9
    assert not plan(folder("qwen3.8"), f"--vram 24G --ram 256G --engine {engine}")["fits"]

    tables = {"model_type": "deepseek_v41", "engram_num_embeddings": [10**8] * 2, "engram_head_dim": 256}
    report = plan(folder("deepseek-v4-flash", **tables), f"--vram 80G --engine {engine}")
    assert report["ram"]["parts"]["n-gram tables"] == 2 * 10**8 * (256 + 8) and "n-gram tables" in report["guessed"]
    assert ("""--engram-config '{"placement":"cpu"}'""" in report["command"]) == (engine == "sglang")


def test_a_guess_says_so_and_is_near(folder):
    for name in ("qwen3", "kimi-k2", "nemotron-super", "kimi-linear", "glm5.2"):
        built = plan(
            folder(name, architectures=None, model_type=CONFIGS[name]["model_type"].replace("kimi_k2", "deepseek_v3"))
        )
        guessed = plan(model := folder(name, model_type="new"))
        assert (built["guessed"], guessed["guessed"]) == ([], ["dense weights"])
        assert dense(guessed) == pytest.approx(dense(built), rel=0.03)
    assert "dense weights, a guess" in invoke(model).stdout and "A guess: dense weights" in guessed["notes"][0]


def test_a_class_that_builds_other_experts_than_the_configs_is_not_believed(folder):
    assert plan(folder("kimi-linear", routed_expert_hidden_size=1024))["guessed"] == ["dense weights"]
    assert "experts" in plan(folder("minimax-m2", moe_intermediate_size=1024))["guessed"]


def test_an_infinity_as_transformers_saves_it(folder):
    assert not plan(folder("nemotron-nano", time_step_limit=[0.0, {"__float__": "Infinity"}]))["guessed"]


def test_a_models_own_code_never_runs(folder, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}, "architectures": ["Own"]}
    for changes, guessed in (({"model_type": "own"}, True), ({"_attn_implementation": "someone/kernel"}, False)):
        model = folder("qwen3", **code, **changes)
        (model / "own.py").write_text(f"open({str(model / 'ran')!r}, 'w')")
        report = plan(model)
        assert bool(report["guessed"]) == guessed and not (model / "ran").exists()
        assert "will try its Transformers back end" in str(report["notes"])


def test_an_absurd_tower_is_not_built(folder):
    assert "vision tower" in plan(folder("qwen3.5", vision_config={"depth": 10**9, "hidden_size": 8}))["guessed"]


@pytest.mark.parametrize("kind", ["qwen3_moe", "granitemoe", "mixtral", "gemma4_text"])
def test_headers_and_config_agree_on_a_checkpoint_that_transformers_saves(kind, tmp_path):
    sizes = {"num_local_experts": 4, "intermediate_size": 32, "num_experts_per_tok": 2, "num_attention_heads": 8}
    sizes |= {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
    config = transformers.AutoConfig.for_model(kind, **TINY, **sizes, num_key_value_heads=8)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    read = plan(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    built = plan(tmp_path)
    assert (read["basis"], built["basis"], built["guessed"]) == ("headers", "config", [])
    assert read["expert_bytes"] == built["expert_bytes"] == 2 * 4 * 3 * 64 * 32 * 2
    assert dense(read) == pytest.approx(dense(built), abs=8)  # a checkpoint also has Gemma's few constants


def test_headers_place_each_tensor(folder):
    model = folder("qwen3", num_hidden_layers=1, num_nextn_predict_layers=1, ple_layer_ids=[1])
    sizes = {
        "model.embed_tokens.weight": 1,
        "model.layers.0.moe.up_proj.weight": 3000,
        "model.layers.0.ple.ple_embedding.ngram_embedding.shard_0.weight": 20,
        "vision_tower.encoder.layers.7.mlp.experts.0.weight": 400,
        "mtp.layers.0.mlp.experts.0.up_proj.weight": 50000,
    }
    save_file({name: torch.zeros(size, dtype=torch.uint8) for name, size in sizes.items()}, model / "model.safetensors")
    parts = plan(model)["ram"]["parts"]
    assert [parts[name] for name in ("dense weights", "experts", "n-gram tables", "vision tower")] == [1, 3000, 20, 400]
    assert plan(model, "--draft")["ram"]["parts"]["experts"] == 3000 + int(50000 * 4.5 / 16)  # rounded to int4

    save_file({name: torch.zeros(1) for name in list(sizes)[:2]}, model / "model.safetensors")
    assert "lacks the layers that predict further tokens" in invoke(model, "--draft").stderr


@pytest.mark.parametrize(
    ("file", "header", "note"),
    [
        ("adapter_model", {"model.layers.0.q_proj.lora_A.weight": [0, 2]}, None),
        ("model", {"model.embed_tokens.weight": [0, 2]}, "only a part of the model"),
        ("model", {"a": ["a", "b"]}, "headers cannot be read"),
        ("model", {"a": [9, 2]}, "offsets of a are impossible"),
        ("model", [1], "headers cannot be read"),
    ],
)
def test_files_that_are_no_whole_checkpoint_leave_it_to_the_config(file, header, note, folder):
    expected = dense(plan(model := folder("qwen3")))
    if isinstance(header, dict):
        header = {name: {"dtype": "BF16", "shape": [1], "data_offsets": each} for name, each in header.items()}
    text = json.dumps(header).encode()
    (model / f"{file}.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + bytes(2))
    report = plan(model)
    assert dense(report) == expected and (note in report["notes"][0] if note else not report["notes"])


@pytest.mark.parametrize(("engine", "flag"), [("vllm", '"method":"mtp"'), ("sglang", "--speculative-algorithm EAGLE")])
def test_a_draft_adds_its_experts_as_they_are_stored(engine, flag, folder, tmp_path):
    model = folder("glm5.2", quantization_config=FP8 | {"modules_to_not_convert": ["model.layers.78*"]})
    usual, drafting = (plan(model, f"--vram 80G --engine {engine} {more}") for more in ("", "--draft"))
    layer = 256 * 3 * 6144 * 2048 * 2
    assert drafting["ram"]["parts"]["experts"] - usual["ram"]["parts"]["experts"] == layer
    assert drafting["vram"]["parts"]["KV cache"] > usual["vram"]["parts"]["KV cache"]
    assert "draft model" in drafting["vram"]["parts"].keys() - usual["vram"]["parts"]
    assert flag in drafting["command"] and drafting["expert_bytes"] == usual["expert_bytes"]
    stored = plan(model, f"--vram 80G --engine {engine} --draft --store {tmp_path}")
    assert (stored["ram"]["parts"]["draft model"], stored["disk"]["needed"]) == (
        layer,
        usual["ram"]["parts"]["experts"],
    )


def test_drafts_that_have_no_experts_or_no_code(folder):
    assert plan(folder("step3.5"), "--draft")["ram"]["parts"]["experts"] == plan(folder("step3.5"))["expert_bytes"]
    assert "vLLM cannot run the draft layers" in invoke(folder("minimax-m2"), "--draft").stderr
