"""What was released stays: the interface may gain anything, and lose or rename nothing."""

import json
from pathlib import Path

import pytest

import moe_plugin
from moe_plugin.cli import app, doctor
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.telemetry.metrics import Publisher
from support.interface import SECTIONS

RELEASED = json.loads(Path(__file__).with_name("released_interface.json").read_text())


def lost(section):
    return set(RELEASED[section]) - set(SECTIONS[section]())


@pytest.mark.parametrize("section", SECTIONS)
def test_nothing_is_lost(section):
    assert RELEASED[section] and not lost(section)


def test_an_addition_passes_unless_callers_must_use_it(monkeypatch):
    monkeypatch.setattr(moe_plugin, "unpack_routes", lambda payload, new=None: None)
    assert not lost("names")
    monkeypatch.setattr(moe_plugin, "unpack_routes", lambda payload, new: None)
    assert lost("names") == {"unpack_routes requires payload"}


def test_a_renamed_argument_and_a_changed_default_are_noticed(monkeypatch):
    monkeypatch.setattr(moe_plugin, "unpack_routes", lambda packed: None)
    monkeypatch.setitem(moe_plugin.Experts.__init__.__kwdefaults__, "precision", "precise")
    assert {"unpack_routes takes payload", "Experts takes precision='fast'"} <= lost("names")


def test_a_removed_command_is_noticed(monkeypatch):
    monkeypatch.setattr(app, "registered_commands", app.registered_commands[1:])
    assert {fact.split()[0] for fact in lost("commands")} == {"doctor"}


def test_a_renamed_json_key_is_noticed(monkeypatch):
    stock = doctor.print_json
    monkeypatch.setattr(doctor, "print_json", lambda report: stock({"healthy": report.pop("ok"), **report}))
    assert lost("json_keys") == {"doctor.ok"}


def test_a_removed_setting_is_noticed(monkeypatch):
    monkeypatch.delitem(Settings.model_fields, "adapt")
    assert {"--moe-adapt", "--moe-adapt off"} <= lost("flags") and lost("variables") == {"MOE_PLUGIN_ADAPT"}


def test_a_removed_label_is_noticed(monkeypatch):
    stock = Publisher._set
    monkeypatch.setattr(Publisher, "_set", lambda *arguments, device=None, **labels: stock(*arguments, **labels))
    assert lost("metrics") == {"moe_plugin_expert_bytes device=cpu"}
