"""Serves Granite through vLLM with int4 experts on the plugin's kernels, and asks it one question."""

import sys

from local_server import GRANITE, DidNotStartError, vllm_server

question = " ".join(sys.argv[1:]) or "In two sentences, what is a Mixture-of-Experts model?"
flags = ("--moe-placement", "cpu", "--moe-quantize", "int4", "--enforce-eager")  # eager only to start sooner

try:
    with vllm_server(GRANITE, *flags, log=sys.stderr) as server:
        messages = [{"role": "user", "content": question}]
        reply = server.post("/v1/chat/completions", messages=messages, max_tokens=200, temperature=0)
except DidNotStartError as error:
    sys.exit(f"error: {error}")

print(f"\nQ: {question}\nA: {reply['choices'][0]['message']['content']}")
