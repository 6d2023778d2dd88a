"""Rehearsals of this environment's engine, by a worker in the environment that they need."""

import functools
import json
import shlex
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support.engines.engine import ENGINE
from support.processes import EngineError
from support.tools import ROOT

CONTEXT = {"vllm": "--max-model-len", "sglang": "--context-length"}[ENGINE]
MTP_FLAGS = {
    "vllm": """--speculative-config '{"method":"mtp","num_speculative_tokens":1}'""",
    "sglang": "--speculative-algorithm EAGLE",
}[ENGINE]


@functools.lru_cache(maxsize=2)
def _worker(architecture):
    """It ends with its input, and so once it is forgotten."""
    script = 'source scripts/environments.sh; use_rehearsal "$1"; exec python -m rehearsal.worker "$@"'
    command = ["bash", "-c", script, "rehearse", ENGINE, str(architecture)]
    worker = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
    return _Closing(worker)


class _Closing:
    def __init__(self, process):
        self.process = process

    def __del__(self):
        self.process.communicate()


def rehearse(folder, flags, architecture=89, vram_gib=24, only_loads=0, fails_check=False, variables=None):
    """The report's fields, and the log. An error carries the log too.

    With `fails_check`, no CUDA kernel and no hand-off passes the check at start.
    """
    worker = _worker(architecture).process
    with tempfile.TemporaryDirectory() as scratch:
        log, result = Path(scratch, "log"), Path(scratch, "result")
        request = {"folder": str(folder), "flags": shlex.split(flags), "vram": int(vram_gib * 2**30)}
        request |= {"only_loads": only_loads, "fails_check": fails_check, "variables": variables or {}}
        print(json.dumps(request | {"log": str(log), "result": str(result)}), file=worker.stdin)
        status = worker.stdout.readline()
        text = log.read_text() if log.exists() else ""
        print(text[-20000:])
        assert status == "0\n", "the rehearsal itself has failed"
        report = json.loads(result.read_text())
    if "error" in report:
        error = EngineError(report["error"])
        error.log = text
        raise error
    return SimpleNamespace(**report, log=text)


def packed_on_cuda(folder, dtype, draft_flags="", architecture=89, gguf=None):
    flags = f"--moe-placement cpu {CONTEXT} 256 --dtype {dtype} {draft_flags}"
    if gguf:
        flags += f" --moe-gguf {gguf}"
    return rehearse(folder, flags, architecture, only_loads=1 + bool(draft_flags and ENGINE == "sglang")).packed
