#!/usr/bin/env bash
# Qwen3-30B-A3B with fp8 experts, which take 27 GiB of RAM. The rest takes about 2 GiB of VRAM,
# before the KV cache. Hot experts fill what is left.
# Arguments go to the server, such as --tensor-parallel-size 2.
exec vllm serve Qwen/Qwen3-30B-A3B-FP8 --host 127.0.0.1 \
  --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser qwen3 \
  --moe-placement hybrid --max-model-len 32768 "$@"
