"""The real `vllm serve` or `sglang serve`, over HTTP."""

import json
import os
import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import transformers
from huggingface_hub import snapshot_download
from typer.testing import CliRunner

import agent
from local_server import FIRST_CHOICE, GRANITE, DidNotStartError, serving
from moe_plugin.cli import app
from moe_plugin.host.cores import default_threads
from support.devices import vulkan
from support.engines import engine
from support.engines.engine import ENGINE
from support.models import tiny_models
from support.models.tiny_models import AGREEMENT, PROMPT, disagreement
from support.serving.scraping import scrape
from support.tools import ROOT, python, require

TEXT = (
    "A lighthouse keeper on a northern island kept a notebook of the ships that passed. In winter there were few, and "
    "she filled the pages with the weather instead: the direction of the wind, the height of the waves, and the hour "
    "at which the fog came in. Forty years later a historian found the notebooks and used them to study the climate."
)


@pytest.fixture
def serve(tmp_path):
    path = tmp_path / "server.log"
    with path.open("w") as log:

        def start(model, *flags, eager=True, command=None, **environment):
            own = {"vllm": ["--enforce-eager"] * eager, "sglang": ["--dtype", "float32"] * (model == GRANITE)}[ENGINE]
            own += ["--enable-metrics"] * (ENGINE == "sglang")
            return serving(ENGINE, model, *flags, *own, log=log, environment=environment, command=command)

        start.log = path.read_text
        yield start
    print(path.read_text()[-20000:])


@pytest.fixture(scope="module")
def granite():
    folder = snapshot_download(GRANITE)
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids
    return folder, tokens, tiny_models.evaluate(folder, tokens).logprobs


def assert_granite_agrees(logprobs, expected):
    assert disagreement(logprobs, expected) <= 0.05
    assert abs(np.mean(logprobs) - expected.mean()) <= 0.03


def assert_the_agent_succeeds(report):
    """The port is only in the file, and nearly all of the first prompt is cached, in whole blocks, for the second."""
    (first, uncached), (_, cached), *_ = (map(int, pair) for pair in re.findall(r"(\d+) tokens, (\d+) of", report))
    assert uncached < 64 and cached >= first - 128 >= 256
    assert re.search(r"Files read: settings.toml.*Answer: .*8417", report, re.DOTALL)


