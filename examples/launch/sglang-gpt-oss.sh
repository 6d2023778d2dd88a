#!/usr/bin/env bash
# gpt-oss-120b with its native MXFP4 experts, which take 57 GiB of RAM. The rest takes about 4 GiB of VRAM,
# before the KV cache. Hot experts fill what is left.
# Arguments go to the server, such as --tp-size 2.
exec sglang serve --model-path openai/gpt-oss-120b --host 127.0.0.1 \
  --tool-call-parser gpt-oss --reasoning-parser gpt-oss \
  --moe-placement hybrid --context-length 32768 "$@"
