"""Has an installed engine serve a tiny checkpoint with the plugin, and compares its numbers with transformers'.

Names and signatures that match say little about a new release. The trial goes through the engine's own loader, on
whichever device the engine has, in a process of its own that reaches no network.
"""

import contextlib
import importlib
import math
import os
import re
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from moe_plugin.serving.frontend.settings import Settings
from moe_plugin.util.errors import PluginError

PATIENCE_SECONDS = 600  # a first start on a GPU compiles kernels
# For the median difference in a token's logprob. Rounding to bf16 causes up to half of it.
TOLERANCE = 0.03

_MARK = "moe-plugin trial: the logprobs differ by "
_VARIABLES = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    # So that the plugin's line about taking over is printed, however the user has set up the engine's log.
    "SGLANG_LOGGING_CONFIG_PATH": "",
    "VLLM_CONFIGURE_LOGGING": "1",
    "VLLM_LOGGING_CONFIG_PATH": "",
    "VLLM_LOGGING_LEVEL": "INFO",
    Settings.variable("placement"): "cpu",
}


def run(distribution: str) -> None:
    """Raise PluginError, with what went wrong, unless the engine gives the right numbers with the plugin."""
    with tempfile.TemporaryDirectory(prefix="moe-plugin-trial-") as scratch:
        log, has_ended = _serve(distribution, Path(scratch))
    problem = _problem_in(log) if has_ended else f"it did not end in {PATIENCE_SECONDS} s"
    if not problem:
        return
    with tempfile.NamedTemporaryFile("w", prefix=f"{distribution}-trial-", suffix=".log", delete=False) as file:
        file.write(log)
    raise PluginError(f"With a tiny model, {problem}. Its log is in {file.name}.")


def _serve(distribution: str, scratch: Path) -> tuple[str, bool]:
    """Return the log of the trial's process, and whether it ended in time."""
    # The user's settings are for another model, which may have a store or a GGUF file.
    settings = {Settings.variable(name) for name in Settings.model_fields}
    variables = {name: value for name, value in os.environ.items() if name not in settings} | _VARIABLES
    command = [sys.executable, "-P", "-m", __name__, distribution, str(scratch)]
    with (scratch / "log").open("w") as log:
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=variables, start_new_session=True
        )
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(PATIENCE_SECONDS)
        has_ended = process.returncode is not None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # along with the engine's workers
        process.wait()
    return (scratch / "log").read_text(errors="replace"), has_ended


def _problem_in(log: str) -> str | None:
    """Return what the trial's log shows to be wrong, or None."""
    result = re.search(rf"{_MARK}(\S+)", log)
    if not result:
        without_warnings = re.sub(r".*WARNING.*", "", log)  # some of which have tracebacks too
        error = re.search(r"\w+(Error|Exception): .{1,300}", without_warnings.partition("Traceback")[2])
        return f"it stopped with {error[0].rstrip('. ')}" if error else "it stopped"
    if "moe-plugin: took over" not in log:
        return "it ran the experts itself, without the plugin"
    difference = float(result[1])
    if not difference <= TOLERANCE:
        return f"its logprobs are wrong by {difference:.2f}, where rounding explains {TOLERANCE}"
    return None


def _main(distribution: str, scratch: Path) -> None:
    """Serve the tiny model, and print how far its logprobs are off. This runs in the trial's process."""
    from moe_plugin.tools import trial_checkpoint  # which imports transformers

    prompt, expected = trial_checkpoint.write(scratch / "model")
    actual = importlib.import_module(f"moe_plugin_{distribution}.probe").prompt_logprobs(scratch / "model", prompt)
    differences = [abs(one - other) for one, other in zip(actual, expected, strict=True)]
    # The median, because bf16 sends the odd token to another expert than fp32 does. One NaN is enough to fail.
    difference = statistics.median(differences) if all(map(math.isfinite, differences)) else math.nan
    print(f"\n{_MARK}{difference}", flush=True)


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
