"""Runs `moe-plugin plan` in this process."""

import json
import shlex

from typer.testing import CliRunner

from moe_plugin.cli import app

GIB = 2**30


def invoke(model, flags=""):
    return CliRunner().invoke(app, ["plan", str(model), *shlex.split(flags)], catch_exceptions=False)


def plan(model, flags=""):
    result = invoke(model, f"{flags} --json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)
