#!/usr/bin/env bash
# Kimi-K2 with its native int4 experts, which take 532 GiB of RAM. The rest takes about 22 GiB of VRAM,
# before the KV cache. Hot experts fill what is left.
# Arguments go to the server, such as --tp-size 2.
exec sglang serve --model-path moonshotai/Kimi-K2-Thinking --host 127.0.0.1 \
  --tool-call-parser kimi_k2 --reasoning-parser kimi_k2 \
  --moe-placement hybrid --context-length 32768 --trust-remote-code "$@"
