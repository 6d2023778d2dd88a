"""What a plan makes of its workload: requests, images, a draft, dense weights, and an agent's needs."""

import json
import re

import pytest

from moe_plugin.cli import plan as command
from moe_plugin.engines import ENGINES, parsers
from moe_plugin.model.architecture import Architecture
from moe_plugin.model.model import read_model
from moe_plugin.planning import speed
from moe_plugin.planning.choice import make_plan
from moe_plugin.planning.request import Request
from moe_plugin.serving.frontend import sizing
from support.models.published_configs import CONFIGS
from support.planning import GIB, invoke, plan

QWEN = {"architectures": ["Qwen3_5MoeForConditionalGeneration"]}
ONE_USER = "--vram 16G --requests 1 --text-only"


def vram(report):
    return report["vram"]["parts"]


@pytest.mark.parametrize("engine", ENGINES)
def test_less_demand_never_gives_a_slower_turn(engine, folder):
    model = read_model(str(folder("qwen3.5", **QWEN)))

    def seconds(context=32768, **changes):
        made = make_plan(Request(model, ENGINES[engine], 256 * GIB, (16 * GIB,), context, quantize="int4", **changes))
        assert made.fits
        return speed.turn_seconds(made)

    for times in (
        [seconds(context) for context in (16384, 32768, 131072, 262144)],
        [seconds(requests=count) for count in (1, 2, 8, 16)],
        [seconds(takes_images=False), seconds()],
        [seconds(dense="int4"), seconds(dense="int6"), seconds(dense="int8"), seconds()],
    ):
        assert times == sorted(set(times))
    assert seconds() == min(seconds(chunk=chunk) for chunk in (2048, 4096, 8192, 16384)) < seconds(chunk=16384)


@pytest.mark.parametrize(("engine", "states"), [("vllm", 2), ("sglang", 5)])
def test_states_follow_the_requests_and_by_default_take_little(engine, states, folder):
    model = folder("qwen3.5", **QWEN)
    one, usual, eight = (
        plan(model, f"--vram 16G --engine {engine} {more}") for more in ("--requests 1", "", "--requests 8")
    )

    def pool(report):
        return vram(report)["KV cache"] + vram(report).get("states of further requests", 0)

    state = 30 * (4 * 32 * 128 * 128 + 2 * 3 * 8192)
    assert 7 * states * state <= pool(eight) - pool(one) <= 1.3 * 7 * states * state
    assert 1 < usual["requests"] < 8 and pool(usual) - pool(one) <= 16 * GIB / 32
    assert re.search("--max-(num-seqs|running-requests) 8 ", eight["command"])


@pytest.mark.parametrize(
    ("engine", "flag"), [("vllm", "--language-model-only"), ("sglang", '"language_model_only":true')]
)
def test_text_only_keeps_nothing_for_images(engine, flag, folder):
    model = folder("qwen3.5", **QWEN)
    seeing, blind = (plan(model, f"--vram 16G --engine {engine} {more}") for more in ("", "--text-only"))
    assert "vision tower" in vram(seeing).keys() - vram(blind).keys()
    assert vram(blind)["activations"] < 1.5 * GIB <= vram(seeing)["activations"]
    assert flag in blind["command"] and flag not in seeing["command"]
    assert flag not in plan(folder("qwen3"), f"--vram 16G --engine {engine} --text-only")["command"]


@pytest.mark.parametrize(("format", "bits"), [("int8", 8.5), ("int6", 6.5), ("int4", 4.5)])
def test_dense_weights_are_packed_but_for_those_that_an_engine_reads_itself(format, bits, folder):
    model = folder("kimi-k2.5", tie_word_embeddings=False)
    usual, packed = plan(model, "--vram 0"), plan(model, f"--vram 0 --dense {format}")
    attention = 7168 * (1536 + 576 + 8192) + 1536 * 12288  # without kv_b_proj
    weights = 61 * attention + 3 * 7168 * (18432 + 60 * 2048) + 163840 * 7168
    saved = usual["ram"]["parts"]["dense weights"] - packed["ram"]["parts"]["dense weights"]
    assert saved == weights * (16 - bits) / 8 and f"--moe-dense {format} " in packed["command"]


