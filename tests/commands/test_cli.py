import json
from importlib import metadata

import pytest
import typer
from typer.testing import CliRunner

from moe_plugin.cli import app
from moe_plugin.core.formats import FORMATS
from moe_plugin.host.tiers import candidate_tiers
from moe_plugin.tools.bench import cpu as bench
from moe_plugin.tools.bench import model, workload
from support.models.published_configs import write_config
from support.tools import ROOT, python


def invoke(command):
    return CliRunner().invoke(app, command.split())


@pytest.mark.parametrize(
    "arguments",
    [
        ["store", "list", "~no-such-user/experts"],
        ["store", "prune", "x" * 5000],
        ["plan", "~no-such-user/model"],
        ["plan", "x/" * 5000],
        ["plan", "~no-such-user/model.gguf"],
        ["plan", ".", "--ram", "9" * 400 + "G"],
        ["plan", ".", "--vram", "9" * 5000 + "G"],
        ["bench", "~no-such-user/model"],
    ],
    ids=lambda arguments: " ".join(arguments)[:40],
)
def test_a_path_or_a_size_that_cannot_be_gives_one_line_and_a_status(arguments):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code in (1, 2) and isinstance(result.exception, SystemExit)
    assert result.stderr.startswith("moe-plugin: error: ") and result.stderr.count("\n") == 1


def findings(result):
    return {finding["subject"]: finding for finding in json.loads(result.stdout)["findings"]}


def test_help_and_the_version_do_not_wait_for_torch():
    script = """
import sys
from moe_plugin.cli import app
for line in sys.argv[1:]:
    app(line.split(), standalone_mode=False)
print("imported:", *{"torch", "numpy", "transformers", "huggingface_hub"} & sys.modules.keys())
"""
    helps = [f"{name} --help" for name in ("", *typer.main.get_command(app).commands)]
    printed = python("-c", script, "--version", *helps, COLUMNS="200").stdout
    assert printed.startswith(f"moe-plugin {metadata.version('moe-plugin')}\n") and printed.endswith("imported:\n")
    assert ", ".join(workload.SHAPES) in printed


def test_doctor():
    result = invoke("doctor --json")
    assert result.exit_code == 1
    assert [subject for subject, finding in findings(result).items() if finding["status"] == "error"] == ["engine"]
    assert {"cpu", "tier", "threads", "compiler", "engine", "gpu"} <= findings(result).keys()
    assert findings(result)["tier"]["found"].startswith(candidate_tiers()[0].name)
    assert all(finding["remedy"] for finding in findings(result).values() if finding["status"] != "ok")
    assert "compiler" in invoke("doctor").stdout


def test_doctor_on_a_broken_machine():
    broken = {"CXX": "/no/such/compiler", "MOE_PLUGIN_CACHE_DIR": "/etc/passwd/cache", "MOE_PLUGIN_THREADS": "many"}
    result = python("-m", "moe_plugin", "doctor", "--json", check=False, **broken)
    assert result.returncode == 1
    remedies = {subject: finding["remedy"] for subject, finding in findings(result).items()}
    assert "g++" in remedies["compiler"] and "g++" in remedies["tier"]
    assert "MOE_PLUGIN_CACHE_DIR" in remedies["cache"] and "MOE_PLUGIN_THREADS" in remedies["environment"]


def test_build_makes_only_what_was_asked_for():
    paths = json.loads(invoke("build --format q8_0 --isa portable --json").stdout)["libraries"]
    assert [path.split("/")[-2].split("-")[0] for path in paths] == ["runtime", "portable", "portable_Q8_0", "store"]


def test_building_int4_covers_what_quantizing_to_int4_writes():
    paths = json.loads(invoke(f"build --format int4 --isa {candidate_tiers()[0].name} --json").stdout)["libraries"]
    assert any("_Iq4Nl-" in path for path in paths)


