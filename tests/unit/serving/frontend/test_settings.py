import argparse
from pathlib import Path

import pytest

from moe_plugin.serving.frontend.settings import Settings


def resolve(*flags):
    parser = argparse.ArgumentParser()
    Settings.add_flags(parser)
    return Settings.resolve(Settings.given_flags(parser.parse_args(flags)))


def test_without_a_placement_the_plugin_stays_out_whatever_the_environment_holds(monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_THREADS", "many")
    monkeypatch.setenv("MOE_PLUGIN_PLACEMENT", "")
    assert resolve() is None


def test_flags_win_over_variables(monkeypatch):
    for name, value in {"PLACEMENT": "cpu", "THREADS": "3", "QUANTIZE": "int8", "GGUF": "m.gguf"}.items():
        monkeypatch.setenv(f"MOE_PLUGIN_{name}", value)
    settings = resolve("--moe-quantize", "int4")
    assert (settings.placement, settings.threads, settings.quantize, settings.precision) == ("cpu", 3, "int4", "fast")
    assert settings.gguf == str(Path.cwd() / "m.gguf")


def test_a_worker_gets_the_front_ends_settings_whatever_its_own_environment(monkeypatch):
    settings = resolve("--moe-placement", "cpu", "--moe-gguf", "~/m.gguf", "--moe-store", "s", "--moe-ram", "25%")
    monkeypatch.setenv("MOE_PLUGIN_QUANTIZE", "int4")
    assert Settings.parse(settings.model_dump(mode="json")) == settings


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--moe-placement disk", "--moe-placement 'disk': expected 'cpu'"),
        ("--moe-placement gpu --moe-gpu-experts 4", "--moe-gpu-experts does nothing with --moe-placement gpu"),
        ("--moe-placement gpu --moe-device cuda:1", "--moe-device 'cuda:1': expected cuda, vulkan or vulkan:N"),
        ("--moe-placement cpu --moe-device vulkan:1", "--moe-device does nothing with --moe-placement cpu"),
        ("--moe-placement gpu --moe-adapt yes", "--moe-adapt 'yes': expected 'on' or 'off'"),
        *(
            (f"--moe-placement hybrid --moe-gpu-experts={text}", f"--moe-gpu-experts '{text}': expected a count")
            for text in ("-1", "0.25", "101%", "12KiB", "GiB", "1e3", "nan")
        ),
        *(
            (f"--moe-placement cpu --moe-pin={text}", f"--moe-pin '{text}': expected auto, a size")
            for text in ("12", "-1G", "101%", "all")
        ),
        *(
            (f"--moe-placement cpu --moe-store s --moe-ram={text}", f"--moe-ram '{text}': expected auto, a size")
            for text in ("12", "-1G", "101%", "all")
        ),
        ("--moe-placement cpu --moe-ram 8G", "--moe-ram needs a place for the experts beyond it; add --moe-store"),
        ("--moe-placement cpu --moe-store=", "--moe-store '': expected a folder"),
        ("--moe-placement gpu --moe-prefill-kernel old", "--moe-prefill-kernel 'old': expected 'auto', 'pipelined' or"),
        ("--moe-placement cpu --moe-hand-off flags", "--moe-hand-off 'flags': expected 'auto', 'memory' or 'host-"),
        ("--moe-placement cpu --moe-quantize int3", "--moe-quantize 'int3': expected 'int8' or 'int4'"),
        ("--moe-placement cpu --moe-threads 0", "--moe-threads '0': expected greater than or equal to 1"),
        ("--moe-placement cpu --moe-isa sse", "--moe-isa 'sse': expected one of .*portable"),
        ("--moe-quantize int4", "--moe-quantize does nothing without --moe-placement"),
    ],
)
def test_a_bad_flag_is_named(flags, message):
    with pytest.raises(ValueError, match=f"^moe-plugin: {message}"):
        resolve(*flags.split())


def test_a_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("MOE_PLUGIN_PRECISION", "best")
    with pytest.raises(ValueError, match="MOE_PLUGIN_PRECISION 'best': expected 'fast' or 'precise'"):
        resolve("--moe-placement", "cpu")


def test_every_setting_is_in_the_help_and_the_docs():
    parser = argparse.ArgumentParser()
    Settings.add_flags(parser)
    docs = (Path(__file__).parents[4] / "docs/flags.md").read_text()
    for field in Settings.model_fields:
        assert Settings.variable(field) in parser.format_help() and f"`{Settings.flag(field)}`" in docs
