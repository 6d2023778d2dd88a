"""Lists the public interface, one fact to a line. To record a release's, with its checkout first on PYTHONPATH:

PYTHONPATH=RELEASE:tests python -P -m support.interface >tests/commands/released_interface.json
"""

import argparse
import inspect
import json
import os
import re
import tempfile
from pathlib import Path
from unittest import mock

import typer
from prometheus_client.multiprocess import MultiProcessCollector
from typer.testing import CliRunner

import moe_plugin
from moe_plugin.cli import app, plan
from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.serving.telemetry.metrics import Publisher
from moe_plugin.tools.bench import cpu as bench
from moe_plugin.tools.bench import workload
from support.models.published_configs import write_config


def _arguments(name, function):
    """One fact holds all that are required, since a new one of those would break every caller."""
    parameters = inspect.signature(function).parameters.values()
    required = [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    yield f"{name} requires {', '.join(required)}"
    for position, each in enumerate(parameters):
        yield f"{name} takes {each.replace(annotation=each.empty)}"
        if each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            yield f"{name} takes {each.name} at position {position}"


def names():
    for name in moe_plugin.__all__:
        exported = getattr(moe_plugin, name)
        yield from _arguments(name, exported)
        if inspect.isclass(exported):
            for member, value in inspect.getmembers(exported):
                if member == "__call__" and inspect.isfunction(value):
                    yield from _arguments(f"{name}.{member}", value)
                elif not member.startswith("_"):
                    yield f"{name}.{member}"


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"{name} requires {', '.join(each.name for each in command.params if each.required) or 'nothing'}"
        for each in command.params:
            yield from (f"{name} {option}, by default {each.default!r}" for option in each.opts)
            yield from (f"{name} {option}, repeatable" for option in each.opts if each.multiple)


def _keys(value, path):
    if isinstance(value, list):
        for each in value:
            yield from _keys(each, f"{path}[]")
    elif isinstance(value, dict):
        for key, each in value.items():
            yield f"{path}.{key}"
            if key not in ("parts", "peaks_gop_per_s"):  # whose own keys depend on the model or on the CPU
                yield from _keys(each, f"{path}.{key}")


def json_keys():
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(workload.SHAPES, {"granite-1b": workload.Shape(4, 2, 256, 256)}),
        mock.patch.object(bench, "_SECONDS_PER_ROUND", 0.001),
        mock.patch.object(plan, "decode_gb_per_s", lambda _: 100.0),
    ):
        for command in (
            "doctor",
            "build --format int8 --isa portable",
            "build --format unknown",
            "selftest --format int8",
            "bench --shape granite-1b --tokens 1 --rounds 1",
            f"plan {write_config(Path(folder) / 'model', 'qwen3')} --engine vllm --vram 24GiB --ram 256GiB",
        ):
            result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
            yield from _keys(json.loads(result.stdout), command.split()[0])


def flags():
    Settings.add_flags(parser := argparse.ArgumentParser(add_help=False))
    for flag, choices in re.findall(r"\[(--[\w-]+) (?:\{(.*?)\})?", parser.format_usage()):
        yield flag
        yield from (f"{flag} {choice}" for choice in choices.split(",") if choice)
    yield from (f"{Settings.flag(name)}, by default {field.default!r}" for name, field in Settings.model_fields.items())


def variables():
    yield from map(Settings.variable, Settings.model_fields)
    for path in Path(moe_plugin.__file__).parent.rglob("*.py"):
        yield from re.findall(r'(?:environ\.get\(|_VARIABLE = )"([A-Z]\w+)"', path.read_text())


def metrics():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, PROMETHEUS_MULTIPROC_DIR=folder):
        Publisher("0", {"cpu": 1})
        families = list(MultiProcessCollector(None, folder).collect())
    for family in families:
        for sample in family.samples:
            yield f"{family.type} {sample.name}"
            yield from (f"{sample.name} {label}={value}" for label, value in sample.labels.items())


SECTIONS = {section.__name__: section for section in (names, commands, json_keys, flags, variables, metrics)}

if __name__ == "__main__":
    print(json.dumps({name: sorted(set(section())) for name, section in SECTIONS.items()}, indent=2))