def test_bench_covers_the_formats_that_are_asked_for(monkeypatch, exhaustive):
    names = list(FORMATS) if exhaustive else ["bf16", "int4", "q4_k"]
    options = "--format all" if exhaustive else " ".join(f"--format {name}" for name in names)
    monkeypatch.setitem(workload.SHAPES, "granite-1b", workload.Shape(4, 2, 256, 256))
    monkeypatch.setattr(bench, "_SECONDS_PER_ROUND", 0.001)
    command = "bench --shape granite-1b --tokens 1 --tokens 9 --rounds 1"
    results = json.loads(invoke(f"{command} {options} --json").stdout)["results"]
    assert [result["kernel"].split("/")[0] for result in results] == names
    for result in results:
        assert result["error"] < 2e-2 and result["read_gb_per_s"] > 0
        for timing in result["timings"]:
            assert timing["gop_per_s"] * timing["ms"] * 1e6 == pytest.approx(timing["tokens"] * 2 * 6 * 256 * 256)
    assert "GB/s" in invoke(command).stdout
    narrow = json.loads(invoke(f"{command} --group 16 --zero-points --json").stdout)["results"][0]
    usual = results[names.index("int4")]
    assert narrow["error"] < 2e-2 and narrow["bytes_held"] / usual["bytes_held"] == pytest.approx(11 / 9, rel=0.01)


@pytest.fixture
def small_model(tmp_path, monkeypatch):
    monkeypatch.setattr(bench, "_SECONDS_PER_ROUND", 0.001)
    monkeypatch.setattr(model, "_TIMED_BYTES", 0)
    return write_config(tmp_path, "qwen3", hidden_size=256, moe_intermediate_size=64, num_hidden_layers=3)


def test_bench_times_a_models_own_layers(small_model):
    result = json.loads(invoke(f"bench {small_model} --threads 2 --rounds 1 --json").stdout)
    assert result["formats"] == {"bf16": 3} and result["bytes_a_token"] == 3 * 8 * 3 * 256 * 64 * 2
    assert [rate["threads"] for rate in result["rates"]] == [1, 2]
    assert result["tokens_per_s"] in [rate["tokens_per_s"] for rate in result["rates"]]


def test_bench_keeps_for_prompts_the_threads_that_decoding_does_not_need(small_model, monkeypatch):
    monkeypatch.setattr(model, "default_threads", lambda: 32)
    monkeypatch.setattr(bench.CpuBench, "decode_seconds", lambda _, counts, __: [0.08 / min(n, 8) for n in counts])
    printed = invoke(f"bench {small_model}").stdout
    assert "allow 33.3 tok/s" in printed and "Flags: none are needed." in printed
    assert [model.thread_counts(most) for most in (1, 6, 12)] == [[1], [1, 2, 4, 6], [1, 2, 4, 6, 8, 9, 11, 12]]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("bench some/model --format int4", "--format is for a made-up layer"),
        ("build --format int3", "--format: expected bf16, "),
        ("build --isa sse", "--isa: expected "),
        ("build --device cuda --arch ampere", "--arch: expected a compute capability"),
        ("build --arch 80", "--arch with --device cuda"),
        ("selftest --device gpu", "--device: expected cpu, cuda, cuda:N, vulkan or vulkan:N"),
        ("bench --shape llama", "--shape: expected qwen3"),
        ("bench --shape granite-1b --precision best --json", "precision: expected fast or precise"),
    ],
)
def test_bad_options(command, message):
    result = invoke(command)
    assert result.exit_code == 2 and message in result.stderr


def test_selftest():
    report = json.loads(invoke("selftest --format int4 --format q4_k --json").stdout)
    assert report["ok"] and {"int4", "int4 with zero points", "q4_k", "situ"} <= {
        o["subject"] for o in report["outcomes"]
    }


@pytest.mark.exhaustive  # test_packaging.py runs it too
def test_the_example_runs():
    assert "int4/" in python(ROOT / "examples/one_layer.py").stdout


def test_the_plans_speed_is_measured_on_this_cpu(monkeypatch):
    monkeypatch.setattr(bench, "_TIMED_BYTES", 0)
    assert 0.01 < bench.decode_gb_per_s(workload.grouped(FORMATS["int4"])) < 10_000