@pytest.mark.exhaustive(except_on="sglang")
def test_granite_starts_as_planned_agrees_streams_serves_an_agent_and_shuts_down(serve, granite):
    _, tokens, expected = granite
    plan = json.loads(CliRunner().invoke(app, ["plan", GRANITE, "--vram", "0", "--context", "8k", "--json"]).stdout)
    words, parts = shlex.split(plan["command"]), plan["ram"]["parts"]
    words += ["--grammar-backend", "xgrammar"] * (ENGINE == "sglang")  # its default, which the set-up with no GPU drops
    with serve(*words[words.index(GRANITE) :], command=words[: words.index(GRANITE)]) as server:
        assert_granite_agrees(server.prompt_logprobs(tokens), expected)

        def complete(country):
            with server.open(
                "/v1/completions", prompt=f"The capital of {country} is", max_tokens=3, temperature=0, stream=True
            ) as events:
                return "".join(
                    json.loads(line[6:])["choices"][0]["text"] for line in events if line.startswith(b"data: {")
                )

        capitals = {"France": "Paris", "Italy": "Rome", "Japan": "Tokyo"}
        with ThreadPoolExecutor(3) as executor:
            assert all(
                city in text for city, text in zip(capitals.values(), executor.map(complete, capitals), strict=True)
            )

        assert_the_agent_succeeds(str(agent.run(f"{server.url}/v1", FIRST_CHOICE[ENGINE], max_tokens=60)))

        processes = server.processes()
        listening = [c.laddr.ip for each in processes for c in each.net_connections() if c.status == "LISTEN"]
        assert set(listening) <= {"127.0.0.1", "::1"}
        server.process.terminate()
        _, alive = psutil.wait_procs(processes, timeout=60)
        assert len(processes) > 1 and [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    (line,) = re.findall("moe-plugin: took over .*", serve.log())
    assert re.search(r"24 MoE layers of 32 experts: format bf16, kernel bf16/\w+/fast, \d+ threads, 2.25 GiB", line)
    assert plan["expert_bytes"] == parts["experts"] == 2.25 * 2**30
    cached = re.search(r"(?:KV cache size: |max_total_num_tokens=)([\d,]+)", serve.log())[1]
    assert 8192 <= int(cached.replace(",", "")) <= 1.05 * 8192


@pytest.mark.exhaustive  # test_checkpoints.py has the same control on tiny models
def test_granite_with_zeroed_experts_fails_the_same_check(granite, tmp_path):
    folder, tokens, expected = granite
    zeroed = tiny_models.rewritten(folder, tmp_path / "zeroed", tiny_models.zero_experts)
    try:
        logprobs = engine.run(zeroed, tokens).logprobs
    finally:
        (zeroed / "model.safetensors").unlink()
    with pytest.raises(AssertionError):
        assert_granite_agrees(logprobs, expected)


@pytest.mark.exhaustive(except_on="vllm")
def test_the_demo_answers_and_serves_an_agent_with_int4_experts():
    result = python(ROOT / "examples/ask_granite.py", ENGINE, "--agent", "What is the capital of France?")
    assert_the_agent_succeeds(result.stdout)
    assert "Paris" in result.stdout and "format iq4_nl, kernel iq4_nl/" in result.stderr
    assert all(re.match("moe-plugin: (?!warning)", line) for line in result.stderr.splitlines()[1:])


@pytest.mark.exhaustive  # Inductor takes minutes, and every rehearsal of vLLM traces its model
def test_deepseek_with_int4_experts(serve, tiny):
    """On vLLM under torch.compile, and on SGLang through its other command, with two replicas."""
    model, flags, command = tiny("deepseek", "ct-int4"), ["--moe-placement", "cpu", "--skip-tokenizer-init"], None
    if ENGINE == "sglang":
        flags, command = [*flags, "--dp-size", 2], (sys.executable, "-m", "sglang.launch_server", "--model-path")
    with serve(model.folder, *flags, eager=False, command=command) as server:
        assert disagreement(server.prompt_logprobs(PROMPT), model.logprobs) <= AGREEMENT
    if ENGINE == "sglang":
        assert len(re.findall(f"format int4.* {max(default_threads() // 2, 1)} threads", serve.log())) == 2
    else:
        assert "format int4" in serve.log() and re.search("DYNAMO_TRACE_ONCE|VLLM_COMPILE", serve.log())


@pytest.mark.exhaustive(except_on="vllm")
def test_hybrid_placement_on_an_emulated_gpu(serve, tiny):
    """The whole prompt takes the tensor cores' path, and its start the other. Experts move meanwhile."""
    model = tiny("deepseek", "ct-int4")
    flags = ("--moe-placement", "hybrid", "--moe-gpu-experts", "50%", "--skip-tokenizer-init")
    path = f"{ROOT}/tests/support/emulated_site:{os.environ.get('PYTHONPATH', '')}"
    with serve(model.folder, *flags, PYTHONPATH=path) as server:
        assert not any(value for key, value in scrape(server).items() if "routes" in key)
        for tokens in (16, len(PROMPT)) * 10:
            assert disagreement(server.prompt_logprobs(PROMPT[:tokens]), model.logprobs[: tokens - 1]) <= AGREEMENT
        seen = scrape(server, until=lambda now: now["swaps_total"])
        assert seen["routes_total cpu"] and seen["routes_total gpu"] and seen["cpu_read_bytes_total"]
        assert seen["expert_bytes cpu"] == 2 * seen["expert_bytes gpu"] and not seen["failed_swaps_total"]
    held, experts = map(int, re.search(r"an emulated GPU holds (\d+) of (\d+) experts", serve.log()).groups())
    assert 2 * held == experts and re.search(r"kernel int4/sm_80\+\w+/fast", serve.log())


@pytest.mark.exhaustive
def test_hybrid_placement_on_vulkan_agrees_with_the_cpu_while_experts_move(serve, tiny):
    require("glslc")
    model = tiny("deepseek", "ct-int4")
    on_cpu = np.array(engine.run(model.folder, PROMPT).logprobs)
    flags = ("--moe-placement", "hybrid", "--moe-device", "vulkan", "--moe-gpu-experts", "25%", "--skip-tokenizer-init")
    with serve(model.folder, *flags, **vulkan.VALIDATION) as server:
        for tokens in (8, len(PROMPT)) * 15:
            assert disagreement(server.prompt_logprobs(PROMPT[:tokens]), on_cpu[: tokens - 1]) <= AGREEMENT
        seen = scrape(server, until=lambda now: now["swaps_total"])
        assert seen["routes_total cpu"] and seen["routes_total gpu"] and not seen["failed_swaps_total"]
        assert seen["expert_bytes cpu"] == 4 * seen["expert_bytes gpu"]
        assert disagreement(server.prompt_logprobs(PROMPT), on_cpu) <= AGREEMENT
    assert re.search(r"kernel int4/vulkan\+\w+/fast", serve.log()) and vulkan.complaints(serve.log()) == []


@pytest.mark.exhaustive
def test_without_the_flag_the_plugin_changes_nothing(serve, tiny):
    model = tiny("qwen3")
    with serve(model.folder, "--skip-tokenizer-init", MOE_PLUGIN_THREADS="many") as server:
        assert disagreement(server.prompt_logprobs(PROMPT), model.logprobs) <= AGREEMENT
    assert "moe-plugin:" not in serve.log() and "moe_plugin" not in serve.log()


@pytest.mark.exhaustive
def test_with_no_compiler_the_server_does_not_start(serve, tiny, tmp_path):
    broken = {"CXX": "/no/such/compiler", "MOE_PLUGIN_CACHE_DIR": str(tmp_path / "empty")}
    flags = ("--moe-placement", "cpu", "--skip-tokenizer-init")
    with pytest.raises(DidNotStartError), serve(tiny("qwen3").folder, *flags, **broken):
        pass
    assert re.search("no C[+][+] compiler.*apt-get install g[+][+]", serve.log())