def test_dense_weights_that_the_checkpoint_has_quantized_stay(folder):
    model = folder("qwen3-fp8")
    before, after = (vram(plan(model, f"--vram 24G {more}"))["dense weights"] for more in ("", "--dense int4"))
    assert before - after == 151936 * 2048 * (16 + 16 - 4.5) / 8  # the embedding, and part of the head


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("draft", ["", "--draft"])
def test_the_embedding_is_in_ram(engine, draft, folder):
    report = plan(folder("qwen3.5", **QWEN), f"{ONE_USER} --engine {engine} --quantize int4 --dense int4 {draft}")
    table = 2 * 248320 * 2048
    assert report["ram"]["parts"]["embedding"] == table
    assert vram(report)["dense weights"] < 2 * table
    assert report["gpu_experts"] >= 0.55 * 256


@pytest.mark.parametrize("engine", ENGINES)
def test_a_draft_is_charged_what_it_adds_and_gets_the_tokens_that_pay(engine, folder):
    model = folder("qwen3.5", **QWEN)
    flags = f"{ONE_USER} --engine {engine} --quantize int4"
    plain, drafting = plan(model, flags), plan(model, f"{flags} --draft")
    assert 0.05 * GIB < vram(drafting)["draft model"] < 0.08 * GIB
    assert vram(drafting)["experts"] > 0.85 * vram(plain)["experts"]
    assert "With --draft" in plain["notes"][0] and f"A draft of {drafting['draft_tokens']} " in drafting["notes"][0]
    assert re.search(rf'(speculative_tokens":|num-steps ){drafting["draft_tokens"]}\b', drafting["command"])
    on_the_cpu = plan(folder("glm5.2"), f"--vram 36G --engine {engine} --dense int4 --draft")
    assert on_the_cpu["draft_tokens"] == 1 < drafting["draft_tokens"] and "would lose" in on_the_cpu["notes"][0]


def test_a_drafts_experts_are_rounded_beside_small_ones(folder):
    gptq = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "dynamic": {"-:.*(attn|mtp).*": {}}}
    model = folder("qwen3.5", **QWEN, quantization_config=gptq)
    plain, drafting = (plan(model, f"{ONE_USER} {more}")["ram"]["parts"]["experts"] for more in ("", "--draft"))
    assert drafting - plain == 256 * 3 * 2048 * 512 * 4.5 / 8


def test_flags_that_only_fit_together_come_before_hardware(folder, tmp_path):
    model = folder("minimax-m2")
    machine = "--vram 16G --ram 62G"
    combined, *hardware = plan(model, machine)["remedies"]
    flags = combined.partition(": ")[2].replace("DIR", str(tmp_path))
    words = re.findall(r"--\S+ \S+", flags)
    assert "--store" in flags and all("GiB of" in remedy or "GPUs" in remedy for remedy in hardware)

    def fits(given):
        report = plan(model, f"{machine} {' '.join(given)}")
        return not (report["ram"]["short"] or report["vram"]["short"])

    assert fits(words) and not any(fits(set(words) - {word}) for word in words)


def test_a_store_is_offered_where_experts_could_not_adapt(folder, tmp_path):
    model = folder("gpt-oss")
    report = plan(model, "--vram 24G --ram 58G")
    assert "--moe-adapt off" in report["command"] and "--store DIR" in report["notes"][0]
    assert plan(model, f"--vram 24G --ram 58G --store {tmp_path}")["adapt"]


@pytest.mark.parametrize(("engine", "flag"), [("vllm", "--kv-offloading-size 13 "), ("sglang", "--hicache-size 13 ")])
def test_ram_that_is_to_spare_keeps_prompts(engine, flag, folder):
    model = folder("qwen3-fp8")
    roomy, tight = (plan(model, f"--vram 16G --engine {engine} --ram {size}") for size in ("128G", "40G"))
    assert flag in roomy["command"] and roomy["ram"]["parts"]["prefix cache in RAM"] == 13 * GIB
    assert tight["adapt"] and flag.split()[0] not in tight["command"] and vram(tight) == vram(roomy)


