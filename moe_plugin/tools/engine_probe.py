"""Attaches the plugin to an installed engine. That takes a process of its own, since an engine's import may crash."""

import importlib
import json
import subprocess
import sys
from importlib import metadata

from moe_plugin.util.errors import PluginError

PATIENCE_SECONDS = 300
_MARK = "moe-plugin probe: "  # engines log to stdout too


def device_of(distribution: str) -> str:
    """Return the engine's kind of device: cuda, rocm or cpu.

    Raise PluginError, with the remedy, if no server with the plugin could start.
    """
    adapter = f"moe_plugin_{distribution}"
    if not any(point.module == adapter for point in metadata.entry_points(name="moe_plugin")):
        raise PluginError("The plugin is not registered with it. Install moe-plugin with pip, into this environment.")
    command = [sys.executable, "-P", "-m", __name__, adapter]
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        raise PluginError(f"Its import did not end in {PATIENCE_SECONDS} s. Check the GPU's driver.") from None
    if _MARK not in result.stdout:
        cause = result.stderr.strip().rpartition("\n")[2][:300] or f"status {result.returncode}"
        raise PluginError(f"It cannot be imported ({cause}). Check the GPU's driver, or install it again.")
    answer = json.loads(result.stdout.rpartition(_MARK)[2].partition("\n")[0])
    if "problem" in answer:
        raise PluginError(answer["problem"])
    return answer["device"]


def _ask(adapter: str) -> dict[str, str]:
    """Return the engine's device or its problem. This runs in the probe's process."""
    probe = importlib.import_module(f"{adapter}.probe")
    try:
        device = probe.device()
        if not device:
            return {"problem": f"It finds no device to run on. {probe.WITHOUT_DEVICE}"}
        probe.attach()
    except PluginError as error:
        return {"problem": f"{error} The cause: {error.__cause__}" if error.__cause__ else str(error)}
    return {"device": device}


if __name__ == "__main__":
    print(f"{_MARK}{json.dumps(_ask(sys.argv[1]))}", flush=True)
