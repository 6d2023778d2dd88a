"""The budget for pinned memory."""

import pytest

from moe_plugin.backends.base import Options
from moe_plugin.backends.cuda import pinning

GIB = 1 << 30


@pytest.mark.parametrize(
    ("setting", "is_wsl", "gib"),
    [("auto", False, 90), ("auto", True, 45), ("25%", True, 25), ("70GiB", True, 70), ("0", False, 0)],
)
def test_the_budget_of_a_host(setting, is_wsl, gib):
    assert pinning.budget_bytes(setting, 100 * GIB, is_wsl) == gib * GIB


def test_a_small_host_keeps_the_whole_reserve():
    assert [pinning.budget_bytes("auto", gib * GIB) for gib in (1, 8)] == [0, 6 * GIB]


def test_outside_a_server_the_variable_sets_the_budget(monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_PIN", "7")
    with pytest.raises(ValueError, match="MOE_PLUGIN_PIN '7': expected auto, a size"):
        pinning.limit_of(Options())
    monkeypatch.setenv("MOE_PLUGIN_PIN", "7G")
    assert (pinning.limit_of(Options()), pinning.limit_of(Options(pin="8G", ranks_on_host=4))) == (7 * GIB, 2 * GIB)
