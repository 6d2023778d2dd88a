import json

import pytest

from support.engine import ENGINE
from support.tools import python


@pytest.mark.exhaustive  # tests/unit/tools has what it makes of the answer
def test_doctor_attaches_to_the_engine():
    report = json.loads(python("-m", "moe_plugin", "doctor", "--json").stdout)
    assert {"engine": ENGINE, "flags": "--moe-placement cpu", "runs_on": "the CPU"} in report["placements"]
