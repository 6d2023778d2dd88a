"""Runs an engine's OpenAI-compatible server on loopback for as long as a `with` block lasts."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
COMMANDS = {"vllm": ("vllm", "serve"), "sglang": ("sglang", "serve", "--model-path")}
# Enough for a few short requests, on a machine of any size.
SMALL = {
    "vllm": ("--max-model-len", 1024, "--max-num-seqs", 4, "--kv-cache-memory-bytes", 2**28),
    "sglang": ("--context-length", 1024, "--max-running-requests", 4, "--max-total-tokens", 2048),
}
# What Granite needs for tool calls. SGLang reads its calls only where one is required, and so follows a grammar.
AGENT_FLAGS = {
    "vllm": ("--enable-auto-tool-choice", "--tool-call-parser", "granite", "--enable-prompt-tokens-details"),
    "sglang": ("--tool-call-parser", "pythonic", "--enable-cache-report", "--grammar-backend", "xgrammar"),
}
FIRST_CHOICE = {"vllm": "auto", "sglang": "required"}
# On a CPU, vLLM otherwise runs attention and dense layers on one thread.
ALL_CORES = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))}

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class DidNotStartError(RuntimeError):
    pass


@dataclass(frozen=True)
class Server:
    engine: str
    url: str
    process: subprocess.Popen[bytes]

    def open(self, path: str, **body: Any) -> Any:
        data = json.dumps(body).encode() if body else None
        return _direct.open(
            urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"}), timeout=600
        )

    def post(self, path: str, **body: Any) -> Any:
        with self.open(path, **body) as response:
            return json.load(response)

    def processes(self) -> list[psutil.Process]:
        first = psutil.Process(self.process.pid)
        return [first, *first.children(recursive=True)]

    def memory(self) -> int:
        """Bytes of RAM, without the pages of files, which the system takes back as it likes."""
        text = "".join(Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in self.processes())
        return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text)))

    def prompt_logprobs(self, tokens: Sequence[int]) -> list[float]:
        """Of each token after the first."""
        if self.engine == "sglang":
            request = {"sampling_params": {"max_new_tokens": 1}, "return_logprob": True, "logprob_start_len": 0}
            reply = self.post("/generate", input_ids=tokens, **request)
            return [logprob for logprob, *_ in reply["meta_info"]["input_token_logprobs"][1:]]
        choice = self.post("/v1/completions", prompt=tokens, max_tokens=1, prompt_logprobs=0)["choices"][0]
        return [
            entry[str(token)]["logprob"] for token, entry in zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
        ]


@contextlib.contextmanager
def serving(
    engine: str,
    model: object,
    *flags: object,
    log: IO[Any] | None = None,
    environment: Mapping[str, str] | None = None,
    command: Sequence[str] | None = None,
) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    address = ("--host", "127.0.0.1", "--port", port)
    words = (*(command or COMMANDS[engine]), model, *address, *SMALL.get(engine, ()), *flags)
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            **os.environ,
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            # Otherwise SGLang's ranks meet at a port that listens on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{folder}/ranks",
            **(environment or {}),
        }
        process = subprocess.Popen(list(map(str, words)), stdout=log, stderr=log, env=variables, start_new_session=True)
        try:
            server = Server(engine, f"http://127.0.0.1:{port}", process)
            _wait_until_healthy(server)
            yield server
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(60)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def _wait_until_healthy(server: Server) -> None:
    while server.process.poll() is None:
        with contextlib.suppress(OSError), server.open("/health"):
            return
        time.sleep(0.5)
    raise DidNotStartError(f"the server ended with status {server.process.returncode} before it was ready; see its log")
