#!/usr/bin/env bash
# gpt-oss-120b with its native MXFP4 experts, which take 57 GiB of RAM. The rest takes about 4 GiB of VRAM,
# before the KV cache. Hot experts fill what is left.
# Arguments go to the server, such as --tensor-parallel-size 2.
exec vllm serve openai/gpt-oss-120b --host 127.0.0.1 \
  --enable-auto-tool-choice --tool-call-parser openai --reasoning-parser openai_gptoss \
  --moe-placement hybrid --max-model-len 32768 "$@"
