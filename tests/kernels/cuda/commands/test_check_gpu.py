"""scripts/check-gpu: how it treats parts that go wrong, and each of its parts at a tiny size."""

import importlib
import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from moe_plugin.backends.cuda.experts import CudaLayer
from moe_plugin.backends.cuda.linear.layer import CudaLinear
from moe_plugin.tools import selftest
from moe_plugin.tools.bench import cpu as bench
from moe_plugin.tools.bench import gpu as gpu_bench
from support.selection.marks import exhaustive_except, exhaustive_row
from support.tools import ROOT, run

sys.path.append(str(ROOT / "benchmarks"))
from check_gpu import findings, packages, runner, sizes
from check_gpu.findings import Figure, Problem
from check_gpu.parts import cpu, tests
from check_gpu.report import Report
from check_gpu.schedule import PARTS, Part

SCRIPT = ROOT / "scripts/check-gpu"
PRELUDE = "import os, sys, time, pathlib; from check_gpu.findings import *; out = pathlib.Path(sys.argv[1])\n"


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{ROOT / 'benchmarks'}")


def run_made_up(folder, programs, shares=None, seconds=600):
    parts = [Part(name, name, (shares or {}).get(name, 1)) for name in programs]

    def command(part, path, *_):
        return [sys.executable, "-c", PRELUDE + programs[part.name], str(path)]

    runner.run_all(parts, Report(folder, parts), seconds, command)
    written = json.loads((folder / "report.json").read_text())
    return written, {part["name"]: part for part in written["parts"]}, (folder / "report.txt").read_text()


