"""Serves Granite with int4 experts on the plugin's kernels, and asks it one question: ENGINE [--agent] [QUESTION...]

With --agent, it then also runs the coding agent of agent.py.
"""

import os
import sys
import tempfile
import threading
from pathlib import Path

import agent
from local_server import AGENT_FLAGS, COMMANDS, FIRST_CHOICE, GRANITE, DidNotStartError, serving

if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
    sys.exit(f"usage: {sys.argv[0]} {'|'.join(COMMANDS)} [--agent] [QUESTION...]")
engine = sys.argv[1]
runs_agent = sys.argv[2:3] == ["--agent"]
question = " ".join(sys.argv[3 if runs_agent else 2 :]) or "In two sentences, what is a Mixture-of-Experts model?"
flags = ["--moe-placement", "cpu", "--moe-quantize", "int4"]
if engine == "vllm":
    flags += ["--enforce-eager"]  # only to start sooner
elif "SGLANG_USE_CPU_ENGINE" in os.environ:
    flags += ["--dtype", "float32"]  # its dense layers are slow in bf16 on most CPUs
if runs_agent:
    flags += AGENT_FLAGS[engine]


def show_the_plugins_lines(path: Path, has_ended: threading.Event) -> None:
    """The engine logs hundreds of its own."""
    with path.open(errors="replace") as file:
        unfinished, is_last = "", False
        while not is_last:
            is_last = has_ended.wait(0.2)
            *lines, unfinished = (unfinished + file.read()).split("\n")
            for line in lines:
                if (start := line.find("moe-plugin: ")) >= 0:
                    print(line[start:], file=sys.stderr)


with tempfile.NamedTemporaryFile("w", prefix=f"{engine}-", suffix=".log", delete=False) as log:
    print(f"The server's whole log is in {log.name}", file=sys.stderr)
    follower = threading.Thread(target=show_the_plugins_lines, args=(Path(log.name), has_ended := threading.Event()))
    follower.start()
    try:
        with serving(engine, GRANITE, *flags, log=log) as server:
            messages = [{"role": "user", "content": question}]
            reply = server.post("/v1/chat/completions", messages=messages, max_tokens=200, temperature=0)
            work = agent.run(f"{server.url}/v1", FIRST_CHOICE[engine], max_tokens=60) if runs_agent else None
    except (DidNotStartError, OSError) as error:
        ending = Path(log.name).read_text(errors="replace").splitlines()[-40:]
        sys.exit("\n".join([*ending, f"error: {error} ({log.name})"]))
    finally:
        has_ended.set()
        follower.join()

print(f"\nQ: {question}\nA: {reply['choices'][0]['message']['content']}")
if work:
    print(f"\n{work}")
