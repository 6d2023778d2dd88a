import json
import os

import pytest

from moe_plugin.tools import engine_trial
from moe_plugin.util.errors import PluginError
from support.engines.engine import ENGINE
from support.tools import ROOT, python


@pytest.mark.exhaustive  # tests/unit/tools has what it makes of the answer
def test_doctor_attaches_to_the_engine():
    report = json.loads(python("-m", "moe_plugin", "doctor", "--json").stdout)
    assert {"engine": ENGINE, "flags": "--moe-placement cpu", "runs_on": "the CPU"} in report["placements"]


@pytest.mark.exhaustive(except_on="vllm")
def test_this_release_passes_the_trial():
    engine_trial.run(ENGINE)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("fault", "message"), [("reads", "it stopped with PluginError: .* aten.sum"), ("swaps", "its logprobs are wrong")]
)
def test_a_release_that_has_every_name_and_loads_otherwise_fails_the_trial(fault, message, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support/faulty_release"), prepend=os.pathsep)
    monkeypatch.setenv("FAULT", fault)
    monkeypatch.setattr(engine_trial.tempfile, "tempdir", str(tmp_path))
    with pytest.raises(PluginError, match=message):
        engine_trial.run(ENGINE)
