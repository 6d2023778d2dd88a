"""Serves Granite with int4 experts on the plugin's kernels, and asks it one question: ENGINE [QUESTION...]"""

import os
import sys

from local_server import COMMANDS, GRANITE, DidNotStartError, serving

if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
    sys.exit(f"usage: {sys.argv[0]} {'|'.join(COMMANDS)} [QUESTION...]")
engine, question = sys.argv[1], " ".join(sys.argv[2:]) or "In two sentences, what is a Mixture-of-Experts model?"
flags = ["--moe-placement", "cpu", "--moe-quantize", "int4"]
if engine == "vllm":
    flags += ["--enforce-eager"]  # only to start sooner
elif "SGLANG_USE_CPU_ENGINE" in os.environ:
    flags += ["--dtype", "float32"]  # its dense layers are slow in bf16 on most CPUs

try:
    with serving(engine, GRANITE, *flags, log=sys.stderr) as server:
        messages = [{"role": "user", "content": question}]
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=200, temperature=0)
except DidNotStartError as error:
    sys.exit(f"error: {error}")

print(f"\nQ: {question}\nA: {reply['choices'][0]['message']['content']}")