def has_ended(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


def test_it_goes_on_past_a_part_that_fails_crashes_or_hangs(tmp_path):
    programs = {
        "fails": "append(out, Problem('wrong sum')); append(out, Figure('later', 1))",
        "crashes": "append(out, Figure('kept', 2)); open(out, 'a', 1).write('{\"half'); print('last words', flush=True)"
        "; os.abort()",
        "hangs": "append(out, Figure('child', os.fork() or time.sleep(999))); time.sleep(999)",
        "is silent": "",
        "looks back": f"append(out, Figure('so far', open('{tmp_path}/report.txt').read()))",
    }
    written, parts, text = run_made_up(tmp_path, programs, {"hangs": 0.007})
    assert [part["status"] for part in parts.values()] == ["failed", "crashed", "timed out", "failed", "passed"]
    assert not written["ok"] and "1 of 5 parts passed" in text and "PROBLEM: wrong sum" in text
    assert parts["crashes"]["figures"][0]["value"] == 2 and "last words" in parts["crashes"]["problems"][0]
    assert all(words in parts["looks back"]["figures"][0]["value"] for words in ("hangs: timed out", "back: running"))
    while not has_ended(parts["hangs"]["figures"][0]["value"]):  # the test's timeout ends this
        time.sleep(0.01)


def test_each_aim_stands_beside_its_figure_and_a_missed_one_fails_nothing(tmp_path):
    figures = "Figure('a', 31, 'us', at_most=25), Figure('b', 80, '%', at_least=80), Figure('c', 1234.5)"
    written, parts, text = run_made_up(tmp_path, {"speed": f"for each in ({figures}): append(out, each)"})
    assert written["ok"] and [figure["meets_aim"] for figure in parts["speed"]["figures"]] == [False, True, None]
    assert "31 us   (aim: at most 25; MISSED)" in text and "80 %   (aim: at least 80; met)" in text
    assert "1 of 2 aims were met" in text


def test_a_figure_that_is_no_number_is_a_problem(tmp_path):
    findings.append(tmp_path / "found", Figure("rate", math.nan))
    assert findings.read(tmp_path / "found") == [Problem("rate is nan")]


def test_time_that_a_part_leaves_goes_to_the_later_ones(tmp_path, monkeypatch):
    now, limits, parts = [0], [], [Part(name, name, share) for name, share in {"a": 2, "b": 1, "c": 1}.items()]

    def command(part, path, limit, is_tiny):
        limits.append(limit)
        now[0] += 100
        return ["true"]

    monkeypatch.setattr(runner, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    runner.run_all(parts, Report(tmp_path, parts), 400, command)
    assert limits == [200, 150, 200]


def test_a_missing_package_is_named_with_its_remedy(tmp_path):
    (bare := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    bare.chmod(0o755)
    (tmp_path / "brought").mkdir()
    (tmp_path / "brought/numpy.py").touch()
    result = run(SCRIPT, check=False, cwd=tmp_path, PYTHON=bare, PYTHONPATH="brought")
    written = json.loads((tmp_path / "gpu-report/report.json").read_text())
    assert result.returncode == 1 and written["problem"] in result.stdout and "numpy" not in written["problem"]
    assert "pip install torch filelock" in written["problem"] and "pydantic-settings" in written["problem"]
    assert {part["status"] for part in written["parts"]} == {"not run"}
    assert packages.problem(packages.FOR_EVERY_PART + packages.FOR_TESTS) is None


@pytest.mark.parametrize("arguments", [["--minutes", "0"], ["--only", "all"], ["--out", "/dev/null/report"]])
def test_a_bad_option_is_named(arguments, tmp_path):
    result = run(SCRIPT, *arguments, check=False, cwd=tmp_path, PYTHON=sys.executable)
    assert result.returncode == 2 and arguments[0] in result.stderr.splitlines()[-1]


def test_when_told_to_stop_it_ends_its_part_and_still_reports(tmp_path):
    (tmp_path / "torch.py").write_text("import os, time; print(os.getpid()); time.sleep(999)")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    process, log = subprocess.Popen([SCRIPT, "--out", tmp_path], env=environment), tmp_path / "build.log"
    while not findings.whole_lines(log):
        time.sleep(0.01)
    process.send_signal(signal.SIGTERM)
    assert process.wait() == 1 and has_ended(findings.whole_lines(log)[0])
    statuses = [part["status"] for part in json.loads((tmp_path / "report.json").read_text())["parts"]]
    assert statuses == ["interrupted", *["not run"] * (len(PARTS) - 1)]


def test_the_whole_command_on_the_emulated_gpu(emulator, tmp_path):
    environment = {"PYTHON": sys.executable, "PYTHONPATH": ROOT / "tests/support/emulated_site"}
    result = run(SCRIPT, "--tiny", "--only", "hand-off", "--out", tmp_path, **environment)
    assert "1 of 1 parts passed" in result.stdout and "aim: at most 25" in (tmp_path / "report.txt").read_text()


def test_shards_run_every_test_once_and_go_on_past_one_that_dies(tmp_path):
    (tmp_path / "test_broken.py").write_text("import nothing_of_that_name")
    (tmp_path / "test_some.py").write_text(
        "import os, pytest\n"
        "@pytest.mark.parametrize('number', range(7))\n"
        "def test(number):\n"
        "    open('ran', 'a').write(str(number))\n"
        "    if number == 2: os._exit(0)\n"
        "    if number == 5: pytest.skip()\n"
        "    assert number != 3, 'three'\n"
    )
    found = list(tests.run_shards([], 2, tmp_path))
    broken, died, failed = sorted(each.text for each in found if isinstance(each, Problem))
    assert "nothing_of_that_name" in broken and "test[2]: it crashed" in died and "[3]: AssertionError: three" in failed
    assert found[-2:] == [Figure("passed", 4), Figure("skipped", 1)]
    assert sorted((tmp_path / "ran").read_text()) == list("0123456")


@pytest.fixture
def tiny_part(gpu, emulator, monkeypatch):
    for module, values in {
        selftest: {
            "_WIDTH": 64,
            "_INTERMEDIATE": 64,
            "_MANY": 20,
            "_CALLS": 4,
            "ACTIVATIONS": {"silu": selftest.ACTIVATIONS["silu"]},
        },
        gpu_bench: {"_SECONDS_PER_ROUND": 0, "_COPIED_BYTES": 4096, "_HAND_OFFS": 2},
        bench: {"_SECONDS_PER_ROUND": 0.001},
        cpu: {"default_threads": lambda: 2},
    }.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setenv("PYTEST_ADDOPTS", "--emulate cuda")

    def run_part(name):
        (part,) = [each for each in PARTS if each.name == name]
        return list(importlib.import_module(part.module).run(gpu, sizes.TINY))

    return run_part


AIMS = {"hand-off": [25], "layers": [1.1] * 3, "kernels": [80], "streaming": [90], "page-tables": [3]}
AIMS["prefill"] = [60, 1]
AIMS["start"] = [3]
AIMS["dense"] = [1]
AIMS["placement"] = [95, 90, 6, 90, 1, 1.1] * 2


@pytest.mark.parametrize(
    "name", [exhaustive_row(part.name) if part.name == "selftest" else part.name for part in PARTS]
)
def test_each_part(name, tiny_part):
    found = tiny_part(name)
    assert found and all(isinstance(each, Figure) for each in found), found
    assert all(isinstance(each.value, str) or math.isfinite(each.value) for each in found)
    assert len({each.name for each in found}) == len(found)
    assert [each.at_most or each.at_least for each in found if each.meets_aim is not None] == AIMS.get(name, [])


@pytest.mark.parametrize("is_early", [False, True])
def test_the_probe_tells_whether_waits_are_evaluated_early(is_early, tiny_part, emulator):
    emulator.evaluates_waits_early = is_early
    outside_a_graph, in_a_graph = tiny_part("waits")
    assert in_a_graph.value == (10 if is_early else 0) and outside_a_graph.value <= in_a_graph.value


@pytest.mark.parametrize(
    "name",
    exhaustive_except(
        ["waits", "hand-off", "layers", "placement", "kernels", "prefill", "streaming"], "hand-off", "layers", "kernels"
    ),
)
def test_a_benchmark_notices_a_wrong_answer(name, tiny_part, monkeypatch):
    stock, alive = CudaLayer.run_experts, []

    def kept(tensor):
        alive.append(tensor)
        return tensor

    monkeypatch.setattr(
        CudaLayer,
        "run_experts",
        lambda layer, x, ids, weights, *rest: stock(
            layer, x, ids, kept(weights * 2 if x.shape[1] == 64 else weights), *rest
        ),
    )
    assert any(isinstance(each, Problem) and re.search("an error of|differs", each.text) for each in tiny_part(name))


def test_the_dense_benchmark_notices_a_wrong_answer(tiny_part, monkeypatch):
    tiny_part("dense")  # so that the checks at start have passed
    stock = CudaLinear.multiply
    monkeypatch.setattr(CudaLinear, "multiply", lambda layer, x: stock(layer, x).flip(1))
    assert any(isinstance(each, Problem) and "an error of" in each.text for each in tiny_part("dense"))


def test_the_hand_off_is_timed_in_both_ways(tiny_part):
    ways = {each.name.split(",")[0] for each in tiny_part("hand-off")}
    assert ways == {"memory operations (the default)", "host functions"}


def test_page_tables_that_outgrow_the_allowance_miss_the_aim(tiny_part, emulator):
    emulator.page_table_bytes_per_gib = 5 << 20
    taken = tiny_part("page-tables")[-1]
    assert taken.value == pytest.approx(5, rel=0.01) and taken.meets_aim is False
