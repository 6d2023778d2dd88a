"""What `moe-plugin doctor` calls ready. Its checks of kernels are run in tests/commands."""

import contextlib
import json
from types import SimpleNamespace

import psutil
import pytest
from typer.testing import CliRunner

from moe_plugin.backends import registry
from moe_plugin.cli import app
from moe_plugin.engines import ENGINES
from moe_plugin.host import tiers
from moe_plugin.tools import doctor, engine_probe, engine_trial
from moe_plugin.util.errors import BuildError, PluginError
from moe_plugin.util.findings import Finding

CPU = ["cpu"]
CUDA, VULKAN = ["hybrid", "gpu"], ["hybrid --moe-device vulkan:0", "gpu --moe-device vulkan:0"]


def raising(error):
    def function(*_):
        raise error

    return function


@pytest.fixture
def machine(monkeypatch):
    def set_up(device, gpus):
        def backend_class(name):
            gpu = SimpleNamespace(name=f"a {name} GPU", argument=f"{name}:0")
            opened = (lambda: gpu) if name in gpus else raising(PluginError("there is none"))
            return SimpleNamespace(examine=lambda: [Finding(name, "as found")], open=opened)

        monkeypatch.setattr(registry, "backend_class", backend_class)
        monkeypatch.setattr(
            engine_probe, "device_of", (lambda _: device) if device else raising(PluginError("Mend it."))
        )

    monkeypatch.setattr(doctor, "_version", {"vllm": ENGINES["vllm"].tested_version}.get)
    monkeypatch.setattr(doctor, "first_sound_tier", lambda *_: tiers.candidate_tiers()[0])
    monkeypatch.setattr(doctor, "try_usual_kernels", lambda _: "they agree")
    return set_up


def run(*flags):
    return CliRunner().invoke(app, ["doctor", *flags], catch_exceptions=False)


def placements():
    return [each["flags"].removeprefix("--moe-placement ") for each in json.loads(run("--json").stdout)["placements"]]


@pytest.mark.parametrize(
    ("device", "gpus", "expected"),
    [
        ("cpu", [], CPU),
        ("cuda", [], CPU),
        ("cuda", ["cuda"], CPU + CUDA),
        ("cuda", ["cuda", "vulkan"], CPU + CUDA + VULKAN),
        ("rocm", ["vulkan"], CPU + VULKAN),
        ("cpu", ["cuda"], CPU),
    ],
)
def test_the_placements_that_will_work(device, gpus, expected, machine):
    machine(device, gpus)
    assert placements() == expected and "vllm with --moe-placement cpu" in run().stdout
    checked = {each["subject"]: each["checked"] for each in json.loads(run("--json").stdout)["findings"]}
    assert [name for name in registry.GPUS if checked[name]] == gpus


def test_a_gpu_whose_kernels_fail_is_not_offered(machine, monkeypatch):
    machine("cuda", ["cuda"])
    monkeypatch.setattr(doctor, "try_usual_kernels", raising(BuildError("there is no nvcc")))
    assert placements() == CPU


@pytest.mark.parametrize("fault", ["no engine", "engine", "hidden", "kernel", "variable"])
def test_nothing_is_ready_while_a_server_could_not_start(fault, machine, monkeypatch):
    machine(None if fault == "engine" else "cuda", ["cuda"])
    {
        "no engine": lambda: monkeypatch.setattr(doctor, "_version", lambda _: None),
        "engine": lambda: None,
        "hidden": lambda: monkeypatch.setenv("VLLM_PLUGINS", "another"),
        "kernel": lambda: monkeypatch.setattr(doctor, "first_sound_tier", raising(BuildError("no compiler"))),
        "variable": lambda: monkeypatch.setenv("MOE_PLUGIN_THREADS", "many"),
    }[fault]()
    result = run()
    assert placements() == [] and "ready" not in result.stdout.lower()
    assert result.exit_code == 1


def test_only_an_untested_release_gets_a_trial_and_is_ready_only_if_it_passes(machine, monkeypatch):
    machine("cpu", [])
    monkeypatch.setattr(engine_trial, "run", raising(PluginError("It crashed.")))
    assert placements() == CPU
    monkeypatch.setattr(doctor, "_version", {"vllm": "9.0.0"}.get)
    assert placements() == [] and run().exit_code == 1 and "It crashed. Run: pip install vllm==" in run("--json").stdout
    monkeypatch.setattr(engine_trial, "run", lambda _: None)
    assert placements() == CPU and run().exit_code == 0


@pytest.mark.parametrize(
    ("log", "problem"),
    [
        ("moe-plugin: took over\n{mark}0.01", None),
        ("moe-plugin: took over\n{mark}0.2", "its logprobs are wrong by 0.20"),
        ("moe-plugin: took over\n{mark}nan", "its logprobs are wrong by nan"),
        ("{mark}0.01", "it ran the experts itself"),
        (
            "WARNING Traceback\nOSError: no\nTraceback\nKeyError: 'w13'\nRuntimeError: it died",
            "it stopped with KeyError: 'w13'",
        ),
        ("", "it stopped"),
    ],
)
def test_what_a_trials_log_shows(log, problem):
    found = engine_trial._problem_in(log.format(mark=engine_trial._MARK))
    assert found is None if problem is None else found.startswith(problem)


def test_a_trial_that_hangs_is_ended_with_its_workers(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nsleep 600 &\necho $! $MOE_PLUGIN_STORE\nwait\n")
    python.chmod(0o755)
    monkeypatch.setattr(engine_trial.sys, "executable", str(python))
    monkeypatch.setattr(engine_trial.tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(engine_trial, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setenv("MOE_PLUGIN_STORE", "another model's")
    with pytest.raises(PluginError, match=r"did not end in 0\.5 s"):
        engine_trial.run("vllm")
    (log,) = tmp_path.glob("vllm-trial-*.log")
    with contextlib.suppress(psutil.NoSuchProcess):
        worker = psutil.Process(int(log.read_text()))
        assert not psutil.wait_procs([worker], timeout=5)[1] or worker.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("raise ImportError('libcuda.so.1 is missing')", r"cannot be imported \(ImportError: libcuda.so.1 is missing"),
        ("import os; os._exit(139)", r"cannot be imported \(status 139"),
        ("WITHOUT_DEVICE = 'Get one.'; device = lambda: None", r"finds no device to run on\. Get one"),
    ],
)
def test_an_engine_that_cannot_start_is_named(body, message, tmp_path, monkeypatch):
    (adapter := tmp_path / "moe_plugin_vllm").mkdir()
    (adapter / "__init__.py").touch()
    (adapter / "probe.py").write_text(body)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(PluginError, match=message):
        engine_probe.device_of("vllm")