def test_sglang_keeps_no_prompts_in_the_ram_that_it_wants_free(folder):
    flags = "--vram 16G --context 8k --ram 43G --engine"
    assert "--kv-offloading-size" in plan(folder("qwen3-fp8"), f"{flags} vllm")["command"]
    assert "--hicache-size" not in plan(folder("qwen3-fp8"), f"{flags} sglang")["command"]


def test_vllm_keeps_no_more_prompts_than_shared_memory_holds(folder, monkeypatch):
    monkeypatch.setattr(command, "_free_shared_memory", lambda: 64 << 20)
    model = folder("qwen3-fp8")
    assert "--kv-offloading-size" not in plan(model, "--vram 16G")["command"]
    assert "/dev/shm" in plan(model, "--vram 16G --ram 128G")["notes"][0]


THINKS = "{% if '</think>' in content %}{% endif %}{% if add_generation_prompt %}<think>{% endif %}"
ANSWERS = "{% if '<think>' in content %}{% endif %}{% if add_generation_prompt %}assistant{% endif %}"


@pytest.mark.parametrize(
    ("model_type", "name", "template", "expected"),
    [
        ("qwen3_moe", "a/Instruct", THINKS, ("hermes", "qwen3")),
        ("qwen3_moe", "model", ANSWERS, ("hermes", "")),
        ("qwen3_next", "model", f"<function={ANSWERS}", ("qwen3_coder", "")),
        ("qwen3_next", "Qwen/Qwen3-Coder-Next", "", ("qwen3_coder", "")),
        ("qwen3_moe", "Qwen/Qwen3-30B-A3B-Instruct-2507", "", ("hermes", "")),
        ("qwen3_5_moe", "model", "", ("qwen3_coder", "qwen3")),
        ("kimi_k2", "moonshotai/Kimi-K2-Instruct", "", ("kimi_k2", "")),
        ("kimi_k25", "model", THINKS, ("kimi_k2", "kimi_k2")),
        ("deepseek_v3", "deepseek-ai/DeepSeek-V3.1", "", ("deepseek_v31", "deepseek_v3")),
        ("deepseek_v3", "model", THINKS, ("deepseek_v3", "deepseek_r1")),
        ("deepseek_v41", "model", "", ("deepseek_v41", "deepseek_v41")),
        ("mixtral", "model", "", ("", "")),
    ],
)
def test_parsers_follow_the_family_and_its_template(model_type, name, template, expected):
    model = Architecture.parse(CONFIGS["qwen3"] | {"model_type": model_type})
    assert parsers.choose("vllm", model, name, template) == parsers.Parsers(*expected)


def test_the_command_has_the_parsers_of_the_folders_template(folder):
    model = folder("qwen3")
    (model / "tokenizer_config.json").write_text(json.dumps({"chat_template": THINKS}))
    assert "--enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3" in plan(model)["command"]
    (model / "chat_template.jinja").write_text(f"<function={ANSWERS}")
    assert "--tool-call-parser qwen3_coder --enable-cache-report" in plan(model, "--engine sglang")["command"]
    assert "add --tool-call-parser" in invoke(folder("kimi-linear")).stdout


@pytest.mark.parametrize("engine", ENGINES)
def test_a_server_takes_the_sizes_that_the_plan_prints_for_its_workload(engine, folder):
    report = plan(folder("qwen3.5", **QWEN), f"--vram 16G --engine {engine} --text-only --dense int8 --draft")
    asked = {"takes_images": False, "draft_tokens": report["draft_tokens"]}
    server = sizing.Server(ENGINES[engine], CONFIGS["qwen3.5"] | QWEN, 16 * GIB, 32768, 1, None, None, **asked)
    flags = sizing.planned_flags(server, {"placement": "hybrid", "dense": "int8"})
    assert " ".join(f"{flag} {value}" for flag, value in flags.items()) in report["command"] and flags
